"""The memory that a model will need, from its header alone."""

from pathlib import Path
from typing import NamedTuple

import llama_cpp

from tokenloom.models.llama.library import load_without_weights, metadata
from tokenloom.models.parts import model_size


class Footprint(NamedTuple):
    weight_bytes: int
    layers: int
    trained_context: int
    kv_bytes_per_token: int  # at most: recurrent and sliding-window layers take less


def measure_footprint(path: Path) -> Footprint:
    model = load_without_weights(path)

    def setting(name: str) -> int:
        """0 if it is absent, or differs by layer."""
        value = metadata(model, f"{metadata(model, 'general.architecture')}.{name}") or ""
        return int(value) if value.isdigit() else 0

    heads, layers = setting("attention.head_count"), setting("block_count")
    usual = setting("embedding_length") // max(heads, 1)
    head_width = sum(setting(f"attention.{part}_length") or usual for part in ("key", "value"))
    value_bytes = 4 if metadata(model, "general.file_type") == "0" else 2
    footprint = Footprint(
        model_size(path),
        layers,
        setting("context_length"),
        layers * (setting("attention.head_count_kv") or heads or 1) * head_width * value_bytes,
    )
    llama_cpp.llama_model_free(model)
    return footprint
