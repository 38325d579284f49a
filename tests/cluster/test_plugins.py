"""Plugins in a real worker."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import plugins
from tests.support.processes import run_cli
from tests.support.tiny_models import write_gguf
from tokenloom import RequestFailed

SHORT = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
BUILT_IN = "--plugin=tokenloom.worker.plugins"


def test_a_failed_step_aborts_its_requests_and_leaves_nothing_behind(
    cluster, tiny_model, tiny_cluster, monkeypatch
):
    monkeypatch.chdir(Path(__file__).parents[2])
    cluster.serve(tiny_model, "--threads=1", "--plugin=tests.support.plugins:Trap")
    cluster.ready()
    reasons = {
        plugins.VETO_BEFORE: "vetoed.*not this prompt",
        plugins.VETO_AFTER: "vetoed.*on second thoughts",
        plugins.BREAK: "l_out-0.*my mistake",
    }
    expected = tiny_cluster.client.generate(plugins.HARMLESS, **SHORT).token_ids
    for token, reason in reasons.items():
        for _ in range(2):  # what the failed step wrote must not be reused
            with pytest.raises(RequestFailed, match=reason):
                cluster.client.generate([*plugins.springing(token), 9], **SHORT)
        assert cluster.client.generate(plugins.HARMLESS, **SHORT).token_ids == expected
    cluster.idle()


def test_the_nan_guard_names_the_layer_and_the_position(cluster, tmp_path):
    path = write_gguf(tmp_path / "poisoned.gguf", "llama")
    embeddings = next(t for t in gguf.GGUFReader(path, "r+").tensors if "token_embd" in t.name)
    embeddings.data[7] = np.nan
    cluster.serve(path, "--threads=1", f"{BUILT_IN}:NanGuard")
    cluster.ready()
    with pytest.raises(RequestFailed, match=r"l_out-0.*NaN"):
        cluster.client.generate([1, 2, 7], **SHORT)
    assert cluster.client.generate([1, 2, 3], **SHORT).completion_tokens == 4


def test_the_dump_holds_a_row_for_every_computed_token(cluster, f32_model, tmp_path):
    dump = f"{BUILT_IN}:HiddenStateDump:layer=12,folder={tmp_path}"
    cluster.serve(f32_model, "--kv-tokens=256", dump)
    cluster.ready()
    done = cluster.client.generate([100, 200, 300], **SHORT)
    files = [np.load(path) for path in sorted(tmp_path.glob("*.npz"))]
    tokens, positions, hidden = (
        np.concatenate([file[name] for file in files]) for name in ("tokens", "positions", "hidden")
    )
    assert tokens.tolist() == [100, 200, 300, *done.token_ids[:-1]]
    assert (positions.tolist(), hidden.shape, files[0]["version"]) == (list(range(6)), (6, 576), 1)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--plugin=nowhere:Thing", "No module named"),
        ("--plugin=json", "module:object"),
        (f"{BUILT_IN}:HiddenStateDump:layer=9", "l_out-0 to l_out-1"),
    ],
)
def test_a_plugin_that_cannot_work_stops_the_worker_with_one_line(
    tiny_model, tmp_path, flag, cause
):
    result = run_cli("worker", tiny_model, flag, cwd=tmp_path)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
