"""Putting images' cells into a prompt, for which a worker is asked how each size is laid out.

Only the projector knows how many cells an image takes, and that depends on its size alone.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tokenloom.protocol import limits
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.images import AttachedImage, ImageLayout, MeasureImage, cell_ids
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import ContextExceeded, InvalidRequest, RequestFailed
from tokenloom.router.core.effects import Effects
from tokenloom.router.records.workers import Worker
from tokenloom.router.tokenizer.jobs import PlacedImage
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, pack

_MOST_ASKED = 2  # workers, in case a size is what they die of

_Key = tuple[str, MeasureImage]  # a projector's digest, and a size


@dataclass(slots=True)
class _Question:
    workers: list[Worker] = field(default_factory=list)  # that were asked, lost ones too
    asked_at: float = 0.0
    wanted_at: float = 0.0  # by a call that went on to wait


class Layouts:
    """One pool's known layouts, and the questions that its workers have yet to answer."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._known = OrderedDict[_Key, list[int]]()  # least recently used first
        self._asked = OrderedDict[_Key, _Question]()

    def learn(self, worker: Worker, layout: ImageLayout) -> None:
        """Takes a worker's answer."""
        key = worker.projector, layout.size
        self._asked.pop(key, None)
        self._known[key] = layout.pieces
        if len(self._known) > limits.MAX_IMAGE_LAYOUTS:
            self._known.popitem(last=False)

    def find(
        self, images: Sequence[PlacedImage], projector: str, workers: Collection[Worker], now: float
    ) -> list[list[int]] | None:
        """Returns the images' layouts, or asks `workers` for those that it lacks and returns None.

        Raises `TokenloomError` for a size that cannot be laid out.
        """
        keys = [(projector, image.size) for image in images]
        if unknown := [key for key in dict.fromkeys(keys) if key not in self._known]:
            for key in unknown:
                self._ask(key, workers, now)
            return None
        for image, key in zip(images, keys, strict=True):
            self._known.move_to_end(key)
            if min(self._known[key], default=0) >= 0:
                raise InvalidRequest(
                    f"the model cannot take image {image.number}, of {image.size.width} by "
                    f"{image.size.height} pixels; resize it"
                )
        return [self._known[key] for key in keys]

    def _ask(self, key: _Key, workers: Collection[Worker], now: float) -> None:
        """Asks a worker, and again if that is lost or silent: an idle one is never found stuck."""
        question = self._asked.get(key)
        if question is None or now - question.wanted_at >= limits.CLUSTER_WAIT_SECONDS:
            question = self._asked[key] = _Question()
            if len(self._asked) > limits.MAX_IMAGE_LAYOUTS:
                self._asked.popitem(last=False)
        able = [each for each in workers if each.projector == key[0] and each.ailment != "stalled"]
        asked = [each for each in question.workers if each in able or each.leaving_since is None]
        awaited = [each for each in asked if each in able]
        if len(asked) >= _MOST_ASKED and not awaited:
            raise RequestFailed("two workers in a row were lost over an image; see their logs")
        question.workers, question.wanted_at = asked, now
        if not able or (awaited and now - question.asked_at < limits.STUCK_SECONDS):
            return
        others = [each for each in able if each not in asked] if len(asked) < _MOST_ASKED else []
        worker = min(others or awaited, key=lambda each: not each.is_sound)
        question.workers, question.asked_at = asked + [worker] * bool(others), now
        self._effects.send_worker(worker.key, MessageType.MEASURE_IMAGE, encode(key[1]))


def with_cells(
    text: bytes,
    images: Sequence[PlacedImage],
    layouts: Sequence[list[int]],
    files: Sequence[bytes],
    projector: str,
    context: int,
) -> tuple[bytes, tuple[AttachedImage, ...]]:
    """Returns a packed prompt with its images' cells, and what a worker needs to compute those."""
    length = len(text) // TOKEN_BYTES + sum([max(-p, 1) for pieces in layouts for p in pieces])
    if length > context:  # before any memory is spent on it
        raise ContextExceeded(context, length, 1)
    parts, attached, done = [], [], 0
    for image, pieces in zip(images, layouts, strict=True):
        parts.append(text[done : (done := image.position * TOKEN_BYTES)])
        digest, chunks = hashlib.sha256(image.digest + projector.encode()).digest(), 0
        for piece in pieces:
            parts.append(pack([piece]) if piece >= 0 else cell_ids(digest, chunks, -piece))
            chunks += piece < 0
        attached.append(AttachedImage(digest, chunks, files[image.number]))
    return b"".join([*parts, text[done:]]), tuple(attached)
