"""What `gpu_check` takes to a machine without a network, and how it is built there.

Only the standard library may be imported here: this is what installs the rest.
"""

import ctypes
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peer_build import ROOT, compile_server, fetch_source, run

FOLDER = ROOT / "build" / "gpu-check"
CARRY, WORK = FOLDER / "carry", FOLDER / "work"
_SITE, _SOURCE, _BINARIES = WORK / "site", WORK / "source", WORK / "bin"
SERVER = _BINARIES / "llama-server"
NO_TF32 = WORK / "no-tf32.so"

_MOST_CARRIED = 63 << 20  # with the working tree, of 64 MiB
_PART_BYTES, _XZ_BYTES = 16 << 20, 12 << 20
_PARTS = "binaries.tar.xz.part"
_CUDA_LIBRARY = "libggml-cuda.so"
_KERNELS = ROOT / "worker" / "kernels"
_BINDING = "llama-cpp-python"
_FOR_THE_CHECK = (
    *("aiohttp", "diskcache", "hypothesis", "openai"),
    *("pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"),
    "setuptools",  # the kernels' tests import setup.py
)
_FOR_DOWNLOADS = ("hf-xet",)  # large, and of no use without a network
_NOT_FOR_THE_BUILD = {".git", ".github", "benches", "docs", "examples", "media", "models", "tests"}
_CUDA_FLAGS = (
    *("-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native", "-DGGML_CUDA_NCCL=OFF"),
    "-DGGML_NATIVE=OFF",  # AVX2, so that the binaries run on the next machine too
    "-DGGML_CUDA_COMPRESSION_MODE=none",  # xz does far better over all the kernels together
)
# ggml multiplies F32 matrices of a few rows in TensorFloat-32, and has no switch for that.
_NO_TF32_SOURCE = """
enum ggml_type : int;
bool ggml_cuda_should_use_mmf(ggml_type, int, int, const long *, const unsigned long *, int, bool) {
    return false;
}
"""


def pack(python: str, without: Collection[str], binaries: Path | None) -> None:
    """Fill CARRY with the packages, our kernels, `binaries`, and the source if those lack CUDA."""
    source = fetch_source()
    shutil.rmtree(CARRY, ignore_errors=True)
    CARRY.mkdir(parents=True)
    _download_wheels(python, {*without, *_FOR_DOWNLOADS})
    _archive(CARRY / "binding.tar.xz", source, ["llama_cpp", "PKG-INFO"])
    for library in _KERNELS.glob("*.so"):  # git ignores them, and they need no ggml to build
        shutil.copy(library, CARRY)
    parts = sorted(binaries.glob(f"{_PARTS}*")) if binaries else []
    for part in parts:
        shutil.copyfile(part, CARRY / part.name)
    if binaries and not parts:
        _write_parts(binaries, CARRY)
    if not parts and not (binaries and (binaries / _CUDA_LIBRARY).exists()):
        _archive(CARRY / "source.tar.xz", source, ["vendor/llama.cpp"])
    size, tree = sum(path.stat().st_size for path in CARRY.iterdir()), _tree_bytes()
    print(f"{CARRY} holds {size / 2**20:.1f} MiB, and the working tree {tree / 2**20:.1f}")
    if size + tree > _MOST_CARRIED:
        sys.exit("that is too much; name packages that the machine has with --without")


def unpack() -> None:
    """Install the carried packages and binaries under WORK, unless that has been done."""
    done = WORK / "unpacked"
    if done.exists():
        return
    if not (CARRY / "binding.tar.xz").exists():
        sys.exit(f"{CARRY} is missing; run `pack` at home and take that folder along")
    for folder in (_SITE, _BINARIES):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    for wheel in CARRY.glob("*.whl"):
        with zipfile.ZipFile(wheel) as files:
            files.extractall(_SITE)
    for library in CARRY.glob("*.so"):
        if not (_KERNELS / library.name).exists():
            shutil.copy(library, _KERNELS)
    _extract([CARRY / "binding.tar.xz"], _SITE)
    _declare("llama_cpp_python", (_SITE / "PKG-INFO").read_text())
    _declare("tokenloom", f"Name: tokenloom\nVersion: {_project()['version']}\n")
    # The binding loads the very libraries that llama-server does.
    (_SITE / "llama_cpp" / "lib").symlink_to(_BINARIES)
    if parts := sorted(CARRY.glob(f"{_PARTS}*")):
        _extract(parts, _BINARIES)
    done.touch()


