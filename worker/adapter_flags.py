"""The values of --lora."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenloom.protocol import limits
from tokenloom.protocol.aliases import ANY_NAME
from tokenloom.protocol.errors import StartupError

_SCALED = re.compile(r"(.+):(-?(?:\d+\.?\d*|\.\d+))")


class AdapterFlag(NamedTuple):
    """An adapter's name and file, and its scale for a request that chooses no adapter."""

    name: str
    path: Path
    default_scale: float


def read_adapter_flags(values: Sequence[str]) -> list[AdapterFlag]:
    """Reads each NAME=FILE, or FILE[:SCALE] as llama-server has it. Raises `StartupError`."""
    flags = [_read(each.strip()) for value in values for each in _split(value)]
    names = [flag.name for flag in flags]
    if len(flags) > limits.MAX_ADAPTERS:
        raise StartupError(f"--lora takes at most {limits.MAX_ADAPTERS} adapters")
    for name, path, scale in flags:
        if names.count(name) > 1:
            raise StartupError(f"two adapters are named {name!r}; give each as --lora NAME=FILE")
        is_taken = name.isdecimal() or name == ANY_NAME  # a request may choose one by its number
        if is_taken or not (0 < len(name) <= limits.MAX_NAME_LENGTH and name.isprintable()):
            raise StartupError(f"--lora takes NAME=FILE, with a word as the name of {path}")
        if abs(scale) > limits.MAX_ADAPTER_SCALE:
            raise StartupError(f"--lora takes a scale of at most {limits.MAX_ADAPTER_SCALE:g}")
    return flags


def _split(value: str) -> list[str]:
    """Splits a list with commas, unless they are a part of a file's name."""
    return [value] if os.path.exists(value.partition("=")[2] or value) else value.split(",")


def _read(value: str) -> AdapterFlag:
    name, is_named, file = value.partition("=")
    if not is_named or os.path.exists(value):
        is_named, file = "", value
    scale = 0.0 if is_named else 1.0
    if scaled := _SCALED.fullmatch(file):
        file, scale = scaled[1], float(scaled[2])
    path = Path(os.path.expanduser(file.strip()))
    return AdapterFlag(name.strip() if is_named else path.stem, path, scale)
