"""What a worker may have beside plain weights: a pooler, adapters and a projector."""

import zlib
from typing import NamedTuple

import numpy as np
from msgspec import structs

from tests.simulation.model import KV_TOKENS, SLOTS, Backend, new_engine
from tests.support.fake_engine import VOCABULARY
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.codec import decode_request
from tokenloom.protocol.engine.adapter import TENANT, read_request
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.worker.backend import EncodedChunk
from tokenloom.worker.embedding.engine import EmbedderShape, EmbeddingEngine
from tokenloom.worker.images.encoding import ImageEncodings
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.turns import Turns

DIMENSIONS = 4
_PAUSE_SECONDS, _SLICE_SECONDS = 0.25, 0.05


class Equipment(NamedTuple):
    """What one worker was started with."""

    model: str = ""
    task: str = "generate"
    adapters: tuple[str, ...] = ()
    has_projector: bool = False
    mixes_adapters: bool = True  # in one step, as our kernels do and llama.cpp does not

    def facts(self, release, age):
        facts = structs.replace(release.facts(age), name=self.model, task=self.task)
        if self.task != "generate":
            return structs.replace(facts, features=(TENANT,), dimensions=DIMENSIONS)
        projector = "the projector" * self.has_projector
        return structs.replace(facts, adapters=self._offered, projector=projector)

    def fingerprint(self, release):
        return f"weights {release.weights}" * (self.task == "generate")

    def start(self, release, world):
        """Returns a backend and its engine."""
        if self.task != "generate":
            pooler = Pooler(release, self.task)
            shape = EmbedderShape(self.task, VOCABULARY, KV_TOKENS, 256, SLOTS)
            costs = CostModel(Speed(), _PAUSE_SECONDS, cells_per_row=1000)
            return pooler, EmbeddingEngine(pooler, shape, costs, lambda: pooler.seconds)
        backend = Backend(release, self.mixes_adapters)
        backend.row_seconds = world.row_seconds
        engine = new_engine(backend, self._offered, self.has_projector, world.host_bytes)
        if self.has_projector or not self.mixes_adapters:
            engine.stepper.scheduler.turns = Turns(_PAUSE_SECONDS, not self.mixes_adapters)
        if self.has_projector:
            encoder = Projector(backend)
            engine.stepper.images = ImageEncodings(
                encoder, _PAUSE_SECONDS, 32, lambda: backend.seconds
            )
        return backend, engine

    def can_serve(self, kind, payload):
        if kind == MessageType.ADD:
            asked = read_request(decode_request(payload), 0)
            has_adapters = set(asked.options.lora or ()) <= set(map(digest_of, self.adapters))
            has_files = has_adapters and (self.has_projector or not asked.images)
            return self.task == "generate" and has_files
        if kind == MessageType.EMBED:
            return self.task != "generate"
        return self.has_projector or kind != MessageType.MEASURE_IMAGE

    @property
    def _offered(self):
        return tuple(Adapter(name, digest_of(name)) for name in self.adapters)


def digest_of(adapter):
    return f"digest of {adapter}"


def vector_of(release, task, tokens):
    digest = zlib.crc32(bytes(tokens), release.weights)
    return [float(digest % 2**24)] if task == "rerank" else list(map(float, digest.to_bytes(4)))


class Pooler:
    def __init__(self, release, task):
        self.seconds, self.step_seconds = 0.0, 0.01
        self._release, self._task = release, task

    def pool(self, tokens, lengths):
        self.seconds += self.step_seconds
        ids, end = memoryview(tokens).cast("i").tolist(), 0
        inputs = [ids[end : (end := end + length)] for length in lengths]
        return np.array([vector_of(self._release, self._task, each) for each in inputs], np.float32)


def size_of(file):
    """An image's file is its width, its height, and then what it shows."""
    return MeasureImage(file[0], file[1])


def _layout(size):
    return [1, -size.width, 2, -size.height]


def _cells(file, count):
    return [zlib.crc32(file, 1000 * count + cell) % 256 for cell in range(count)]


def as_seen(file):
    """What the model must read in an image's place."""
    pieces = _layout(size_of(file))
    return [each for piece in pieces for each in ([piece] if piece >= 0 else _cells(file, -piece))]


class Projector:
    lay_out = staticmethod(_layout)

    def __init__(self, backend):
        self._backend = backend

    def start(self, file, number):
        return _Encoding(self._backend, file)


class _Encoding:
    longest_slice = _SLICE_SECONDS

    def __init__(self, backend, file):
        self._backend, self._file, self._slices_left = backend, file, 3

    def advance(self, seconds, may_wait):
        self._backend.seconds += _SLICE_SECONDS
        self._slices_left -= 1
        if self._slices_left:
            return None
        counts = [-piece for piece in _layout(size_of(self._file)) if piece < 0]
        columns = (np.array(_cells(self._file, count), np.float32)[:, None] for count in counts)
        return list(map(EncodedChunk, columns))

    def cancel(self):
        self._slices_left = -1
