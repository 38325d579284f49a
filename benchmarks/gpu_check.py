"""A short stay on a GPU machine, which needs no network.

At home, `.venv/bin/python -m benchmarks.gpu_check pack` fills build/gpu-check/carry. Take that and
the repository to a machine with Python, CMake, ninja, a C++ compiler and the CUDA toolkit, and run

    python3 -m benchmarks.gpu_check [STEP ...] --out FOLDER

build     llama.cpp for the card that is present, and llama-server from the same tree
tests     the worker's tests, which fail if a model's layers stay on the CPU
families  four kinds of model with default flags, also on a small card, and two workers on two GPUs
race      against llama-server, over HTTP
overhead  the share of a step outside llama_decode, and a profile of the host
kill      one of two workers under load
offload   half the layers on the CPU, with our kernels and with llama.cpp's
costs     of bare steps, from which the defaults are chosen

Two more run only if they are named: `models` writes the random models ahead of time, and `bench`
runs --workloads of `tokenloom bench`.

A step is made of cases, and a pattern such as 'race/*/tokenloom' chooses among them. Each case has
a time limit and saves its figures in FOLDER/results.jsonl. Those that have passed there are not run
again. `build` also leaves its binaries in FOLDER: after `pack --binaries FOLDER`, the next stay
compiles nothing.

`--backend rpc --tiny` rehearses it all without a GPU, on RPC servers that it starts on loopback.
That shows that the steps work, and its figures say nothing about a GPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from benchmarks import gpu_kit
from benchmarks.gpu_cases import Case, Runner
from benchmarks.gpu_devices import BACKENDS
from benchmarks.peer_build import ROOT

_FAMILIES = {"dense": "8b", "sliding": "sliding-12b", "hybrid": "hybrid-27b"}
_FAMILIES |= {"experts": "experts-30b"}
_TINY = {"dense": "small", "sliding": "small-sliding", "hybrid": "small-hybrid"}
_TINY |= {"experts": "many-experts"}
_TESTS = ("context", "cache_architectures", "idle_slots", "overrides", "proposers", "plugin_host")
_CONTENDERS = (
    *("tokenloom", "peer-unified", "peer-per-slot"),
    *("tokenloom-no-drafts", "peer-backend-sampling"),
)
_FEW_STREAMS = 64  # up to here, one start of a server does for all counts
# The last is too small for the whole model.
_SMALL_CARDS_MB = {"sliding": 24 << 10, "hybrid": 24 << 10, "experts": 12 << 10}
_TINY_CARDS_MB = dict.fromkeys(_SMALL_CARDS_MB, 128)
_ONLY_IF_NAMED = "bench/"


def list_cases(options: argparse.Namespace) -> Iterator[Case]:
    """All cases, the most valuable first."""
    backend, streams = options.backend, options.streams
    families, cards = (_TINY, _TINY_CARDS_MB) if options.tiny else (_FAMILIES, _SMALL_CARDS_MB)
    timed, light = options.shapes or [families["dense"]], "small" if options.tiny else "1b"

    def case(name: str, seconds: int, shape: str, *arguments: object, **devices: int) -> Case:
        module = f"benchmarks.gpu_{name.partition('/')[0]}"
        command = ["-m", module, options.models / f"{shape}.gguf", *map(str, arguments)]
        return Case(name, seconds, command, shapes=[shape], **devices)

    build = ["-m", "benchmarks.gpu_kit", backend, options.out, *options.cmake_flag]
    yield Case("build", 540, build, devices=0)
    yield _tests()
    for family, shape in families.items():
        yield case(f"families/{family}", 75, shape)
    if backend != "cpu":
        for family, size in cards.items():
            name = f"families/{family}-small-card"
            yield case(name, 75, families[family], f"--card-mb={size}", memory_mb=size)
        yield case("families/two-gpus", 45, light, "--gpus=2", devices=2)
    few = [count for count in streams if count <= _FEW_STREAMS]
    groups = [few] * bool(few) + [[count] for count in streams if count > _FEW_STREAMS]
    for shape, group, contender in product(timed, groups, _CONTENDERS):
        flags = [f"--batch-tokens={options.batch_tokens}", f"--rounds={options.rounds}"]
        flags += ["--prefix"] * (group is few)
        name = f"race/{shape}-{max(group)}/{contender}"
        yield case(name, 60, shape, gpu_kit.SERVER, contender, *group, *flags)
    for shape, part in product(timed, ("host", "device", "profile")):
        yield case(f"overhead/{shape}/{part}", 50, shape, part, *streams)
    yield case("kill", 60, light)
    for shape in timed if backend != "cpu" else ():
        yield case(f"offload/{shape}", 75, shape)
    for shape, part in product(timed, ("prompts", "rows")):
        yield case(f"costs/{shape}/{part}", 45, shape, part, *["--tiny"] * options.tiny)
    for shape in timed:
        yield _bench(shape, options)


def _tests() -> Case:
    plugins = ("pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin", "benchmarks.gpu_tests")
    arguments = ["-m", "pytest", "-q", "--tb=short", "--durations=5"]
    arguments += [f"-p{plugin}" for plugin in plugins]
    arguments += [f"-n{min(8, len(os.sched_getaffinity(0)) // 2)}"]
    arguments += [f"tests/worker/test_{name}.py" for name in _TESTS]
    arguments += ["tests/kernels/test_in_ggml.py"]
    # These download a model, or need no GPU and take long.
    left_out = ("another_vocabulary", "real_text", "held_once", "doctor", "kernels_benchmark")
    arguments += ["-k", f"not ({' or '.join(left_out)})"]
    # The tests compare to 1e-3, which TensorFloat-32 cannot hold.
    variables = {"NVIDIA_TF32_OVERRIDE": "0", "LD_PRELOAD": str(gpu_kit.NO_TF32)}
    return Case("tests", 150, arguments, variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


def _bench(shape: str, options: argparse.Namespace) -> Case:
    arguments = ["-m", "tokenloom", "bench", *options.workloads, "--no-baselines"]
    arguments += [f"--model={options.models / shape}.gguf", f"--llama-server={gpu_kit.SERVER}"]
    arguments += [f"--rounds={options.rounds}", f"--json={options.out}/bench-{shape}.json"]
    arguments += ["--streams", *map(str, options.streams)]
    return Case(f"bench/{shape}", 540, arguments, shapes=[shape])


def check(options: argparse.Namespace) -> list[str]:
    """Run the chosen cases, and name those that failed."""
    runner = Runner(options.out, gpu_kit.environment(), options.seconds, options.backend)
    if options.resume:
        shutil.copyfile(options.resume, options.out / "results.jsonl")
    known = [c._replace(seconds=c.seconds * options.patience) for c in list_cases(options)]
    cases = [case for case in _choose(known, options.steps) if _is_due(case, runner)]
    gpu_kit.unpack()
    runner.save("machine", _describe_machine(options.backend))
    failed = []
    with ThreadPoolExecutor() as pool:
        shapes = {shape for case in cases for shape in case.shapes}
        writing = [pool.submit(_write_model, shape, options.models) for shape in shapes]
        for case in cases:
            if case.shapes:  # for all of them, or their writing would disturb the timings
                wait(writing)
            if not runner.run(case):
                failed.append(case.name)
                if case.name == "build":  # nothing can run without it
                    break
    return failed


def _choose(cases: list[Case], patterns: list[str]) -> list[Case]:
    """The cases that match, in the patterns' order, after the build that they all need."""
    if not patterns:
        return [case for case in cases if not case.name.startswith(_ONLY_IF_NAMED)]
    chosen = {}
    for pattern in ("build", *patterns):
        matches = [c for c in cases if any(fnmatchcase(c.name, pattern + e) for e in ("", "/*"))]
        if not matches:
            sys.exit(f"no case matches {pattern}; there are {', '.join(c.name for c in cases)}")
        chosen |= {case.name: case for case in matches}
    return list(chosen.values())


