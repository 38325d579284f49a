"""That `tokenloom bench` counts rightly. Its timings are not judged here."""

import json

import pytest

from benchmarks.random_model import SHAPES, write_random_model
from tests.support.processes import run_cli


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


def test_an_unknown_workload_lists_the_known_ones():
    result = run_cli("bench", "nonsense")
    assert result.returncode == 1 and "prefix, chats" in result.stderr
