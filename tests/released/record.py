"""Writes a release's folder with that release's code: python -m tests.released.record COMMIT"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released import FOLDER, samples
from tests.released.source import export


def _record(out, scratch):
    """It runs with the release's `tokenloom` and `tests.support`."""
    from tests.released.frames import make_frames
    from tests.released.surface import list_surface
    from tests.support.processes import Cluster, run_cli
    from tests.support.tiny_models import write_gguf
    from tokenloom.models import cache

    (out / "surface.txt").write_text(list_surface())
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in make_frames().items())
    (out / "frames.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (out / "model-cache.txt").write_text("\n".join(samples.cache_paths(cache)) + "\n")

    run_cli("keygen", scratch / "keys", "--clients=1", check=True)
    for name in ("cluster", "client-1"):  # git ignores *.key
        shutil.copy(scratch / f"keys/{name}.key", out / f"{name}.key.json")

    model = write_gguf(scratch / "tiny.gguf", "llama")
    with Cluster() as cluster:
        flags = (f"--kv-disk={out / 'kv'}", samples.dump_flag(scratch / "dump"))
        cluster.serve(model, *samples.WORKER_FLAGS, *flags)
        cluster.ready()
        cluster.client.generate(samples.CACHED_PROMPT, cache_salt=samples.SALT, **samples.GREEDY)
    shutil.copy(max((scratch / "dump").iterdir()), out / "hidden-states.npz")
    for lock in out.rglob("lock"):
        lock.unlink()

    with Cluster() as cluster:
        cluster.serve(model, *samples.WORKER_FLAGS)
        cluster.ready()
        (scratch / "batch.jsonl").write_text(samples.BATCH_INPUT)
        router, results = f"--router={cluster.listen}", f"--output={out / 'batch.results.jsonl'}"
        run_cli("batch", scratch / "batch.jsonl", router, results, *samples.BATCH_FLAGS)
    run_cli(*samples.BENCH, f"--json={out / 'bench.json'}", check=True)


def main(commit, scratch=None):
    out = Path(os.environ.get("RECORD_INTO", FOLDER / commit))
    if scratch:
        _record(out, Path(scratch))
        return
    out.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        variables = os.environ | export(commit, source) | {"RECORD_INTO": str(out)}
        shutil.copytree(FOLDER, source / "tests/released", dirs_exist_ok=True)
        command = [sys.executable, "-m", "tests.released.record", commit, folder]
        subprocess.run(command, cwd=source, env=variables, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
