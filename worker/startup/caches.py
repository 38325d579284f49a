"""Which prefix cache suits a model, a device and the settings."""

import hashlib
import logging
from pathlib import Path

from tokenloom.models.parts import model_parts, sample_of
from tokenloom.runtime.hardware import format_size, host_cache_bytes
from tokenloom.worker.backend import Memory
from tokenloom.worker.cache.base import KvCache
from tokenloom.worker.cache.checkpoints import Checkpoints
from tokenloom.worker.cache.digests import file_digest
from tokenloom.worker.cache.disk import Disk
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.idle_slots import IdleSlots
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.cache.shared_cells import SharedCells
from tokenloom.worker.cache.store import Store
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.memory import MAX_SEQUENCE_IDS, STATE_VERSION
from tokenloom.worker.speculation.mirror import MirroredMemory
from tokenloom.worker.startup.calibration import idle_slowdown, state_bytes

log = logging.getLogger(__name__)

_TOLERATED_SLOWDOWN = 1.25  # above the noise of a few timings, and far below dense attention's
# Saving stops every stream, and a GPU computes fewer tokens than this again in a step or two.
_LEAST_SAVED_FROM_GPU = 256
_SLIGHT_BYTES = 4 << 20  # of state, which are saved in about a step


def keeps_idle_cells(context: Context, config: WorkerConfig, own_attention: bool) -> bool:
    """Returns whether finished sequences' cells should stay on the device.

    With `--kv-layout auto`, it may time a step to see whether idle cells slow it.
    """
    if config.kv_layout != "auto":
        return config.kv_layout == "pooled"
    if not context.shape.shares_cells:
        return context.model.has_partial_state
    if own_attention or _is_remote(context):  # ours never looks at an idle cell
        return True
    slowdown = idle_slowdown(context)
    log.debug("a pool full of idle cells makes a step take %.2f times as long", slowdown)
    return slowdown < _TOLERATED_SLOWDOWN


def open_cache(
    context: Context,
    head: Context | None,
    config: WorkerConfig,
    pooled: bool,
    events: CacheEvents,
    memory: Memory,
) -> KvCache:
    """Builds the KV cache that suits the context and the settings, with its host and disk tiers.

    `memory` is the context's own, or its `MropePositions`, whose saved state has another format.
    """
    view = _view_of(context, memory)
    memory = MirroredMemory(memory, head.memory) if head else memory
    if not config.prefix_cache:
        return KvCache(memory)
    host_bytes = host_cache_bytes(config.memory_share)
    if config.kv_host_mb is not None:
        host_bytes = config.kv_host_mb << 20
    # llama.cpp fetches remote cells with a round trip for each stretch of each tensor, and streams
    # interleave their cells. All streams would wait for that, unlike for computing them again.
    cells_stay = _is_remote(context) and config.kv_layout == "auto" and not config.kv_disk
    if cells_stay and (context.model.window or not context.model.is_recurrent):
        host_bytes = 0
    disk = None
    if config.kv_disk:
        fingerprint = _fingerprint(context, head, view, config.kv_disk)
        disk = Disk(config.kv_disk, fingerprint, config.kv_disk_mb << 20)
    store, shape, model = Store(events, host_bytes, disk), context.shape, context.model
    keeps_slots = pooled and model.has_partial_state
    kind = "idle slots" if keeps_slots else "checkpoints"
    kind = ("pooled" if pooled else "compact") if shape.shares_cells else kind
    log.info("prefix cache: %s, with up to %s of host memory", kind, format_size(host_bytes))
    least = 0 if disk else _least_saved(context)
    if keeps_slots:
        window = model.window if model.rewinds_freely else 0
        return IdleSlots(memory, store, events, shape.kv_tokens, window, least, cells_stay)
    if not shape.shares_cells:
        return Checkpoints(memory, store, events, least) if store.is_enabled else KvCache(memory)
    spare_ids = range(shape.batch_ids, MAX_SEQUENCE_IDS) if pooled else ()
    return SharedCells(memory, store, events, shape.kv_tokens, shape.slots, spare_ids, least)


def transfer_fingerprint(
    context: Context, head: Context | None, cache: KvCache, memory: Memory, sample: bytes
) -> str:
    """Returns what a peer must have in common to exchange state, or nothing if none can.

    The weights are known by their `sample`, as a hash of them all would delay every start.
    """
    if _is_remote(context) or not isinstance(cache, ReusingCache):
        return ""
    digest = _digest_of_format(context, head, _view_of(context, memory))
    kind = type(cache).__name__, context.shape.keeps_old_windows
    digest.update(repr(kind).encode() + sample)
    if head and head.model.path != context.model.path:
        digest.update(sample_of(head.model.path))
    return digest.hexdigest()[:32]


def _view_of(context: Context, memory: Memory) -> bytes:
    return b"" if memory is context.memory else b"mrope-1"


def _is_remote(context: Context) -> bool:
    return any(gpu.is_remote for gpu in context.model.placement.gpus)


def _least_saved(context: Context) -> int:
    """Returns the fewest tokens whose state is worth copying to the host unless room is short."""
    if context.model.uses_cpu or state_bytes(context, _LEAST_SAVED_FROM_GPU) < _SLIGHT_BYTES:
        return 0
    return _LEAST_SAVED_FROM_GPU


def _fingerprint(context: Context, head: Context | None, view: bytes, root: Path) -> bytes:
    """Returns a digest of all that saved state depends on, including the model's files.

    llama.cpp would load another model's state without an error.
    """
    digest = _digest_of_format(context, head, view)
    for path in dict.fromkeys(each.model.path for each in (context, head) if each):
        for part in model_parts(path):
            digest.update(file_digest(part, root))
    return digest.digest()[:16]


def _digest_of_format(context: Context, head: Context | None, view: bytes) -> "hashlib._Hash":
    shape = context.shape
    streams = 1 if shape.unified else shape.slots
    layout = (STATE_VERSION, shape.kv_type, shape.flash_attention, streams, shape.shares_cells)
    digest = hashlib.sha256(repr((*layout, head is not None)).encode() + view)
    if overrides := sorted((context.model.rope | context.model.overrides).items()):
        digest.update(repr(overrides).encode())
    return digest
