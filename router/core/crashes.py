"""Which of a lost worker's requests may have caused the loss."""

from tokenloom.router.records import Request

_MOST_LOSSES = 2
_CLEARED_SECONDS = 2.0  # of answering on one worker


def culprits(requests: list[Request], now: float) -> list[Request]:
    """Count this loss against all that it was sent, and give those that must not be tried again."""
    requests = [request for request in requests if request.is_sent]
    for request in requests:
        since = request.answering_since
        if since is not None and now - since >= _CLEARED_SECONDS:
            request.losses = request.silent_losses = 0
        request.losses += 1
        request.silent_losses += since is None
    suspects = [request for request in requests if request.losses >= _MOST_LOSSES]
    # One that never got past its prompt explains both losses, and clears those beside it.
    silent = [request for request in suspects if request.silent_losses >= _MOST_LOSSES]
    return silent or suspects
