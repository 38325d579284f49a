"""What a call has had, which is kept for its tenant's account and for its line in the log."""

from dataclasses import dataclass, field

from tokenloom.protocol.errors import TokenloomError


@dataclass(slots=True)
class Receipt:
    """A call's workers, tokens and times. The times are by the router's clock."""

    name: str = ""  # of its first request, for a call that came without an id
    workers: dict[str, None] = field(default_factory=dict)
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # of those, for the answer that began first
    generated_tokens: int = 0  # of the requests that have ended
    moves: int = 0
    placed_at: float | None = None
    first_token_at: float | None = None
    first_tokens: int = 0  # that came then
    last_token_at: float = 0.0
    error: TokenloomError | None = None  # the latest that a worker gave
    charged: int = 0  # the tokens that its tenant's bucket has given for it

    def place(self, request: str, worker: str, now: float) -> None:
        """Notes that one of the call's requests has been given to a worker."""
        self.workers[worker] = None
        if self.placed_at is None:
            self.name, self.placed_at = request, now

    def begin(self, cached_tokens: int, tokens: int, now: float) -> None:
        """Notes a worker's row for one of the call's requests, unless it is not the first."""
        if self.cached_tokens is None:
            self.cached_tokens = min(max(cached_tokens, 0), self.prompt_tokens)
        if tokens and self.first_token_at is None:
            self.first_token_at, self.first_tokens = now, tokens
