"""Finding the compiled libraries, one for each instruction set, that this CPU can run."""

import ctypes
from pathlib import Path

from tokenloom.protocol.errors import TokenloomError

# The fastest first.
INSTRUCTION_SETS = {
    "avx512": "AVX-512 VNNI",
    "avxvnni": "AVX-VNNI",
    "avx2": "AVX2",
    "neon": "NEON",
}


class KernelsUnavailable(TokenloomError):
    """Our kernels cannot be used, so llama.cpp's own must run. The message says why."""


def runnable_sets() -> list[str]:
    """Returns the instruction sets that the CPU has and a library was built for, fastest first.

    The list is never empty: if none was built, it has the CPU's slowest, which fails to open.
    """
    cpu_has = open_library("cpu").tokenloom_cpu_has
    cpu_has.restype = ctypes.c_bool
    supported = [name for name in INSTRUCTION_SETS if cpu_has(name.encode())]
    if not supported:
        raise KernelsUnavailable("this CPU has neither AVX2 nor NEON with dot products")
    return [name for name in supported if _path(name).exists()] or supported[-1:]


def open_library(name: str) -> ctypes.CDLL:
    """Loads the compiled library of that name, or raises `KernelsUnavailable`."""
    if not _path(name).exists():
        raise KernelsUnavailable(
            "they were not built; on x86-64 or 64-bit Arm, install tokenloom again with a C++20 "
            "compiler at hand"
        )
    try:
        return ctypes.CDLL(str(_path(name)))
    except OSError as error:
        raise KernelsUnavailable(f"they do not load ({error}); install tokenloom again") from None


def _path(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")
