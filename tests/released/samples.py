"""The inputs from which each stored sample was made, for the recorder and the tests alike."""

from pathlib import PurePosixPath
from types import SimpleNamespace

CACHED_PROMPT = list(range(40, 80))
SALT = "a salt"
GREEDY = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
BATCH_INPUT = """\
{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}
{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
"One more"
{"prompt": "Hi", "temperature": -1}
"""
BATCH_FLAGS = ("--max-new-tokens=2", "--temperature=0")
WORKER_FLAGS = ("--threads=1", "--kv-tokens=512", "--max-seqs=2", "--speculate=off")
BENCH = ("bench", "greedy-1", "--rounds=1", "--threads=1")


def dump_flag(folder):
    return f"--plugin=tokenloom.worker.plugins:HiddenStateDump:layer=0,folder={folder}"


class ModelFolder(PurePosixPath):
    """A folder of safetensors whose path, sizes and times are the same on every machine."""

    def resolve(self):
        return self

    def iterdir(self):
        return [self / name for name in ("config.json", "model.safetensors", "notes.txt")]

    def exists(self):
        return True

    def stat(self):
        return SimpleNamespace(st_size=len(self.name), st_mtime_ns=10**18)


def cache_paths(cache):
    """Where the model cache keeps a repo's conversion, and a folder's."""
    repo = cache.path_for_repo("owner/name", "Q8_0")
    folder = cache.path_for_folder(ModelFolder("/models/my model"), "F16")
    return [str(path.relative_to(cache.cache_folder().parent)) for path in (repo, folder)]
