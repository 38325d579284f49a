"""Building host.cpp around the kernels for one instruction set, and asking it to compute."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from setup import ARM, FLAGS, NATIVE, X86, kernel_flags, kernel_sources
from tokenloom.worker.kernels.graph import quantise
from tokenloom.worker.kernels.libraries import runnable_sets
from tokenloom.worker.sampling.native import pack_draws

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
OPERATIONS = {"mul_mat": 1, "mul_mat_id": 2, "get_rows": 3, "flash_attn_ext": 4, "sample": 5}
OPERATIONS |= {"unary": 6, "norm": 7, "encoder": 8}
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Tensor(NamedTuple):
    """`values` are what `data` holds once rounded. Shapes and strides are in NumPy's order."""

    values: np.ndarray
    kind: Type
    data: bytes
    strides: tuple

    def swapped(self, a, b):
        strides = list(self.strides)
        strides[a], strides[b] = strides[b], strides[a]
        return self._replace(values=self.values.swapaxes(a, b), strides=tuple(strides))

    def encode(self):
        layout = (*self.values.shape[::-1], *self.strides[::-1])
        return struct.pack("<10q", self.kind, *layout, len(self.data)) + self.data


def tensor(values, kind=Type.F32):
    values = np.asarray(values)
    values = values.reshape((1,) * (4 - values.ndim) + values.shape)
    if kind == Type.I32:
        return from_bytes(values.astype(np.int32).view(np.uint8), kind)
    return from_bytes(quantise(values, kind).reshape(*values.shape[:3], -1), kind)


def from_bytes(rows, kind):
    """The gguf package, and nothing of ours or of ggml's, says what the bytes mean."""
    values = rows.view(np.int32) if kind == Type.I32 else gguf.dequantize(rows, kind)
    strides = (*np.cumprod(rows.shape[:0:-1])[::-1].tolist(), gguf.GGML_QUANT_SIZES[kind][1])
    return Tensor(values, kind, rows.tobytes(), strides)


def build(instruction_set, folder):
    """Compiles the program, and gives the command that runs it."""
    compiler, runner = "c++", []
    flags = [*FLAGS, *kernel_flags(instruction_set)]
    is_native = instruction_set in (X86 if platform.machine() == "x86_64" else ARM)
    if not is_native and instruction_set in ARM:
        compiler, runner = "aarch64-linux-gnu-g++", ["qemu-aarch64"]
        flags.append("-static")
    elif not is_native:
        pytest.skip("the x86 kernels are tested only on x86")
    elif instruction_set not in runnable_sets():
        flags = [*FLAGS, flags[len(FLAGS)], *X86["avx2"], "-include", HERE / "emulated_vnni.h"]
    for program in (compiler, *runner):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; scripts/test-tools.sh installs it")
    # Optimising takes minutes under the sanitizers. test_in_ggml.py runs the optimised code.
    flags += ["-O1"] if runner else ["-O0", *SANITIZERS]
    whole = folder / "whole.cpp"
    sources = [HERE / "host.cpp", *(ROOT / source for source in kernel_sources())]
    whole.write_text("".join(f'#include "{source}"\n' for source in sources))
    flags += ["-Wno-psabi", "-pthread", f"-I{ROOT / NATIVE}"]
    subprocess.run([compiler, *flags, whole, "-o", folder / "host"], check=True)
    return [*runner, folder / "host"]


class Host:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def compute(self, operation, shape, *sources, parameters=(0, 0, 0), threads=3):
        """None if the kernels leave the node to ggml."""
        request = tensor(np.full(shape, np.nan)).encode() + struct.pack("<3f", *parameters)
        for source in (*sources, *[None] * (6 - len(sources))):
            request += source.encode() if source else struct.pack("<q", -1)
        answer = self._ask(operation, threads, request)
        return np.frombuffer(answer, np.float32).reshape(shape) if answer else None

    def round_halves(self):
        """As for an encoder's weights, from now on."""
        self.process.stdin.write(struct.pack("<2q", OPERATIONS["encoder"], 0))

    def sample(self, draws, tickets):
        request = struct.pack("<3q", len(draws), len(draws[0].logits), tickets.nbytes)
        request += tickets.tobytes()
        request += b"".join(pack_draws([draw]) + draw.logits.tobytes() for draw in draws)
        tokens = np.frombuffer(self._ask("sample", 2, request), np.int64).tolist()
        return [token if token >= 0 else None for token in tokens]

    def _ask(self, operation, threads, request):
        self.process.stdin.write(struct.pack("<2q", OPERATIONS[operation], threads) + request)
        self.process.stdin.flush()
        size = self.process.stdout.read(8)
        assert size, f"the kernels crashed with status {self.process.wait()}"
        return self.process.stdout.read(int.from_bytes(size, "little"))
