"""The cores and memory that this process may use, container limits included."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_CORES_WITH_ONE_TO_SPARE = 8
_MOST_HOST_CACHE_BYTES = 8 << 30


def usable_cores() -> int:
    """Physical cores: a second ggml thread on one core only slows the first."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    match _read_cgroup("cpu.max"):
        case [quota, period] if quota.isdigit():
            counts.append(int(quota) // int(period))
    return max(1, min(counts))


def decoding_threads() -> int:
    """Where one core is a small loss, it is left to the router, the detokenizer and clients."""
    cores = usable_cores()
    has_siblings = len(psutil.Process().cpu_affinity() or ()) > cores if psutil.LINUX else False
    return cores - 1 if cores >= _CORES_WITH_ONE_TO_SPARE and not has_siblings else cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    match _read_cgroup("memory.max"), _read_cgroup("memory.stat"):
        case [limit], ["anon", used, *_] if limit.isdigit():
            return min(available, int(limit) - int(used))
    return available


def host_cache_bytes(share: float) -> int:
    """The default size of a worker's host cache, given its share of this machine's memory."""
    return min(int(available_memory() * share / 4), _MOST_HOST_CACHE_BYTES)


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _read_cgroup(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
