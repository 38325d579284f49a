"""Real workers that fail or crawl."""

from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.load import under_load
from tests.support.processes import free_port, run_cli, wait_until
from tokenloom import RequestFailed

ASK = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def sickness_flag(path):
    return f"--plugin=tests.support.plugins:Sickness:path={path}"


def test_a_sick_worker_costs_no_request_is_shown_and_comes_back(cluster, tiny_model):
    sickness, port = cluster.folder / "sickness", free_port()
    cluster.router("--policy=round-robin")
    sick = cluster.worker(tiny_model, sickness_flag(sickness), f"--probe=127.0.0.1:{port}")
    cluster.worker(tiny_model)
    cluster.ready(workers=2)

    def is_ready():
        return httpx.get(f"http://127.0.0.1:{port}/ready").is_success

    with under_load(lambda: cluster.client.generate("Hi", **ASK).text) as answers:
        for ailment in ("failing", "slow"):
            wait_until(lambda: cluster.named(sick).requests)
            sickness.write_text(ailment)
            wait_until(lambda: cluster.named(sick).is_set_aside and not is_ready())
            assert (
                f"-{sick.pid} is {ailment}" in run_cli("status", "--router", cluster.listen).stdout
            )
            assert cluster.client.status().ready and not cluster.named(sick).requests
            sickness.unlink()
            wait_until(is_ready)
    assert len(set(answers)) == 1


def test_serve_is_not_ready_while_its_only_worker_fails_and_restarts_it(cluster, tiny_model):
    sickness = cluster.folder / "sickness"
    cluster.serve(tiny_model, "--threads=1", sickness_flag(sickness), http=True)
    (first,) = cluster.ready().workers
    cluster.wait_for_http()
    wait_until(lambda: "ready at" in cluster.log)
    sickness.write_text("failing")
    for _ in range(2):
        with pytest.raises(RequestFailed, match="the device is broken"):
            cluster.client.generate("Hi", **ASK)
        wait_until(lambda: httpx.get(f"{cluster.url}/ready").status_code == 503)
    wait_until(lambda: not psutil.pid_exists(int(first.name.rpartition("-")[2])), seconds=120)
    sickness.unlink()
    assert cluster.client.generate("Hi", **ASK).origin.worker != first.name
    assert "memory ran out" not in cluster.log
