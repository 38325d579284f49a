"""Paths in a cluster file are relative to its folder."""

from os.path import exists, expanduser
from pathlib import Path
from typing import Any

from tokenloom.worker.config import NO_PROJECTOR


def anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a table's values with every path among them made absolute."""
    return {name: _anchor(name, value, folder) for name, value in values.items()}


def _anchor(name: str, value: Any, folder: Path) -> Any:
    if name == "chat_template" and str(value) == value.stem and not exists(folder / value):
        return value  # the name of a built-in one
    if isinstance(value, Path):
        return folder / expanduser(value)
    if name in ("source", "draft") and value:
        return _model(value, folder)
    if name == "mmproj" and value != NO_PROJECTOR:
        return _model(value, folder)
    if name == "lora":
        adapters = (each.strip().rpartition("=") for flag in value for each in flag.split(","))
        return tuple(f"{n}{is_named}{folder / expanduser(f)}" for n, is_named, f in adapters)
    return value


def _model(source: str, folder: Path) -> str:
    """Anchors a model, with any :quant, unless it is a repo's name."""
    path = expanduser(source)
    is_here = exists(folder / path) or (":" in path and exists(folder / path.rpartition(":")[0]))
    is_repo = path.count("/") == 1 and not path.startswith((".", "/")) and ".gguf" not in path
    return source if is_repo and not is_here else str(folder / path)
