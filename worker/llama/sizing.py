"""The shape of a context, from the settings and from defaults that suit the device."""

from tokenloom.runtime.hardware import decoding_threads
from tokenloom.worker.config import MAX_TOKENS, WorkerConfig
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.graph import Observer
from tokenloom.worker.llama.memory import MAX_SEQUENCE_IDS
from tokenloom.worker.llama.model import Model

_CPU_KV_TOKENS_PER_SLOT = 512  # more is kept as cheaply in the host tier
_GPU_SLOTS = 128
_SHARED_GPU_KV_TOKENS = 32_768
_SCORED_LOGITS_BYTES = 64 << 20


def open_context(model: Model, config: WorkerConfig, observer: Observer | None = None) -> Context:
    """Makes a context of the wanted shape, with no check that it fits."""
    return Context(model, wanted_shape(model, config), observer)


def wanted_shape(model: Model, config: WorkerConfig, rewind_tokens: int = 0) -> ContextShape:
    """Returns the context shape that a worker takes where memory is plentiful."""
    threads = config.threads or decoding_threads()
    unified = config.kv_layout != "per-slot"
    shares_cells = unified and model.can_share_cells and config.prefix_cache
    slots = min(max(32, 4 * threads), 64) if model.uses_cpu else _GPU_SLOTS
    slots = min(config.max_seqs or slots, config.batch_tokens, MAX_SEQUENCE_IDS - shares_cells)
    kv_type = config.kv_type or ("f32" if model.is_f32 else "f16")
    row_bytes = 4 * max(model.vocabulary_size, 1)
    is_exact = kv_type == "f32" and config.flash_attention == "auto" and not model.splits_tensors
    return ContextShape(
        kv_tokens=config.kv_tokens or _wanted_kv_tokens(model, config, slots),
        slots=slots,
        batch_tokens=config.batch_tokens,
        scored_rows=max(1, min(_SCORED_LOGITS_BYTES // row_bytes, config.batch_tokens // 2)),
        threads=threads,
        kv_type=kv_type,
        flash_attention="off" if is_exact else config.flash_attention,  # it rounds K and V to f16
        unified=unified,
        shares_cells=shares_cells,
        rewind_tokens=rewind_tokens,
    )


def _wanted_kv_tokens(model: Model, config: WorkerConfig, slots: int) -> int:
    usable = min(slots * (config.max_model_len or model.trained_context or MAX_TOKENS), MAX_TOKENS)
    is_dedicated = all(gpu.is_dedicated for gpu in model.placement.gpus)
    if model.uses_cpu or (config.kv_layout == "per-slot" and not is_dedicated):
        wanted = max(slots, 32) * _CPU_KV_TOKENS_PER_SLOT
    else:
        wanted = usable if is_dedicated else min(usable, _SHARED_GPU_KV_TOKENS)
    return max(wanted, config.max_model_len or 0)
