"""What every source of drafts offers."""

from typing import NamedTuple

from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.rows import Span

Drafts = dict[Request, list[int]]


class Offer(NamedTuple):
    """What a proposer could draft for one request, for the planner to weigh."""

    kinds: list[int]  # one for each token that could be drafted; a kind has one acceptance rate
    start_up_seconds: float = 0.0  # before the first
    first: int | None = None  # the first token, if it is known for free


class Proposer:
    """The base class of every source of draft tokens.

    Any method may raise `TokenloomError`, which switches the proposer off.
    """

    name: str
    most_tokens: int  # in a draft
    priors: tuple[float, ...] = (0.7,)  # the acceptance of each kind, until it is measured
    token_seconds = 0.0  # to draft one

    def offer(self, request: Request, most: int) -> Offer | None:
        """Returns what could be drafted for `request`, up to `most` tokens, or None if nothing."""
        return Offer([0] * most)

    def propose(self, lengths: dict[Request, int]) -> Drafts:
        """Returns a draft of the given length for each request.

        A draft may be shorter than asked, or missing.
        """
        raise NotImplementedError

    def follow(self, spans: list[Span[Request]], drafts: Drafts) -> None:
        """Updates the proposer after the target has decoded `spans` and `drafts`.

        Each request's `computed` says how much of that was kept.
        """
