"""What a release stored opens today, and what we store today has all that it had."""

import json
import shutil

import msgspec
import numpy as np
import pytest

from tests.released import FOLDER, RELEASES, samples
from tests.released.frames import assert_extends
from tests.support.processes import Cluster, run_cli
from tokenloom.bench import report
from tokenloom.bench.race import Result
from tokenloom.models import cache


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    return shutil.copytree(FOLDER / request.param, tmp_path_factory.mktemp("stored") / "files")


@pytest.fixture(scope="module")
def serving(stored, tiny_model):
    """A cluster with the release's keys, on the release's KV files."""
    flags = (f"--kv-disk={stored / 'kv'}", samples.dump_flag(stored / "dump"))
    with Cluster(key=stored / "client-1.key.json") as cluster:
        key = f"--key={stored / 'cluster.key.json'}"
        cluster.serve(tiny_model, key, *samples.WORKER_FLAGS, *flags)
        cluster.ready()
        yield cluster


def test_its_keys_let_a_client_in_and_its_kv_files_are_hit(serving):
    def ask(salt):
        return serving.client.generate(samples.CACHED_PROMPT, cache_salt=salt, **samples.GREEDY)

    loaded, computed = ask(samples.SALT), ask("another")
    assert (loaded.cached_tokens, computed.cached_tokens) == (len(samples.CACHED_PROMPT) - 1, 0)
    assert loaded.token_ids == computed.token_ids


def test_a_hidden_state_dump_has_the_same_arrays(serving, stored):
    serving.client.generate([1, 2, 3], **samples.GREEDY)
    then, now = np.load(stored / "hidden-states.npz"), np.load(max((stored / "dump").iterdir()))
    assert now["version"] == then["version"]
    for name in then:
        assert (now[name].dtype.kind, now[name].shape) == (then[name].dtype.kind, then[name].shape)


def test_a_batch_resumes_from_its_results(serving, stored):
    (stored / "batch.jsonl").write_text(samples.BATCH_INPUT)
    results = stored / "batch.results.jsonl"
    before = results.read_text().splitlines()
    flags = (f"--router={serving.listen}", f"--key={stored / 'client-1.key.json'}")
    done = run_cli("batch", stored / "batch.jsonl", *flags, *samples.BATCH_FLAGS)
    assert "3 of 4 lines answered, 3 of them earlier" in done.stdout
    after = results.read_text().splitlines()
    assert after[:3] == before[:3]
    assert json.loads(after[3])["error"] == json.loads(before[3])["error"]


def test_the_model_cache_looks_where_it_stored(stored):
    assert samples.cache_paths(cache) == (stored / "model-cache.txt").read_text().splitlines()


def test_benchmark_json_is_written_with_all_that_it_had(stored):
    then = json.loads((stored / "bench.json").read_text())
    setup = {key: value for key, value in then.items() if key not in ("version", "results")}
    report.write_json(stored / "again.json", setup, msgspec.convert(then["results"], list[Result]))
    assert_extends(json.loads((stored / "again.json").read_text()), then, {})
