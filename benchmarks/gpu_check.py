"""A short stay on a GPU machine, which needs no network. Run each step as

    python3 -m benchmarks.gpu_check STEP [--backend cpu]

`pack` runs at home, in .venv, and fills build/gpu-check/carry. Take that and the repository along.
The machine needs Python, CMake, a C++ compiler and the CUDA toolkit. Then come `build`, `models`,
`tests`, `bench`, `overhead` and `kill`. A `build` that runs out of time carries on when run again.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from benchmarks.peer_build import ROOT, compile_server, fetch_source, run

FOLDER = ROOT / "build" / "gpu-check"
_CARRY, _SOURCE, _SITE = FOLDER / "carry", FOLDER / "source", FOLDER / "site"
_BINARIES = FOLDER / "cmake" / "bin"
_MOST_CARRIED = 64 << 20

_PACKAGES = (
    *("aiohttp", "cyclopts", "diskcache", "filelock", "gguf", "huggingface-hub", "hypothesis"),
    *("jinja2", "llguidance", "msgspec", "numpy", "psutil", "pytest", "pytest-asyncio"),
    *("pytest-timeout", "pyzmq", "rich"),
)
_NOT_FOR_THE_BUILD = {".git", ".github", "benches", "docs", "examples", "media", "tests", "gguf-py"}
_TESTS = ("test_context.py", "test_cache_architectures.py", "test_proposers.py")


def pack(options: argparse.Namespace) -> None:
    source, pip = fetch_source(), ROOT / ".tools/bin/pip"
    _CARRY.mkdir(parents=True, exist_ok=True)

    def needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        parts = Path(member.name).parts
        is_large_data = member.name.endswith((".gguf", ".gguf.inp", ".gguf.out", ".png", ".jpg"))
        return None if is_large_data or _NOT_FOR_THE_BUILD.intersection(parts[:3]) else member

    with tarfile.open(_CARRY / "source.tar.xz", "w:xz", preset=3) as archive:
        for part in ("llama_cpp", "vendor/llama.cpp"):
            archive.add(source / part, part, filter=needed)
    there = ("--only-binary=:all:", f"--python-version={options.python_version}")
    run(pip, "download", "-q", "-d", _CARRY, *there, "-c", ROOT / "constraints.txt", *_PACKAGES)
    size = sum(path.stat().st_size for path in _CARRY.iterdir())
    print(f"{_CARRY} holds {size / 2**20:.0f} MiB")
    if size > _MOST_CARRIED:
        sys.exit("that is more than 64 MiB")


def build(options: argparse.Namespace) -> None:
    if not _SITE.exists():
        with tarfile.open(_CARRY / "source.tar.xz") as archive:
            archive.extractall(
                _SOURCE, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {}
            )
        for wheel in _CARRY.glob("*.whl"):
            with zipfile.ZipFile(wheel) as files:
                files.extractall(_SITE)
        # The binding loads the very libraries that llama-server is linked to.
        (_SOURCE / "llama_cpp" / "lib").symlink_to(_BINARIES)
        (_SITE / "tokenloom-0.dist-info").mkdir()
        (_SITE / "tokenloom-0.dist-info" / "METADATA").write_text("Name: tokenloom\nVersion: 0\n")
    cuda = ("-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native")
    flags = (*(cuda if options.backend == "cuda" else ()), *options.cmake_flag)
    compile_server(_SOURCE, _BINARIES.parent, len(os.sched_getaffinity(0)), *flags)


def models(options: argparse.Namespace) -> None:
    for shape in options.shapes:
        _python("benchmarks.random_model", shape, _model(shape))


def tests(options: argparse.Namespace) -> None:
    """Those that need no download, once the log has shown where the layers are."""
    _python("benchmarks.gpu_load", "placement", _model(options.shapes[0]), options.backend)
    files = (ROOT / "tests" / "model" / name for name in _TESTS)
    _python("pytest", "-q", *files, "-k", "not another_vocabulary")


def bench(options: argparse.Namespace) -> None:
    for shape in options.shapes:
        _python(
            *("tokenloom", "bench", *options.workloads, f"--model={_model(shape)}"),
            *(f"--llama-server={_BINARIES / 'llama-server'}", f"--rounds={options.rounds}"),
            *(f"--json={FOLDER / shape}.json", "--streams", *options.streams),
        )


def overhead(options: argparse.Namespace) -> None:
    for shape in options.shapes:
        _python("benchmarks.gpu_load", "overhead", _model(shape), *options.streams)


def kill(options: argparse.Namespace) -> None:
    _python("benchmarks.gpu_load", "kill", _model(options.shapes[0]))


def _model(shape: str) -> Path:
    return FOLDER / f"{shape}.gguf"


def _python(module: str, *arguments: str | Path) -> None:
    paths = os.pathsep.join(map(str, (ROOT / "src", _SOURCE, _SITE)))
    # The tests compare to 1e-3, which TensorFloat-32 cannot hold.
    exact = {"NVIDIA_TF32_OVERRIDE": "0"} if module == "pytest" else {}
    command = [sys.executable, "-m", module, *arguments]
    if code := subprocess.call(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": paths, **exact}):
        sys.exit(code)


def main() -> None:
    steps = {step.__name__: step for step in (pack, build, models, tests, bench, overhead, kill)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=steps)
    parser.add_argument("--backend", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info))
    parser.add_argument("--cmake-flag", action="append", default=[])
    parser.add_argument("--shapes", nargs="+", default=["1b", "8b"])
    parser.add_argument("--streams", nargs="+", default=["1", "16", "64", "256"])
    parser.add_argument("--rounds", default="3")
    # The others need a model that has learned to copy.
    usual = ["greedy-*", "top-*", "prefix", "chats*", "pause", "pressure"]
    parser.add_argument("--workloads", nargs="+", default=usual)
    options = parser.parse_args()
    steps[options.step](options)


if __name__ == "__main__":
    main()
