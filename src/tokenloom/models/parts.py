"""The files that a GGUF model is split into."""

import re
from pathlib import Path

_SPLIT_NAME = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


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
