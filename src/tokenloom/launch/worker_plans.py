"""Dividing a machine among the workers of `serve`: its GPUs, its cores and its memory."""

import json
import logging
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.models.parts import model_size
from tokenloom.runtime.children import Child
from tokenloom.runtime.hardware import (
    available_memory,
    decoding_threads,
    format_size,
    host_cache_bytes,
)
from tokenloom.worker.config import WorkerConfig

log = logging.getLogger(__name__)

_COPIES_SHARE = 0.75  # of the memory; the rest is for KV caches


def plan_workers(model: Path, workers: int | None, config: WorkerConfig) -> list[WorkerConfig]:
    """Returns each worker's config, with its share of the machine. It also holds for restarts."""
    on_gpus = [] if workers == 1 or config.gpu_layers == 0 else _share_gpus(model, workers, config)
    count = len(on_gpus) or workers or 1
    config = replace(config, threads=config.threads or max(1, decoding_threads() // count))
    if count == 1:
        return [config]
    if config.kv_host_mb is None:
        config = replace(config, kv_host_mb=host_cache_bytes(config.memory_share / count) >> 20)
    return [replace(config, **each) for each in on_gpus] or [
        _fit_copies(model, count, config)
    ] * count


def _fit_copies(model: Path, workers: int, config: WorkerConfig) -> WorkerConfig:
    """Falls back to stock kernels, whose workers can share the file, if ours would not fit."""
    try:
        needed = workers * model_size(model)
    except OSError:  # a worker will say why
        return config
    if config.kernels == "stock" or needed < available_memory() * _COPIES_SHARE:
        return config
    log.warning(
        "using stock kernels: ours need a copy of the weights in each worker, %s in all; "
        "use fewer --workers to get them",
        format_size(needed),
    )
    return replace(config, kernels="stock")


def _share_gpus(model: Path, workers: int | None, config: WorkerConfig) -> list[dict[str, Any]]:
    """Asks a child how workers should share the GPUs. If that fails, a worker will say why."""
    request = msgspec.json.encode((model, config, workers), enc_hook=str).decode()
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = Child(
        "the search for GPUs", "tokenloom.worker.startup.gpu_sharing", [request], **streams
    )
    try:
        answer, _ = child.process.communicate()
    finally:
        child.stop()
    return [] if child.process.returncode else list(json.loads(answer.splitlines()[-1]))
