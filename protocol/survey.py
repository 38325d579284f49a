"""What a child finds out about a model for the launcher, which loads no model itself."""

from msgspec import Struct

from tokenloom.protocol.tasks import ModelTask


class Sizes(Struct, frozen=True):
    """The bytes that one worker takes on the host, and on all its GPUs together."""

    host: int
    gpus: int


class Survey(Struct, frozen=True):
    """A model's file, and the memory that its workers take, with their margins."""

    path: str
    stamps: dict[str, tuple[int, int]]  # of each file that a worker reads
    task: ModelTask
    takes_images: bool
    least: Sizes  # with a useful cache
    wanted: Sizes
    devices: list[list[str]]  # each worker's GPUs
    gpu_memory: dict[str, tuple[int, int]]  # of each of those: what is free, and the whole
