"""How many tokens to draft for each request: those that raise the step's tokens per second."""

from weakref import WeakKeyDictionary

from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.speculation.proposer import Offer

_MARGIN = 1.15  # over not drafting at all, because both sides are estimates
_OWN_MEMORY, _SHARED_MEMORY = 0.95, 0.995  # per token judged
_PRIOR_WEIGHT = 4
_HORIZON = 128  # tokens over which a start-up cost must pay for itself


class _Rates:
    """Acceptance by kind of token, with older verdicts counting for less."""

    def __init__(self, kinds: int, memory: float) -> None:
        self._hits, self._trials, self._memory = [0.0] * kinds, [0.0] * kinds, memory

    def record(self, kind: int, accepted: bool) -> None:
        self._hits[kind] = self._hits[kind] * self._memory + accepted
        self._trials[kind] = self._trials[kind] * self._memory + 1

    def chance(self, kind: int, prior: float) -> float:
        return (self._hits[kind] + prior * _PRIOR_WEIGHT) / (self._trials[kind] + _PRIOR_WEIGHT)


class Planner:
    """Chooses draft lengths from acceptance rates, which it learns for each request and overall."""

    def __init__(self, priors: tuple[float, ...]) -> None:
        self._priors = priors
        self._shared = _Rates(len(priors), _SHARED_MEMORY)
        self._own = WeakKeyDictionary[Request, _Rates]()

    @staticmethod
    def could_pay(streams: int, speed: Speed) -> bool:
        """Returns whether a token that is certain to be accepted would be worth its row."""
        return _MARGIN * streams * speed.row < speed.step + streams * speed.row

    def choose(
        self,
        offers: dict[Request, Offer],
        streams: int,
        rows: int,
        speed: Speed,
        token_seconds: float,
        uneven_row_seconds: float = 0.0,
        draft_seconds: float = 0.0,
    ) -> dict[Request, int]:
        """Returns draft lengths, `rows` tokens at most in all, that raise tokens per second.

        Every row costs `uneven_row_seconds` more, unless all streams draft alike.

        A step with any draft costs `draft_seconds` more, if that is not allowed for already.
        """
        candidates = []
        for request, offer in offers.items():
            start_up = offer.start_up_seconds / min(request.tokens_left, _HORIZON)
            cost = speed.row + token_seconds + start_up
            survival = 1.0
            for kind in offer.kinds:
                survival *= self._chance(request, kind)
                if survival * (speed.step + streams * speed.row) < streams * cost:
                    break
                candidates.append((survival, cost, request))
        candidates.sort(key=lambda candidate: candidate[1] / candidate[0])
        tokens, seconds = float(streams), speed.step + streams * speed.row
        least_rate = _MARGIN * tokens / seconds
        lengths: dict[Request, int] = {}
        for gain, cost, request in candidates[:rows]:
            if gain / cost < max(least_rate, tokens / seconds):
                break
            tokens, seconds = tokens + gain, seconds + cost
            lengths[request] = lengths.get(request, 0) + 1
        if len(lengths) < streams or len(set(lengths.values())) > 1:
            draft_seconds = max(
                draft_seconds, uneven_row_seconds * (streams + sum(lengths.values()))
            )
        seconds += draft_seconds
        return lengths if tokens / seconds > least_rate / _MARGIN else {}

    def record(self, request: Request, kinds: list[int], accepted: int) -> None:
        """Updates the acceptance rates from a draft whose first `accepted` tokens were right.

        Tokens after the first wrong one were never judged, and do not count.
        """
        own = self._own.get(request)
        if own is None:
            own = self._own[request] = _Rates(len(self._priors), _OWN_MEMORY)
        for index, kind in enumerate(kinds[: accepted + 1]):
            own.record(kind, index < accepted)
            self._shared.record(kind, index < accepted)

    def _chance(self, request: Request, kind: int) -> float:
        shared = self._shared.chance(kind, self._priors[kind])
        own = self._own.get(request)
        return own.chance(kind, shared) if own else shared
