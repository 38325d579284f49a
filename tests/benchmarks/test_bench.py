"""That `tokenloom bench` counts rightly. Its timings are not judged here."""

import json
import random
from dataclasses import replace

import pytest

from benchmarks.random_model import SHAPES, write_random_model
from tests.support.processes import run_cli
from tokenloom.bench.contenders import Lineup
from tokenloom.bench.race import race
from tokenloom.bench.report import table_rows
from tokenloom.bench.workloads import catalogue


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "small.gguf", SHAPES["small"])


def test_it_gives_a_table_json_and_a_plot(model, tmp_path):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    options = (
        f"--model={model}",
        "--rounds=1",
        "--threads=1",
        f"--json={figures}",
        f"--plot={plot}",
    )
    beside = run_cli("bench", "greedy-8", *options).stdout
    assert "| greedy-8 | bare llama_decode |" in beside and "| tokenloom, stock kernels |" in beside
    workloads = ("greedy-8", "http-32", "prefill", "prefix", "chats")
    result = run_cli("bench", *workloads, "--no-baselines", *options)
    assert result.returncode == 0, result.stderr
    assert "stock" not in result.stdout and "<svg" in plot.read_text()
    rounds = {
        r["workload"]: r["entries"][0]["rounds"][0]
        for r in json.loads(figures.read_text())["results"]
    }
    assert rounds.pop("prefill")["tokens"] == 512
    assert [each["tokens"] for each in rounds.values()] == [8 * 48, 32 * 24, 32 * 32, 16 * 3 * 24]
    for each in rounds.values():
        assert len(each["gaps"]) + len(each["first_token_seconds"]) == each["tokens"]
        assert each["distinct"] <= each["prefilled"] <= 1.05 * each["distinct"]


def test_it_times_a_running_cluster(cluster, model):
    cluster.serve(model, "--threads=1")
    cluster.ready()
    result = run_cli(
        "bench", "top-k-1", "--rounds=2", f"--model={model}", "--against-router", cluster.listen
    )
    assert "| top-k-1 | tokenloom |" in result.stdout
    assert cluster.idle().workers[0].generated_tokens == 3 * 3 + 2 * 96


@pytest.mark.parametrize("family", ["sliding", "hybrid"])
async def test_the_long_chats_go_back_and_carry_on_in_a_model_of_their_own(model, family):
    (workload,) = [each for each in catalogue((1,)) if each.name == f"chats-{family}"]
    small = replace(workload, shape=SHAPES[f"small-{family}"])
    result = await race(Lineup(model=model, threads=1, baselines=False), small, list, 1, 0)
    (one,) = result.entries[0].rounds
    assert f"on random-{workload.shape.architecture}.gguf" in table_rows(result)
    assert one.tokens == 6 * 4 * 24 and one.peak_bytes
    assert one.distinct <= one.prefilled <= 1.25 * one.distinct  # with no reuse it is over 3
    chats = workload.make(random.Random(f"{workload.name} 0 0"), list)
    # The nine turns that go back make their last answers new again.
    assert one.distinct == sum(len(turn.tokens) for chat in chats for turn in chat) + 9 * 24 + 9
    assert all(len(chat[0].tokens) > workload.shape.window for chat in chats)


def test_a_workload_with_its_own_model_refuses_running_servers(cluster):
    result = run_cli("bench", "chats-hybrid", "--against-router", cluster.listen)
    assert result.returncode == 1 and "leave out --against-router" in result.stderr


def test_an_unknown_workload_lists_the_known_ones():
    result = run_cli("bench", "nonsense")
    assert result.returncode == 1 and "prefix, chats" in result.stderr
