"""A Llama model's config.json, as GGUF metadata."""

import math
from pathlib import Path
from typing import Annotated

import gguf
import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tokenloom.models.hf_folder import read_json
from tokenloom.protocol.errors import StartupError

_MODEL_TYPES = ("llama", "mistral")
_USE_GGUF = "use a GGUF file or repo of this model"

Count = Annotated[int, Meta(gt=0, lt=2**32)]


class Rope(Struct):
    """The settings of the rotary position embedding, as config.json gives them."""

    rope_type: str | None = None
    type: str | None = None  # the older spelling of rope_type
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: Count = 8192

    @property
    def kind(self) -> str:
        """The type of scaling, under either of its spellings, or "default" for none."""
        return self.rope_type or self.type or "default"


class LlamaConfig(Struct):
    """The fields of a Llama or Mistral config.json that the converter needs."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    max_position_embeddings: Count = 2048
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    sliding_window: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # transformers 5 moved theta and scaling here
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, folder: Path) -> "LlamaConfig":
        """Reads a folder's config.json, and raises `StartupError` if it cannot be converted."""
        path = folder / "config.json"
        raw = read_json(path)
        if raw.get("model_type") not in _MODEL_TYPES:
            raise StartupError(
                f"only {' and '.join(_MODEL_TYPES)} models are converted, and this one is "
                f"{raw.get('model_type')!r}; {_USE_GGUF}"
            )
        try:
            config = msgspec.convert(raw, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"{path} is not a Llama config: {error}") from None
        unsupported = {
            "quantised weights": raw.get("quantization_config"),
            f"the activation {config.hidden_act!r}": config.hidden_act != "silu",
            f"{config.rope.kind!r} RoPE": config.rope.kind not in ("default", "linear", "llama3"),
        }
        for feature, present in unsupported.items():
            if present:
                raise StartupError(f"cannot convert a model with {feature}; {_USE_GGUF}")
        return config

    @property
    def rope(self) -> Rope:
        """The RoPE settings, from whichever field has them, or else the defaults."""
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def theta(self) -> float:
        """RoPE's base frequency, from the RoPE settings or else from the top level."""
        return self.rope.rope_theta or self.rope_theta

    @property
    def kv_heads(self) -> int:
        """The number of key and value heads, by default one for each attention head."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The width of one attention head, by default an equal share of the hidden size."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def write(self, writer: gguf.GGUFWriter) -> None:
        """Adds the model's dimensions and RoPE settings to a GGUF file's metadata."""
        # llama.cpp's Llama graph has no sliding window, so it is only right up to the window.
        writer.add_context_length(min(self.max_position_embeddings, self.sliding_window or 2**32))
        writer.add_vocab_size(self.vocab_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.theta)
        if self.rope.kind == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope.factor)

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Returns what Llama 3.1's scaling divides each RoPE frequency by, or None without it.

        It slows the long wavelengths by `factor`, and blends in the middle ones.
        """
        rope = self.rope
        if rope.kind != "llama3":
            return None
        wavelengths = math.tau * self.theta ** (np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope.original_max_position_embeddings / wavelengths
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0.0, 1.0])
        return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)
