"""Limits of cgroups, on made-up trees of a machine with 64 cores and 100 GiB free."""

import os
from types import SimpleNamespace

import psutil
import pytest

from tokenloom.runtime import hardware

GIB = 1 << 30
UNIT = "system.slice/loom.service"
NO_LIMIT_IN_VERSION_1 = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes the process's cgroups, the mounts as (folder, root, type, options), and the files."""
    monkeypatch.setattr(hardware, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    def make(cgroups, mounts, files):
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for folder, root, kind, options in mounts:
            lines.append(f"30 22 0:26 {root} {tmp_path}/{folder} rw - {kind} {kind} {options}")
        files = {"cgroup": "\n".join(cgroups), "mountinfo": "\n".join(lines), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


def limits():
    return hardware.usable_cores(), hardware.available_memory() / GIB


def test_a_system_without_cgroups_has_the_whole_machine(machine):
    assert limits() == (64, 100)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({f"{UNIT}/cpu.max": "max 100000", f"{UNIT}/memory.max": "max"}, (64, 100)),
        ({f"{UNIT}/cpu.max": "250000 100000", f"{UNIT}/memory.max": 8 * GIB}, (2, 6)),
        ({f"{UNIT}/cpu.max": "50000 100000", f"{UNIT}/memory.max": GIB}, (1, 0)),
        ({f"{UNIT}/cpu.max": "9900000 100000", f"{UNIT}/memory.max": 500 * GIB}, (64, 100)),
        ({f"{UNIT}/memory.max": 8 * GIB, f"{UNIT}/memory.high": 5 * GIB}, (64, 3)),
        ({"system.slice/cpu.max": "400000 100000", f"{UNIT}/cpu.max": "800000 100000"}, (4, 100)),
        ({"system.slice/memory.max": 12 * GIB, f"{UNIT}/memory.max": 8 * GIB}, (64, 2)),
        ({"user.slice/cpu.max": "100000 100000", "user.slice/memory.max": GIB}, (64, 100)),
    ],
    ids=["none", "own", "tiny", "huge", "high", "slice's cores", "slice's memory", "another's"],
)
def test_the_tightest_limit_of_a_unit_and_its_slice_holds(machine, files, expected):
    used = {
        f"{UNIT}/memory.stat": f"anon {GIB}\nfile {4 * GIB}\nshmem {GIB}",
        "system.slice/memory.stat": f"anon {9 * GIB}\nfile {4 * GIB}\nshmem {GIB}",
    }
    tree = {f"v2/{name}": text for name, text in (used | files).items()}
    machine([f"0::/{UNIT}"], [("v2", "/", "cgroup2", "rw")], tree)
    assert limits() == expected


@pytest.mark.parametrize(
    ("own", "root"),
    [("/", "/"), ("/docker/1f", "/docker/1f"), (r"/a\x2db:c/task", r"/a\134x2db:c")],
    ids=["own namespace", "host's namespace", "escaped"],
)
def test_a_containers_limits_are_at_the_top_of_its_mount(machine, own, root):
    files = {"v2/cpu.max": "300000 100000", "v2/memory.max": 4 * GIB}
    machine([f"0::{own}"], [("v2", root, "cgroup2", "rw")], files)
    assert limits() == (3, 4)


@pytest.mark.parametrize(("own", "root"), [("/ours", "/theirs"), ("/../ours", "/")])
def test_a_mount_that_does_not_hold_our_cgroup_is_ignored(machine, own, root):
    machine([f"0::{own}"], [("v2", root, "cgroup2", "rw")], {"v2/memory.max": GIB})
    assert limits() == (64, 100)


def test_version_1_has_a_tree_for_each_controller(machine):
    cgroups = ["5:cpuset:/", f"4:memory:/{UNIT}", "2:cpu,cpuacct:/batch/job", f"0::/{UNIT}"]
    mounts = [(name, "/", "cgroup", f"rw,{name}") for name in ("cpuset", "memory", "cpu,cpuacct")]
    files = {
        "cpu,cpuacct/batch/job/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/batch/job/cpu.cfs_period_us": 100_000,
        "cpu,cpuacct/batch/cpu.cfs_quota_us": 300_000,
        "cpu,cpuacct/batch/cpu.cfs_period_us": 50_000,
        f"memory/{UNIT}/memory.limit_in_bytes": NO_LIMIT_IN_VERSION_1,
        "memory/system.slice/memory.limit_in_bytes": 8 * GIB,
        "memory/system.slice/memory.stat": f"rss 0\ntotal_cache {4 * GIB}\ntotal_rss {3 * GIB}",
    }
    machine(cgroups, [*mounts, ("unified", "/", "cgroup2", "rw")], files)
    assert limits() == (6, 5)
