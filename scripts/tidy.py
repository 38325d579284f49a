"""Runs clang-tidy on the kernels, once for each instruction set of this architecture."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from setup import ARM, FLAGS, NATIVE, X86, kernel_flags, kernel_sources


def tidy(source: Path, flags: list[str]) -> int:
    program = Path(sys.executable).with_name("clang-tidy")
    return subprocess.call([program, "--quiet", source, "--", *FLAGS, "-Wall", *flags])


first, *others = map(kernel_flags, X86 if platform.machine() == "x86_64" else ARM)
runs = [(source, first) for source in kernel_sources()]
runs += [(NATIVE / "weights.cpp", flags) for flags in others]  # it uses every primitive
with ThreadPoolExecutor(2) as pool:
    sys.exit(any(list(pool.map(lambda run: tidy(*run), [*runs, (NATIVE / "cpu.cpp", [])]))))
