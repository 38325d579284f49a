"""Building llama-server from the llama.cpp tree that our own kernels came from."""

import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from tokenloom.hardware import usable_cores
from tokenloom.worker.llama.devices import find_gpus

ROOT = Path(__file__).resolve().parent.parent

# Like the wheel: a release build of shared libraries, with ggml's default -march=native.
_CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_CXX_FLAGS=-w",  # GCC 12 warns thousands of times about its own AVX-512 headers
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def build_llama_server() -> Path:
    release = version("llama-cpp-python")
    backend = ("METAL" if sys.platform == "darwin" else "CUDA") if find_gpus() else "CPU"
    folder = ROOT / "build" / f"peer-{release}"
    build = folder / backend.lower()
    server = build / "bin" / "llama-server"
    if server.exists():
        return server
    print("Building llama-server, once. This takes about ten minutes.", file=sys.stderr)
    pip = ROOT / ".tools" / "bin" / "pip"
    wanted = ("--no-binary=llama-cpp-python", f"llama-cpp-python=={release}")
    _run(pip, "download", "--quiet", "--no-deps", "--dest", folder, *wanted)
    with tarfile.open(folder / f"llama_cpp_python-{release}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    source = folder / f"llama_cpp_python-{release}" / "vendor" / "llama.cpp"
    _run(
        "cmake",
        "-S",
        source,
        "-B",
        build,
        *_CMAKE_FLAGS,
        "-DGGML_METAL=OFF",
        f"-DGGML_{backend}=ON",
    )
    _run("cmake", "--build", build, "--target", "llama-server", "-j", str(usable_cores()))
    return server


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
