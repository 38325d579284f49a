"""The files that a GGUF model is split into."""

import hashlib
import re
from pathlib import Path

_SPLIT_NAME = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
_BLOCKS, _BLOCK_BYTES = 1024, 16 << 10


def model_parts(path: Path) -> list[Path]:
    """Returns the files of a model, in order, given any one of them."""
    split = _SPLIT_NAME.fullmatch(path.name)
    if not split:
        return [path]
    stem, count = split.groups()
    numbers = range(1, int(count) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers] or [path]


def model_size(path: Path) -> int:
    """Returns the bytes that a model takes on disk, over all its parts."""
    return sum(part.stat().st_size for part in model_parts(path))


def sample_of(path: Path) -> bytes:
    """Returns a digest of blocks from all over a model's files, which any training changes.

    Reading the whole of a large model would add minutes to each start.
    """
    digest = hashlib.sha256()
    for part in model_parts(path):
        size = part.stat().st_size
        with part.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()


def stamp_of(path: Path) -> tuple[int, int]:
    """Returns a file's size and the time when it was written, or zeros if there is none."""
    try:
        stat = path.stat()
    except OSError:
        return 0, 0
    return stat.st_size, stat.st_mtime_ns
