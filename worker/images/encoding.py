"""Encoding the images that running requests have reached, in slices between the steps."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tokenloom.protocol import limits
from tokenloom.protocol.engine.images import AttachedImage, MeasureImage
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.errors import InvalidRequest, TokenloomError
from tokenloom.runtime.tenants import Usage
from tokenloom.worker.backend import EncodedChunk
from tokenloom.worker.scheduling.images import PromptImages
from tokenloom.worker.scheduling.request import Request

_MEMORY_MS = 60_000  # of encoding, after which a tenant's counts for half

# An image's digest and a cache salt, without which timing would show what others have sent.
_Key = tuple[bytes, str | None]


class Encoding(Protocol):
    """One image on its way through the projector."""

    def advance(self, seconds: float, may_wait: bool) -> list[EncodedChunk] | None:
        """Works for about `seconds`, and returns the chunks once all are done.

        While another thread has the image, it returns at once unless it `may_wait`. Raises
        `TokenloomError`.
        """

    def cancel(self) -> None:
        """Gives the image up."""

    @property
    def longest_slice(self) -> float:
        """The seconds that `advance` might take at worst."""


class Encoder(Protocol):
    """A projector, which works on one image at a time."""

    def lay_out(self, size: MeasureImage) -> list[int]:
        """Returns the pieces of an `ImageLayout` for this size."""

    def start(self, file: bytes, number: int) -> Encoding:
        """Begins on an image. Errors call it by its `number`."""


class _Waiting(NamedTuple):
    """A request, and the number of the image at which it stands."""

    request: Request
    images: PromptImages
    number: int

    @property
    def image(self) -> AttachedImage:
        return self.images.attached[self.number]

    @property
    def key(self) -> _Key:
        return self.image.digest, self.request.options.cache_salt


class ImageEncodings:
    """Gives the projector half the time while steps wait too, and keeps what it has made."""

    def __init__(
        self, encoder: Encoder, pause_seconds: float, batch_tokens: int, clock: Callable[[], float]
    ) -> None:
        self.count = 0  # of the images that it has encoded
        self.lay_out = encoder.lay_out
        self._encoder, self._clock = encoder, clock
        self._slice_seconds = pause_seconds / 3  # a stream also waits for a node, and for its step
        self._batch_tokens = batch_tokens
        self._current: tuple[_Key, Encoding] | None = None
        self._next_slice_at = 0.0
        self._usage = Usage(_MEMORY_MS)
        self._kept = OrderedDict[_Key, list[EncodedChunk]]()  # least recently used first
        self._kept_bytes = 0

    def clear(self) -> None:
        """Forgets the encoded images."""
        self._kept.clear()
        self._kept_bytes = 0

    def cancel(self) -> None:
        """Gives up the image that the projector is working on, if there is one."""
        if self._current:
            self._current[1].cancel()
            self._current = None

    def take_turn(
        self, running: Sequence[Request], steps_wait: bool, warn: Callable[[float], None]
    ) -> list[Request] | None:
        """Works on an image if it is the projector's turn, and returns the requests that failed.

        Returns None if a step should run instead. `warn` is told how long a slice might take.
        """
        waiting: dict[_Key, list[_Waiting]] = {}
        for request in running:
            if request.images and request.awaits_encoder and not request.is_fetching:
                number = request.images.number_at(request.computed)
                each = _Waiting(request, request.images, number)
                waiting.setdefault(each.key, []).append(each)
        if self._current and self._current[0] not in waiting:
            self.cancel()
        if known := next((key for key in waiting if key in self._kept), None):
            self._kept.move_to_end(known)
            return self._hand_over(waiting[known], self._kept[known])
        if not waiting or (steps_wait and self._clock() < self._next_slice_at):
            return None
        if self._current is None:
            firsts = (alike[0] for alike in waiting.values())
            first = min(firsts, key=lambda each: self._usage.rank(each.request.tenant))
            self._current = first.key, self._encoder.start(first.image.file, first.number)
        key, encoding = self._current
        warn(encoding.longest_slice)
        return self._advance(key, encoding, waiting[key], steps_wait)

    def _advance(
        self, key: _Key, encoding: Encoding, waiting: list[_Waiting], steps_wait: bool
    ) -> list[Request]:
        started = self._clock()
        try:
            chunks = encoding.advance(self._slice_seconds, may_wait=not steps_wait)
        except TokenloomError as error:
            self._current = None
            return _failed(waiting, error)
        spent = self._clock() - started
        self._usage.charge(waiting[0].request.tenant, 1000 * spent)
        self._next_slice_at = self._clock() + max(spent, self._slice_seconds / 8)
        if chunks is None:
            return []
        self._current = None
        self.count += 1
        self._kept[key] = chunks
        self._kept_bytes += _size_of(chunks)
        while self._kept_bytes > limits.MAX_ENCODED_IMAGE_BYTES:
            self._kept_bytes -= _size_of(self._kept.popitem(last=False)[1])
        return self._hand_over(waiting, chunks)

    def _hand_over(self, waiting: list[_Waiting], chunks: list[EncodedChunk]) -> list[Request]:
        """Gives an encoding to the requests that wait for it, and returns those that it fails."""
        rows = max(1 if chunk.is_causal else len(chunk.embeddings) for chunk in chunks)
        if rows > self._batch_tokens:
            problem = f"the image needs {rows} tokens in one step; raise --batch-tokens to that"
            return _failed(waiting, InvalidRequest(problem))
        failed = []
        for each in waiting:
            try:
                each.images.hold(each.number, chunks)
            except InvalidRequest as error:
                failed += _failed([each], error)
        return failed


def _failed(waiting: list[_Waiting], error: TokenloomError) -> list[Request]:
    for each in waiting:
        each.request.finish = FinishDetails.of_error(error)
    return [each.request for each in waiting]


def _size_of(chunks: list[EncodedChunk]) -> int:
    return sum(chunk.embeddings.nbytes for chunk in chunks)
