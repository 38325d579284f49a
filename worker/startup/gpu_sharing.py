"""Dividing a machine's GPUs among the workers of `serve`.

The supervisor runs this as a child, because asking a GPU for its memory takes some of it.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.runtime.children import exit_with_parent
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.devices import Gpu
from tokenloom.worker.llama.placement import given_gpus
from tokenloom.worker.startup.fitting import fits_on_gpus

_LEAST_SHARE = 0.001


def share_gpus(path: Path, config: WorkerConfig, workers: int | None) -> list[dict[str, Any]]:
    """Divides the GPUs among workers, and returns what each one's settings add to `config`.

    The list is empty if there is no GPU. With no `workers`, there are as many as can each hold the
    whole model on GPUs of its own.
    """
    gpus, _ = given_gpus(config)
    if not gpus:
        return []
    names = list(dict.fromkeys(gpu.name for gpu in gpus))
    if config.tensor_split or config.split_mode == "none":  # the user has placed them all
        return [{"gpu_share": _share(gpus, workers or 1, config)}] * (workers or 1)

    def holds_model(group: Sequence[str]) -> bool:
        return fits_on_gpus(path, replace(config, device=",".join(group), main_gpu=0))

    if workers is None:
        workers = count_workers(names, holds_model) if config.split_mode == "layer" else 1
    groups = group_gpus(names, workers)
    return [
        {
            "device": ",".join(group),
            "main_gpu": 0,
            "gpu_share": _share([g for g in gpus if g.name in group], groups.count(group), config),
        }
        for group in groups
    ]


def group_gpus(names: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Returns each worker's GPUs: neighbours in groups of about equal size, or one to share."""
    if workers >= len(names):
        return [[names[index % len(names)]] for index in range(workers)]
    ends = [len(names) * index // workers for index in range(workers + 1)]
    return [names[ends[index] : ends[index + 1]] for index in range(workers)]


def count_workers(names: Sequence[str], holds_model: Callable[[Sequence[str]], bool]) -> int:
    """Returns the most workers whose groups of GPUs each hold the model, and at least one."""
    counts = range(len(names), 1, -1)
    return next((n for n in counts if all(map(holds_model, group_gpus(names, n)))), 1)


def _share(gpus: Sequence[Gpu], sharers: int, config: WorkerConfig) -> float:
    """Returns the `gpu_share` of each of `sharers` workers: an equal part of what is free now.

    It is given as a part of the whole memory, so that it holds at a restart.
    """
    if sharers == 1:
        return config.gpu_share
    free = min(memory.free / max(memory.total, 1) for memory in map(Gpu.memory, gpus))
    return max(min(free, config.gpu_share) / sharers, _LEAST_SHARE)


if __name__ == "__main__":
    exit_with_parent()
    request = tuple[Path, WorkerConfig, int | None]
    arguments = msgspec.json.decode(sys.argv[1], type=request, dec_hook=lambda kind, v: kind(v))
    print(msgspec.json.encode(share_gpus(*arguments)).decode())
