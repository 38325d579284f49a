"""Builds the CPU kernels, once for each instruction set of this architecture.

Every library is optional: with no compiler the package still installs, the client works, and a
worker says that it runs llama.cpp's kernels. Python loads them with ctypes.
"""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("worker/kernels/native")
# Contraction is off so that a row's sums round alike in tiles of every height.
FLAGS = ["-std=c++20", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"]
_AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
X86 = {"avx2": _AVX2, "avxvnni": [*_AVX2, "-mavxvnni"], "avx512": [*_AVX2, *_AVX512]}
ARM = {"neon": ["-march=armv8.2-a+dotprod"]}


def kernel_sources() -> list[Path]:
    """Returns the files that are compiled once for each instruction set."""
    return sorted(path for path in NATIVE.glob("*.cpp") if path.stem != "cpu")


def kernel_flags(instruction_set: str) -> list[str]:
    """Returns the compiler flags that choose an instruction set."""
    return [f"-DTOKENLOOM_{instruction_set.upper()}", *(X86 | ARM)[instruction_set]]


def _library(name: str, sources: list[Path], flags: list[str]) -> Extension:
    # Warnings are clang-tidy's job: GCC 12 gives thousands about its own AVX-512 headers.
    return Extension(
        f"tokenloom.worker.kernels._{name}",
        [str(path) for path in sources],
        depends=[str(path) for path in sorted(NATIVE.glob("*.h"))],
        extra_compile_args=[*FLAGS, "-g0", "-fno-wrapv", "-w", *flags],
        extra_link_args=["-pthread"],
        language="c++",
        optional=True,
        py_limited_api=True,
    )


def _libraries() -> list[Extension]:
    sets = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine())
    if not sets:
        return []
    kernels = [_library(name, kernel_sources(), kernel_flags(name)) for name in sets]
    return [_library("cpu", [NATIVE / "cpu.cpp"], []), *kernels]


class _BuildSideBySide(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, extension: Extension) -> None:
        """The libraries share their sources, so each needs its own folder of objects."""
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)


if __name__ == "__main__":
    setup(
        ext_modules=_libraries(),
        cmdclass={"build_ext": _BuildSideBySide},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
