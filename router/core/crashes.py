"""Which of a lost worker's requests may have crashed it."""

from tokenloom.router.records.requests import Decoding, Prefilling, Request

_MOST_LOSSES = 2
_CLEARED_SECONDS = 2.0  # of decoding on one worker


def find_culprits(requests: list[Request], now: float) -> list[Request]:
    """Counts a loss against all that the worker was sent, and returns those not to try again."""
    requests = [each for each in requests if isinstance(each.state, Prefilling | Decoding)]
    for request in requests:
        state = request.state
        if isinstance(state, Decoding) and now - state.since >= _CLEARED_SECONDS:
            request.losses = request.silent_losses = 0
        request.losses += 1
        request.silent_losses += isinstance(state, Prefilling)
    suspects = [request for request in requests if request.losses >= _MOST_LOSSES]
    # One that never got past its prompt explains both losses, and clears those beside it.
    silent = [request for request in suspects if request.silent_losses >= _MOST_LOSSES]
    return silent or suspects
