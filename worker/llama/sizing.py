"""Choosing threads, slots and the KV cache from the hardware, and refusing what cannot fit."""

from dataclasses import replace

from tokenloom.hardware import available_memory, decoding_threads, format_size
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import MAX_TOKENS, WorkerConfig
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.devices import GPU_SPARE_BYTES
from tokenloom.worker.llama.graph import Observer
from tokenloom.worker.llama.memory import MAX_SEQUENCE_IDS
from tokenloom.worker.llama.model import Model

_LEAST_KV_TOKENS = 512
_CPU_KV_TOKENS_PER_SLOT = 512  # more is kept as cheaply in the host tier
_GPU_SLOTS = 128
_SLOTS_SHARE = 0.5  # of the room, for the state that each slot of a hybrid model takes up front
_SCORED_LOGITS_BYTES = 64 << 20
MEMORY_SHARE = 0.9  # the rest is for compute buffers


def open_context(
    model: Model, config: WorkerConfig, observer: Observer | None = None, rewind_tokens: int = 0
) -> Context:
    """Make a context. Slots and a KV size that are not given are chosen so that they fit."""
    shape = _shape(model, config, rewind_tokens)
    least = config.kv_tokens or config.max_model_len or _LEAST_KV_TOKENS
    per_token, per_slot = _measure_state(model, shape)
    shape = replace(shape, token_bytes=per_token, slot_bytes=per_slot)
    per_slot *= 1 + rewind_tokens
    room = _gpu_room(model, config)
    if room is not None and model.is_recurrent and not config.max_seqs:
        for_tokens = per_token * (config.kv_tokens or config.max_model_len or 0)
        for_slots = min(room * _SLOTS_SHARE if per_token else room, room - for_tokens)
        shape = replace(shape, slots=max(1, min(shape.slots, int(for_slots // per_slot))))
    if not config.kv_tokens:
        default = _default_kv_tokens(model, config, shape.slots, room, per_token, per_slot)
        shape = replace(shape, kv_tokens=max(default, least))
    while True:
        try:
            _check_host_memory(model, shape, per_token * shape.kv_tokens + per_slot * shape.slots)
            return Context(model, shape, observer)
        except StartupError:
            if shape.kv_tokens <= least:
                raise
            shape = replace(shape, kv_tokens=max(shape.kv_tokens // 2, least))


def _shape(model: Model, config: WorkerConfig, rewind_tokens: int) -> ContextShape:
    threads = config.threads or decoding_threads()
    slots = _GPU_SLOTS if model.gpu_layers == model.layers else min(max(32, 4 * threads), 64)
    unified = config.kv_layout != "per-slot"
    shares_cells = unified and model.can_share_cells and config.prefix_cache
    kv_type = config.kv_type or ("f32" if model.is_f32 else "f16")
    row_bytes = 4 * len(model.tokenizer.pieces)
    is_exact = kv_type == "f32" and config.flash_attention == "auto"
    return ContextShape(
        kv_tokens=config.kv_tokens or 0,
        slots=min(config.max_seqs or slots, config.batch_tokens, MAX_SEQUENCE_IDS - shares_cells),
        batch_tokens=config.batch_tokens,
        scored_rows=max(1, min(_SCORED_LOGITS_BYTES // row_bytes, config.batch_tokens // 2)),
        threads=threads,
        kv_type=kv_type,
        flash_attention="off" if is_exact else config.flash_attention,  # it rounds K and V to f16
        unified=unified,
        shares_cells=shares_cells,
        rewind_tokens=rewind_tokens,
    )


def _gpu_room(model: Model, config: WorkerConfig) -> float | None:
    """The bytes that a context's state may take, if all of it is on GPUs."""
    if model.gpu_layers < model.layers:
        return None
    free = sum(gpu.free_bytes - GPU_SPARE_BYTES for gpu in model.gpus) * config.memory_share
    if config.draft or config.speculate == "mtp":
        free /= 2  # the proposer has a KV cache of as many tokens
    return free * MEMORY_SHARE


def _default_kv_tokens(
    model: Model,
    config: WorkerConfig,
    slots: int,
    room: float | None,
    per_token: int,
    per_slot: int,
) -> int:
    if room is None or not per_token:
        return max(slots, 32) * _CPU_KV_TOKENS_PER_SLOT
    fitting = int(room - per_slot * slots) // per_token // 256 * 256
    return min(fitting, slots * (config.max_model_len or model.trained_context), MAX_TOKENS)


def _measure_state(model: Model, shape: ContextShape) -> tuple[int, int]:
    """Bytes per token and per slot. Measuring works for every architecture, and warms it up."""
    probe = Context(model, replace(shape, kv_tokens=256, slots=1, batch_tokens=32, rewind_tokens=0))
    try:
        sizes = []
        for position in range(2):
            batch = Batch()
            batch.add(0, position, [0], outputs=1)
            probe.decode(batch)
            sizes.append(probe.memory.state_size(0))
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
    available = max(0, available_memory() * MEMORY_SHARE - model.size * host_share)
    if cache_bytes * host_share > available:
        raise StartupError(
            f"not enough memory: a KV cache of {shape.kv_tokens} tokens takes "
            f"{format_size(cache_bytes * host_share)} and {format_size(available)} is left beside "
            "the weights; lower --kv-tokens or --max-seqs"
        )