def build(backend: str, out: Path, flags: Sequence[str]) -> None:
    """Compile what was not carried, and leave CUDA binaries in `out` for the next `pack`."""
    NO_TF32.with_suffix(".cpp").write_text(_NO_TF32_SOURCE)
    run("c++", "-shared", "-fPIC", "-o", NO_TF32, NO_TF32.with_suffix(".cpp"))
    if SERVER.exists() and (backend != "cuda" or (_BINARIES / _CUDA_LIBRARY).exists()):
        return
    if not _SOURCE.exists():
        with tempfile.TemporaryDirectory(dir=WORK) as partial:
            _extract([CARRY / "source.tar.xz"], Path(partial))
            _keep_only_q4_0(Path(partial, "vendor/llama.cpp/ggml/src/ggml-cuda"))
            shutil.move(partial, _SOURCE)
    # Only ggml knows the back ends, so a CPU build of everything above it will do.
    target = "ggml" if SERVER.exists() else "llama-server"
    flags = ["-GNinja", *((*_CUDA_FLAGS, *_cuda_libraries()) if backend == "cuda" else ()), *flags]
    compile_server(_SOURCE, WORK / "cmake", len(os.sched_getaffinity(0)), *flags, target=target)
    _copy_stripped(WORK / "cmake" / "bin", _BINARIES)
    if backend == "cuda":
        _write_parts(_BINARIES, out)


def environment() -> dict[str, str]:
    """The variables with which a child finds tokenloom and what `unpack` installed."""
    libraries = [_BINARIES, *(path.parent for path in _cublas_wheel())]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", _SITE))),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PYTHONUNBUFFERED": "1",
        "OPENBLAS_NUM_THREADS": "1",  # as in a worker
    }


def _keep_only_q4_0(cuda: Path) -> None:
    """Drop the batched kernels of types that no model here has: a third of the compiling."""
    switch = cuda / "mmq.cu"
    others = r"mul_mat_q_case<GGML_TYPE_(?!Q4_0)[^;]*"
    switch.write_text(re.sub(others, 'GGML_ABORT("built for Q4_0 alone")', switch.read_text()))
    for instance in cuda.glob("template-instances/mmq-instance-*.cu"):
        if instance.stem != "mmq-instance-q4_0":
            instance.unlink()


def _cuda_libraries() -> list[str]:
    """CMake flags for a toolkit made from pip's packages, which lacks cuBLAS and a driver stub."""
    ctypes.CDLL("libcuda.so.1")
    driver = next(w for w in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in w)
    flags = [f"-DCUDA_cuda_driver_LIBRARY={driver}"]
    for cublas in _cublas_wheel():
        light = cublas.with_name(cublas.name.replace("cublas", "cublasLt"))
        flags += [f"-DCUDA_cublas_LIBRARY={cublas}", f"-DCUDA_cublasLt_LIBRARY={light}"]
        flags += [f"-DCMAKE_CUDA_FLAGS=-isystem {cublas.parent.parent / 'include'}"]
    return flags


def _cublas_wheel() -> list[Path]:
    """The newest cuBLAS among this Python's packages, if there is one."""
    return sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib/libcublas.so.*"))[-1:]


def _tree_bytes() -> int:
    """The size of the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sum(path.stat().st_size for name in names if (path := ROOT / name).is_file())


def _project() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _download_wheels(python: str, without: Collection[str]) -> None:
    needed = [each for each in _project()["dependencies"] if not each.startswith(_BINDING)]
    # pip would judge the constraints' markers by this Python, and not by that one.
    pins = CARRY / "constraints.txt"
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins.write_text("\n".join(line for line in lines if "python_full_version" not in line))
    there = ["--only-binary=:all:", f"--python-version={python}", "--platform=manylinux2014_x86_64"]
    there += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 35)]
    pip = (ROOT / ".tools/bin/pip", "download", "-qq", "--dest", CARRY, "--constraint", pins)
    run(*pip, *there, *needed, *_FOR_THE_CHECK)
    pins.unlink()
    for wheel in CARRY.glob("*.whl"):
        if re.sub("[_.]", "-", wheel.name.partition("-")[0]).lower() in without:
            wheel.unlink()


def _archive(path: Path, source: Path, parts: Iterable[str]) -> None:
    def needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if _NOT_FOR_THE_BUILD.intersection(Path(member.name).parts[:3]) else member

    with tarfile.open(path, "w:xz", preset=1) as archive:
        for part in parts:
            archive.add(source / part, part, filter=needed)


def _extract(parts: Iterable[Path], folder: Path) -> None:
    plain = lzma.decompress(b"".join(part.read_bytes() for part in parts))
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        archive.extractall(folder, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})


def _declare(package: str, metadata: str) -> None:
    folder = _SITE / f"{package}-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(metadata)


def _copy_stripped(source: Path, target: Path) -> None:
    for path in (*source.glob("lib*.so*"), *source.glob(SERVER.name)):
        (target / path.name).unlink(missing_ok=True)
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        else:
            run("strip", "--strip-unneeded", "-o", target / path.name, path)


def _write_parts(binaries: Path, out: Path) -> None:
    plain = io.BytesIO()
    with tempfile.TemporaryDirectory() as stripped, tarfile.open(fileobj=plain, mode="w") as tar:
        _copy_stripped(binaries, Path(stripped))
        tar.add(stripped, ".")
    plain.seek(0)
    with ThreadPoolExecutor() as pool:  # xz streams may be joined, so each core can make one
        packed = b"".join(pool.map(lzma.compress, iter(lambda: plain.read(_XZ_BYTES), b"")))
    for number, start in enumerate(range(0, len(packed), _PART_BYTES)):
        (out / f"{_PARTS}{number}").write_bytes(packed[start : start + _PART_BYTES])


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
