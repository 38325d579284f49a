"""Reading `--override-tensor` and `--override-kv`, which are spelled as llama.cpp's are."""

import re
from collections.abc import Callable, Iterable

from tokenloom.protocol.errors import StartupError

MetadataValue = bool | int | float | str

_MOST_BYTES = 127  # of a key or a string: llama.cpp holds them in fixed arrays
_READERS: dict[str, Callable[[str], MetadataValue]] = {
    "int": int,
    "float": float,
    "bool": lambda text: bool(("false", "true").index(text.strip().lower())),
    "str": str,
}


def tensor_overrides(flags: Iterable[str]) -> list[tuple[str, str]]:
    """Parses `--override-tensor` into pairs of a tensor name pattern and the device to use."""
    overrides = []
    for flag in flags:
        pair = r"([^=]+)=([^=,]+)(?:,|$)"  # a pattern may have commas of its own
        if not re.fullmatch(f"(?:{pair})+", flag):
            raise StartupError(f"--override-tensor takes REGEX=DEVICE, as exps=CPU, not {flag!r}")
        overrides += [(pattern.strip(), where.strip()) for pattern, where in re.findall(pair, flag)]
    for pattern, _ in overrides:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(f"--override-tensor: {pattern!r} is no regex: {error}") from None
    return overrides


def metadata_overrides(flags: Iterable[str]) -> dict[str, MetadataValue]:
    """Parses `--override-kv` into the new value of each metadata key."""
    parts = (part for flag in flags for part in re.split(r",\s*(?=[\w.-]+=\w+:)", flag))
    return dict(map(_read_metadata, parts))


def _read_metadata(text: str) -> tuple[str, MetadataValue]:
    key, _, rest = text.partition("=")
    kind, colon, written = rest.partition(":")
    try:
        value = _READERS[kind.strip().lower()](written)
    except (KeyError, ValueError):
        colon = ""
    if not colon or not key.strip() or (isinstance(value, int) and abs(value) >= 1 << 32):
        raise StartupError(
            "--override-kv takes KEY=TYPE:VALUE, with a type of int (32 bits), float, bool or str, "
            f"as tokenizer.ggml.add_bos_token=bool:false, not {text!r}"
        )
    if max(len(key.encode()), len(written.encode())) > _MOST_BYTES:
        raise StartupError(f"--override-kv takes keys and values of up to {_MOST_BYTES} bytes")
    return key.strip(), value