def _is_due(case: Case, runner: Runner) -> bool:
    return case.name == "build" or not runner.has_passed(case)  # a new machine has no binaries


def _write_model(shape: str, folder: Path) -> None:
    path, partial = folder / f"{shape}.gguf", folder / f"{shape}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.random_model", shape, partial]
    if not path.exists() and subprocess.call(command, env=gpu_kit.environment()) == 0:
        partial.rename(path)
    partial.unlink(missing_ok=True)


def _describe_machine(backend: str) -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if "model name" in line), "")
    facts = {"backend": backend, "processor": processor, "cores": len(os.sched_getaffinity(0))}
    if backend == "cuda":
        query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        facts["card"] = subprocess.check_output(["nvidia-smi", *query], text=True).strip()
    return facts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def path(text: str) -> Path:
        return Path(text).resolve()

    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: build to costs")
    add = parser.add_argument_group("pack").add_argument
    add("--python-version", default="3.12", help="of the GPU machine")
    add("--without", nargs="+", default=[], metavar="PACKAGE", help="that the GPU machine has")
    add(
        "--binaries",
        type=path,
        help="an earlier stay's --out; or the bin folder of a CPU build of llama-server, "
        "which leaves only ggml to compile",
    )
    add = parser.add_argument_group("the other steps").add_argument
    add("--out", type=path, default=gpu_kit.FOLDER / "out")
    add("--resume", type=path, help="an earlier results.jsonl to carry on from")
    add("--models", type=path, default=gpu_kit.WORK / "models", help="a folder for up to 43 GiB")
    add("--seconds", type=float, default=570, help="for all steps together")
    add("--patience", type=float, default=1, help="multiplies each case's own time limit")
    add("--backend", choices=BACKENDS, default="cuda")
    add("--cmake-flag", action="append", default=[], help="for build, as --cmake-flag=-DNAME=ON")
    add("--tiny", action="store_true", help="models of 5 to 113 MiB")
    add("--shapes", "--shape", nargs="+", help="of the models that are timed; default: 8b")
    add("--streams", nargs="+", type=int, default=[1, 16, 64, 256])
    add("--batch-tokens", type=int, default=512, help="of both sides in the race")
    add("--rounds", type=int, default=3, help="the most for a workload of race or bench")
    add("--workloads", nargs="+", default=["prefix", "chats*", "pause"], help="of bench")
    return parser


def main() -> None:
    options = _parser().parse_args()
    os.chdir(ROOT)
    if options.steps == ["pack"]:
        gpu_kit.pack(options.python_version, options.without, options.binaries)
    elif options.steps == ["models"]:
        gpu_kit.unpack()
        for shape in {shape for case in list_cases(options) for shape in case.shapes}:
            _write_model(shape, options.models)
    elif failed := check(options):
        sys.exit(f"did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
