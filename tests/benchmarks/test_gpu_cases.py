"""The runner behind `benchmarks.gpu_check`, on cases that need no GPU."""

import json
import os

import psutil

from benchmarks.gpu_cases import Case, Runner
from tests.support.processes import is_gone, wait_until

_HANGS = """
import json, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(json.dumps({"child": child.pid}), flush=True)
child.wait()
"""


def rows(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_a_case_that_hangs_is_stopped_with_its_children_and_keeps_its_figures(tmp_path):
    assert not Runner(tmp_path, os.environ, 60).run(Case("hangs", 3, ["-c", _HANGS]))
    figures, verdict = rows(tmp_path)
    assert verdict["verdict"] == "out of time"
    pid = figures["child"]
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_a_later_run_knows_which_cases_passed(tmp_path):
    cases = [Case("fails", 60, ["-c", "exit(3)"]), Case("passes", 60, ["-c", ""])]
    assert list(map(Runner(tmp_path, os.environ, 120).run, cases)) == [False, True]
    later = Runner(tmp_path, os.environ, 0)
    assert list(map(later.has_passed, cases)) == [False, True]
    assert not later.run(cases[0]) and "no time" in rows(tmp_path)[-1]["verdict"]
