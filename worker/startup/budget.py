"""How much memory a worker may take on each of its GPUs and on the host."""

import math
from collections.abc import Iterator, Sequence

from tokenloom.runtime.hardware import available_memory
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.buffers import Buffers, Footprint
from tokenloom.worker.llama.devices import Gpu

# Drivers and kernels allocate beside llama.cpp's buffers. So this much of a GPU is left free.
_GPU_MARGIN_BYTES, _GPU_MARGIN_SHARE = 1 << 30, 1 / 8  # whichever is less
_HOST_MARGIN_SHARE = 0.1
_UNIFIED_CACHE_SHARE = 0.25  # of what the weights leave: the rest is the other programs'


class Budget:
    """The memory that a worker may take on each GPU and the host, for testing footprints against.

    It reads the free memory once, so make it before anything is loaded.
    """

    def __init__(self, gpus: Sequence[Gpu], config: WorkerConfig) -> None:
        self._memory_share = config.memory_share
        most = config.host_memory_mb << 20 if config.host_memory_mb else math.inf
        self._room: dict[Gpu | None, float] = {None: min(available_memory(), most)}
        for gpu in gpus:
            free, total = gpu.memory()
            # A share of the whole card is the same whoever started first.
            self._room[gpu] = min(free, total * config.gpu_share)

    def set_aside(self, gpu: Gpu | None, size: int) -> None:
        """Counts memory that is taken on a GPU, or on the host, beside the model and its cache."""
        self._room[gpu] -= size

    def weight_of(self, gpu: Gpu) -> float:
        """Returns the GPU's weight in a split of the layers, which is its usable bytes."""
        return max(self._usable(gpu), 1)

    def allows(self, footprint: Footprint) -> bool:
        """Returns whether `footprint` fits on every GPU and on the host, with a margin left."""
        return all(sum(buffers) <= self._usable(place) for place, buffers in _loads(footprint))

    def allows_on_gpus(self, footprint: Footprint) -> bool:
        """Returns whether `footprint` fits on every GPU with a margin left, ignoring the host."""
        return all(sum(buffers) <= self._usable(gpu) for gpu, buffers in footprint.items() if gpu)

    def barely_allows(self, footprint: Footprint) -> bool:
        """Returns whether `footprint` fits everywhere if no margin is kept."""
        return all(sum(buffers) <= self._room[place] for place, buffers in _loads(footprint))

    def could_allow(self, footprint: Footprint) -> bool:
        """Returns whether `footprint` would fit on the GPUs if nothing else were on them."""
        return all(sum(each) <= gpu.memory().total for gpu, each in footprint.items() if gpu)

    def allows_by_default(self, footprint: Footprint) -> bool:
        """Returns whether the cache in `footprint` is within the share that a default may take."""
        is_unified = any(gpu and gpu.is_unified for gpu in footprint)
        for place, (weights, state, compute) in _loads(footprint):
            share = self._memory_share if place or is_unified else 1
            share *= _UNIFIED_CACHE_SHARE if is_unified and not place else 1
            if state > share * (self._usable(place) - weights - compute):
                return False
        return True

    def tightest(self, footprint: Footprint) -> tuple[Gpu | None, int, float]:
        """Returns the place that is shortest of memory, with the bytes needed and usable there."""
        places = [
            (place, sum(buffers), self._usable(place)) for place, buffers in _loads(footprint)
        ]
        return max(places, key=lambda each: each[1] - each[2])

    def _usable(self, place: Gpu | None) -> float:
        room = self._room[place]
        if place:
            return room - min(_GPU_MARGIN_BYTES, room * _GPU_MARGIN_SHARE)
        return room * (1 - _HOST_MARGIN_SHARE)  # Linux grants more, and kills the process later


def with_margin(size: int, place: Gpu | None) -> int:
    """Returns the least room, on a GPU or on the host, of which `size` bytes are usable."""
    if place:
        return size + math.ceil(min(_GPU_MARGIN_BYTES, size / (1 / _GPU_MARGIN_SHARE - 1)))
    return math.ceil(size / (1 - _HOST_MARGIN_SHARE))


def _loads(footprint: Footprint) -> Iterator[tuple[Gpu | None, Buffers]]:
    """Yields what each place holds. The host also holds what a GPU with unified memory does."""
    host = footprint[None]
    for gpu, buffers in footprint.items():
        if gpu:
            yield gpu, buffers
            host = host.plus(buffers) if gpu.is_unified else host
    yield None, host
