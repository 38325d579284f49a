"""The requests of a call that embeds or reranks: each is a part of its inputs.

A part has no journal. It ends with one reply, and after a loss it is run again whole.
"""

from collections.abc import Iterator

from tokenloom.protocol.client_wire import Origin, Vectors
from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.records.calls import Call, EmbedTask
from tokenloom.router.records.requests import Request, TokenizedCall
from tokenloom.router.records.workers import Capabilities
from tokenloom.runtime.prefix_tree import TOKEN_BYTES

_LEAST_TOKENS = 512  # in a part, unless it is the last
# A call takes no more slots than this, so that a later and shorter one finds a slot free.
_MOST_PARTS, _PARTS_PER_WORKER = 32, 4
_MOST_INPUTS = 256  # in a part, so that its vectors fit in a frame
_NO_ANSWER = GenerationOptions(max_new_tokens=0)


class Part(Request):
    """Some neighbouring inputs of one call. `index` is the number of the first."""

    def __init__(
        self, name: str, source: TokenizedCall, inputs: slice, lengths: list[int], run: int
    ) -> None:
        assert isinstance(source.call.task, EmbedTask)
        self.task = source.call.task
        self.lengths = lengths[inputs]
        self.origin: Origin  # once it has been placed
        self._total, self._run = len(lengths), run
        super().__init__(name, source, inputs.start, [])
        self.namespace = name.encode()  # no worker keeps its state

    def begin_attempt(self) -> None:
        """Takes a new id. Its worker must have its task, and room for its longest input."""
        super().begin_attempt()
        self.needs = Capabilities(max(self.lengths), frozenset([self.task.name]))

    def as_message(self) -> EmbedRequest:
        """Returns what a worker has to be asked."""
        return EmbedRequest(self.rid, self.key, self.lengths, self.task.options, self.call.tenant)

    def answer(self, data: bytes) -> Vectors:
        """Returns the message that gives a worker's vectors to the client."""
        place = self._run, self.index, len(self.lengths), self._total
        return Vectors(self.call.call_id, *place, data, sum(self.lengths), self.origin)


def split_inputs(
    call: Call, pool: str, tokens: bytes, lengths: list[int], workers: int, now: float
) -> Iterator[tuple[TokenizedCall, slice]]:
    """Cuts a call's inputs into parts of about equal work, enough to spread over `workers`."""
    wanted = max(_LEAST_TOKENS, sum(lengths) // max(_MOST_PARTS, _PARTS_PER_WORKER * workers))
    first = start = end = 0
    for count, length in enumerate(lengths, 1):
        end += length
        if end - start >= wanted or count - first == _MOST_INPUTS or count == len(lengths):
            own = tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]
            yield TokenizedCall(call, pool, own, _NO_ANSWER, tokenized_at=now), slice(first, count)
            first, start = count, end
