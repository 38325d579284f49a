"""A whole answer, joined from its chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.outputs import FinishDetails


@dataclass(kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str
    finish_details: FinishDetails | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    _others: list["Completion"] = field(default_factory=list, repr=False)

    @property
    def choices(self) -> list["Completion"]:
        """All `n` answers, of which this is the first."""
        return [self, *self._others]


def join_chunks(chunks: Iterable[Chunk]) -> Completion:
    by_index: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_index.setdefault(chunk.index, []).append(chunk)
    first, *others = (_join(by_index[index]) for index in sorted(by_index))
    first._others = others
    return first


def _join(chunks: list[Chunk]) -> Completion:
    last = chunks[-1]
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=last.finish_reason or "",
        finish_details=last.finish_details,
        prompt_tokens=last.prompt_tokens,
        completion_tokens=last.completion_tokens,
        cached_tokens=last.cached_tokens,
    )
