"""Drafts from a request's own text: what followed when it last ended the way it does now."""

from bisect import bisect_right
from weakref import WeakKeyDictionary

from tokenloom.runtime.prefix_tree import TOKEN_BYTES, pack
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.speculation.proposer import Drafts, Offer, Proposer

_MATCHES = (2, 3, 5, 8, 16)  # the lengths that are looked for; the longer, the likelier
_WINDOW_BYTES = 32_768 * TOKEN_BYTES


class NgramProposer(Proposer):
    """A proposer that repeats what followed an earlier occurrence of a request's last tokens."""

    name = "n-gram"
    most_tokens = 15
    priors = (0.25, 0.45, 0.65, 0.8, 0.93)

    def __init__(self) -> None:
        # Searching the packed tokens is quick enough that no index needs keeping up.
        self._texts = WeakKeyDictionary[Request, bytearray]()
        self._offered = WeakKeyDictionary[Request, list[int]]()

    def offer(self, request: Request, most: int) -> Offer | None:
        """Offers what followed the longest match of the request's ending, if there is a match."""
        tokens = request.tokens
        text = self._texts.setdefault(request, bytearray())
        text += pack(tokens[len(text) // TOKEN_BYTES :])
        matched, end = 0, len(text) - TOKEN_BYTES
        for length in _MATCHES:
            found = _last_occurrence(text, length, end)
            if found is None:
                break
            matched, end = length, found
        if not matched:
            return None
        draft = tokens[end // TOKEN_BYTES : end // TOKEN_BYTES + most]
        draft = self._offered[request] = (draft * (most // len(draft) + 1))[:most]  # it may loop
        return Offer([bisect_right(_MATCHES, matched + n) - 1 for n in range(most)], first=draft[0])

    def propose(self, lengths: dict[Request, int]) -> Drafts:
        """Returns the drafts that `offer` found, cut to `lengths`."""
        return {request: self._offered[request][:length] for request, length in lengths.items()}


def _last_occurrence(text: bytearray, length: int, end: int) -> int | None:
    """Returns where the text's last `length` tokens last ended, at or before the byte `end`."""
    ending = text[-length * TOKEN_BYTES :]
    while (start := text.rfind(ending, max(0, len(text) - _WINDOW_BYTES), end)) >= 0:
        if start % TOKEN_BYTES == 0:
            return start + len(ending)
        end = start + len(ending) - 1
    return None
