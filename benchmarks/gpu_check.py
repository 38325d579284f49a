"""A short stay on a GPU machine, which needs no network.

At home, `.venv/bin/python -m benchmarks.gpu_check pack` fills build/gpu-check/carry. Take that and
the repository to a machine with Python, CMake, ninja, a C++ compiler and the CUDA toolkit, and run

    python3 -m benchmarks.gpu_check [STEP ...] --out FOLDER

build     llama.cpp for the card that is present, and llama-server from the same tree
tests     the worker's tests, which fail if a model's layers stay on the CPU
families  four kinds of model with default flags, and two workers on two emulated GPUs
race      against llama-server, over HTTP
overhead  the share of a step outside llama_decode, and a profile of the host
kill      one of two workers under load
offload   half the layers on the CPU, with our kernels and with llama.cpp's
costs     of bare steps, from which the defaults are chosen

A step is made of cases, and a pattern such as 'race/*/tokenloom' chooses among them. Each case has
a time limit and saves its figures in FOLDER/results.jsonl. Those that have passed there are not run
again. `build` also leaves its binaries in FOLDER: after `pack --binaries FOLDER`, the next stay
compiles nothing. `--backend cpu --tiny` rehearses it all without a GPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import gpu_kit
from benchmarks.gpu_cases import Case, Runner
from benchmarks.peer_build import ROOT

_FAMILIES = {"dense": "8b", "sliding": "sliding-12b", "hybrid": "hybrid-27b"}
_FAMILIES |= {"experts": "experts-30b"}
_TINY = {family: f"small-{family}" for family in _FAMILIES} | {"dense": "small"}
_TESTS = ("context", "cache_architectures", "proposers", "plugin_host")
_CONTENDERS = (
    *("tokenloom", "peer-unified", "peer-per-slot"),
    *("tokenloom-no-drafts", "peer-backend-sampling"),
)
_FEW_STREAMS = 64  # up to here, one start of a server does for all counts
_SMALL_CARD_GIB = 24


def list_cases(options: argparse.Namespace) -> Iterator[Case]:
    """All cases, the most valuable first."""
    backend, streams = options.backend, options.streams
    families = _TINY if options.tiny else _FAMILIES
    dense, light = options.shape or families["dense"], "small" if options.tiny else "1b"

    def case(name: str, seconds: int, shape: str, *arguments: object, **variables: str) -> Case:
        module = f"benchmarks.gpu_{name.partition('/')[0]}"
        command = ["-m", module, options.models / f"{shape}.gguf", *map(str, arguments)]
        return Case(name, seconds, command, variables, [shape])

    yield Case("build", 540, ["-m", "benchmarks.gpu_kit", backend, options.out])
    yield _tests(backend)
    for family, shape in families.items():
        yield case(f"families/{family}", 75, shape, backend)
    if backend == "cuda":
        small_card = f"--free-gib={_SMALL_CARD_GIB}"
        for family in ("sliding", "hybrid"):
            yield case(f"families/{family}-small-card", 75, families[family], backend, small_card)
        yield case("families/two-gpus", 45, light, backend, "--workers=2", GGML_CUDA_DEVICES="2")
    few = [count for count in streams if count <= _FEW_STREAMS]
    groups = [few] * bool(few) + [[count] for count in streams if count > _FEW_STREAMS]
    for group in groups:
        flags = [f"--batch-tokens={options.batch_tokens}", *["--prefix"] * (group is few)]
        for contender in _CONTENDERS:
            name = f"race/{dense}-{max(group)}/{contender}"
            yield case(name, 60, dense, gpu_kit.SERVER, contender, *group, *flags)
    for part in ("host", "device", "profile"):
        yield case(f"overhead/{dense}/{part}", 50, dense, part, *streams)
    yield case("kill", 60, light)
    if backend == "cuda":
        steps = ["rows-1", "rows-8", "rows-32", "prefill-256", "--rounds=3", "--gpu-layers=16"]
        command = ["-m", "benchmarks.kernels", options.models / f"{dense}.gguf", *steps]
        yield Case("offload", 75, command, {}, [dense])
    for part in ("prompts", "rows"):
        yield case(f"costs/{dense}/{part}", 45, dense, part, *["--tiny"] * options.tiny)


def _tests(backend: str) -> Case:
    plugins = ("pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin", "benchmarks.gpu_tests")
    arguments = ["-m", "pytest", "-q", "--tb=short", *(f"-p{plugin}" for plugin in plugins)]
    arguments += [f"--backend={backend}", f"-n{min(8, len(os.sched_getaffinity(0)) // 2)}"]
    arguments += [f"tests/model/test_{name}.py" for name in _TESTS]
    arguments += ["tests/kernels/test_in_ggml.py"]
    # These download a model, or need no GPU and take long.
    arguments += ["-k", "not (another_vocabulary or real_text or held_once or doctor)"]
    # The tests compare to 1e-3, which TensorFloat-32 cannot hold.
    variables = {"NVIDIA_TF32_OVERRIDE": "0", "LD_PRELOAD": str(gpu_kit.NO_TF32)}
    return Case("tests", 120, arguments, variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


def check(options: argparse.Namespace) -> list[str]:
    """Run the chosen cases, and name those that failed."""
    runner = Runner(options.out, gpu_kit.environment(), options.seconds)
    if options.resume:
        shutil.copyfile(options.resume, options.out / "results.jsonl")
    cases = [c for c in _choose(list(list_cases(options)), options.steps) if _is_due(c, runner)]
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
    chosen = {}
    for pattern in ("build", *(patterns or ["*"])):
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
    facts = {"processor": processor, "cores": len(os.sched_getaffinity(0))}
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

    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all but pack")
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
    add("--backend", choices=("cuda", "cpu"), default="cuda")
    add("--tiny", action="store_true", help="models of a few megabytes")
    add("--shape", help="of the model for race, overhead and costs; default: 8b")
    add("--streams", nargs="+", type=int, default=[1, 16, 64, 256])
    add("--batch-tokens", type=int, default=512, help="of both sides in the race")
    return parser


def main() -> None:
    options = _parser().parse_args()
    os.chdir(ROOT)
    if options.steps == ["pack"]:
        gpu_kit.pack(options.python_version, options.without, options.binaries)
    elif failed := check(options):
        sys.exit(f"did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
