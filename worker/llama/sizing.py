"""Choosing the size of the KV cache, and refusing one that memory cannot hold."""

from dataclasses import replace

from tokenloom.hardware import available_memory, format_size, usable_cores
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.graph import Observer
from tokenloom.worker.llama.model import Model

_DEFAULT_KV_TOKENS = 16_384
_LEAST_KV_TOKENS = 512
_SCORED_LOGITS_BYTES = 64 << 20
_MEMORY_SHARE = 0.9  # the rest is for compute buffers


def open_context(model: Model, config: WorkerConfig, observer: Observer | None = None) -> Context:
    """With no size given, the default is halved until it fits."""
    row_bytes = 4 * len(model.tokenizer.pieces)
    shape = ContextShape(
        kv_tokens=config.kv_tokens or max(_DEFAULT_KV_TOKENS, config.max_model_len or 0),
        slots=config.max_seqs,
        batch_tokens=config.batch_tokens,
        scored_rows=max(1, min(_SCORED_LOGITS_BYTES // row_bytes, config.batch_tokens // 2)),
        threads=config.threads or usable_cores(),
        kv_type=config.kv_type or ("f32" if model.is_f32 else "f16"),
    )
    least = config.kv_tokens or config.max_model_len or _LEAST_KV_TOKENS
    per_token, per_slot = _measure_state(model, shape)
    while True:
        try:
            _check_host_memory(model, shape, per_token * shape.kv_tokens + per_slot * shape.slots)
            return Context(model, shape, observer)
        except StartupError:
            if shape.kv_tokens <= least:
                raise
            shape = replace(shape, kv_tokens=max(shape.kv_tokens // 2, least))


def _measure_state(model: Model, shape: ContextShape) -> tuple[int, int]:
    """Bytes per token and per slot. Measuring works for every architecture, and warms it up."""
    probe = Context(model, replace(shape, kv_tokens=256, slots=1, batch_tokens=32))
    try:
        sizes = []
        for position in range(2):
            batch = Batch()
            batch.add(0, position, [0], outputs=1)
            probe.decode(batch)
            sizes.append(probe.state_size(0))
    except DecodeError as error:
        raise StartupError(f"the model cannot decode a token: {error}") from None
    finally:
        probe.close()
    per_token = sizes[1] - sizes[0]
    return per_token, sizes[0] - per_token


def _check_host_memory(model: Model, shape: ContextShape, cache_bytes: int) -> None:
    # A GPU refuses what it cannot hold. Linux grants it, and kills the process later.
    host_share = 1 - model.gpu_layers / model.layers
    # Mapped weights count as available, though dropping them would slow every step.
    available = max(0, available_memory() * _MEMORY_SHARE - model.size * host_share)
    if cache_bytes * host_share > available:
        raise StartupError(
            f"not enough memory: a KV cache of {shape.kv_tokens} tokens takes "
            f"{format_size(cache_bytes * host_share)} and {format_size(available)} is left beside "
            "the weights; lower --kv-tokens or --max-seqs"
        )
