"""A worker's settings. None means that the worker chooses from the model and the machine."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.protocol.errors import StartupError

MAX_SEQS = 256  # llama.cpp's own limit
_MAX_TOKENS = 1 << 24
_MAX_THREADS = 512


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    threads: int | None = None
    """CPU threads. Default: the physical cores, shared between the workers of `serve`."""
    max_seqs: int = 32
    """Requests decoded at once."""
    kv_tokens: int | None = None
    """Tokens in the KV cache, shared by all requests. Default: 16384, or what memory allows."""
    max_model_len: int | None = None
    """Longest prompt plus answer. Default: the model's context, at most the KV cache."""
    gpu_layers: int | None = None
    """Layers on the GPU. Default: all, if llama.cpp was built for one."""
    batch_tokens: int = 512
    """Most tokens in one step. Fewer keeps streams smoother while long prompts arrive."""
    kv_type: Literal["f16", "f32"] | None = None
    """Type of the KV cache. Default: f32 for an F32 model, else f16."""
    plugin: tuple[str, ...] = ()
    """A decode hook or tensor callback, as module:object[:name=value,...]. May be repeated."""

    def __post_init__(self) -> None:
        ranges = (
            ("threads", 1, _MAX_THREADS),
            ("max_seqs", 1, MAX_SEQS),
            ("kv_tokens", 2, _MAX_TOKENS),
            ("max_model_len", 2, self.kv_tokens or _MAX_TOKENS),
            ("gpu_layers", 0, 1 << 16),
            ("batch_tokens", self.max_seqs, 1 << 16),
        )
        for name, low, high in ranges:
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                flag = name.replace("_", "-")
                bound = {"max_model_len": " (--kv-tokens)", "batch_tokens": " (--max-seqs or more)"}
                raise StartupError(
                    f"--{flag} must be from {low} to {high}{bound.get(name, '')}, not {value}"
                )
