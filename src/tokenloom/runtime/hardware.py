"""The cores and memory that this process may use, within the limits of its cgroups."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")
# Version 2's names, then version 1's. Above memory.high a process is slowed to a crawl.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
CORES_VARIABLE = "_TOKENLOOM_CORES"  # a descriptor of the file by which workers divide the cores
_CORES_WITH_ONE_TO_SPARE = 8
MOST_HOST_CACHE_BYTES = 8 << 30


def usable_cores() -> int:
    """Counts the physical cores that we may use. A second thread on one only slows the first."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no quota is "max" or -1
                counts.append(int(quota) // int(period))
    return max(1, min(counts))


def decoding_threads() -> int:
    """Returns the default number of threads for decoding, which is one for each usable core.

    Where one core is a small loss, it is left to the router, the detokenizer and clients.
    """
    cores = usable_cores()
    has_siblings = len(psutil.Process().cpu_affinity() or ()) > cores if psutil.LINUX else False
    return cores - 1 if cores >= _CORES_WITH_ONE_TO_SPARE and not has_siblings else cores


def available_memory() -> int:
    """Returns the bytes that we can still take before the machine or a cgroup of ours is full."""
    room = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limits = (word for name in _MEMORY_LIMITS for word in _words(group / name))
        room += [int(limit) - _held_bytes(group) for limit in limits if limit.isdigit()]
    return max(0, min(room))


def host_cache_bytes(share: float) -> int:
    """Returns the default size of a worker's host cache, given its share of the memory."""
    return min(int(available_memory() * share / 4), MOST_HOST_CACHE_BYTES)


def format_size(size: float) -> str:
    """Formats a number of bytes in GiB, or in MiB if it is under one GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _held_bytes(group: Path) -> int:
    """Returns what a cgroup and those below it use, less the file cache, which can be dropped."""
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
    return sum(int(counts.get(name, 0)) for name in names)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its ancestors, whose limits all apply."""
    own: dict[str, Path] = {}  # by controller; version 2 has one tree for all, and names none
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _text(_PROCESS / "mountinfo").splitlines():
        match line.split(" "):
            case [_, _, _, root, top, *_, "-", "cgroup2", _, _]:
                group = own.get("")
            case [_, _, _, root, top, *_, "-", "cgroup", _, has] if controller in has.split(","):
                group = own.get(controller)
            case _:
                continue
        # A container's mount starts at its own cgroup, and not at the root of the tree.
        if group and group.is_relative_to(_unescape(root)) and ".." not in group.parts:
            below = group.relative_to(_unescape(root))
            yield from (_unescape(top) / each for each in (below, *below.parents))


def _unescape(path: str) -> Path:
    """Decodes a path of mountinfo, which has spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
