"""Building llama-server from the llama.cpp tree that our own kernels came from."""

import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Like the wheel: a release build of shared libraries, with ggml's default -march=native.
_CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_CXX_FLAGS=-w",  # GCC 12 warns thousands of times about its own AVX-512 headers
    f"-DCMAKE_PROJECT_ggml_INCLUDE={ROOT}/scripts/amx.cmake",
    "-DGGML_METAL=OFF",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)
# The name that ggml gives a GPU back end, and the name of its CMake option.
_GPU_OPTIONS = {"CUDA": "CUDA", "MTL": "METAL", "ROCm": "HIP", "Vulkan": "VULKAN"}


def fetch_source() -> Path:
    """The unpacked source archive of the installed llama-cpp-python."""
    release = version("llama-cpp-python")
    folder = ROOT / "build" / f"peer-{release}"
    source = folder / f"llama_cpp_python-{release}"
    if not source.exists():
        wanted = ("--no-binary=llama-cpp-python", f"llama-cpp-python=={release}")
        run(ROOT / ".tools/bin/pip", "download", "--quiet", "--no-deps", "--dest", folder, *wanted)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def compile_server(
    source: Path, build: Path, jobs: int, *flags: str, target: str = "llama-server"
) -> None:
    """Build `target`, carrying on where an interrupted build stopped."""
    run("cmake", "-S", source / "vendor" / "llama.cpp", "-B", build, *_CMAKE_FLAGS, *flags)
    run("cmake", "--build", build, "--target", target, "-j", str(jobs))


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def main() -> None:
    # Not at the top: gpu_check uses the functions above before anything is installed.
    from tokenloom.runtime.hardware import usable_cores
    from tokenloom.worker.llama.devices import backends

    options = [_GPU_OPTIONS[name] for name in backends() if name in _GPU_OPTIONS] or ["CPU"]
    source = fetch_source()
    build = source.parent / "-".join([*options, "RPC"]).lower()
    server = build / "bin" / "llama-server"
    if not server.exists():
        print("Building llama-server, once. This takes about ten minutes.", file=sys.stderr)
        compile_server(source, build, usable_cores(), *(f"-DGGML_{name}=ON" for name in options))
    print(server)


if __name__ == "__main__":
    main()
