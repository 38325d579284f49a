"""What `tokenloom doctor` finds: the build, the GPUs that it leaves unused, and what fits."""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.models.llama.binding import REINSTALL
from tokenloom.runtime.hardware import format_size
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.buffers import describe_footprint
from tokenloom.worker.llama.devices import Gpu
from tokenloom.worker.startup.fitting import DoesNotFit, fit
from tokenloom.worker.startup.gpu_sharing import share_gpus

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"


class Finding(NamedTuple):
    """One entry of the doctor's report, with a fix if it is a problem."""

    subject: str
    text: str
    fix: str | None = None  # if it is a problem


class Card(NamedTuple):
    """A GPU that the system has, whatever llama.cpp makes of it."""

    name: str
    backend: str  # as ggml calls it
    has_driver: bool = True


# The Makefile's name for each back end, and CMake's.
_BUILDS = {"CUDA": ("cuda", "CUDA"), "MTL": ("metal", "METAL"), "ROCm": ("rocm", "HIP")}


def find_cards() -> list[Card]:
    """Lists the Apple, NVIDIA and AMD GPUs that the system has, without asking llama.cpp."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [Card("Apple silicon", "MTL")]
    cards = [Card(name, "CUDA") for name in _nvidia_names()]
    vendors = _display_vendors()
    if not cards and "0x10de" in vendors:
        cards.append(Card("an NVIDIA GPU", "CUDA", has_driver=False))
    if "0x1002" in vendors:
        cards.append(Card("an AMD GPU", "ROCm", has_driver=Path("/dev/kfd").exists()))
    return cards


def check_gpus(backends: Sequence[str], used: Sequence[Gpu], cards: Sequence[Card]) -> Finding:
    """Reports the GPUs in use, or why one that is present goes unused and how to fix that."""
    if used:
        names = (f"{gpu} ({format_size(gpu.memory().free)} free)" for gpu in used)
        return Finding("GPU", ", ".join(names))
    if not cards:
        return Finding("GPU", "none found; models run on the CPU")
    card = cards[0]
    unused = f"{card.name} is present but unused"
    if not card.has_driver:
        fix = "install its driver, or give this container the device, and run this again"
        return Finding("GPU", f"{unused}: no driver answers", fix)
    if card.backend in backends:
        fix = "check CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, and update the driver"
        return Finding("GPU", f"{unused}: llama.cpp has {card.backend} and finds no device", fix)
    in_make, in_cmake = _BUILDS[card.backend]
    fix = f"in a clone: make setup BACKEND={in_make}\n"
    fix += f'otherwise:  CMAKE_ARGS="-DGGML_{in_cmake}=ON" {REINSTALL}'
    return Finding("GPU", f"{unused}: llama.cpp was built without {card.backend}", fix)


def check_fit(path: Path, config: WorkerConfig) -> Finding:
    """Reports whether the model fits and the sizes that each worker of `serve` would choose.

    It uses the workers' own calculation.
    """
    plans = share_gpus(path, config, workers=None) or [{}]
    try:
        fitted = fit(path, replace(config, **plans[0]))
    except DoesNotFit as error:
        return Finding("model", f"does not fit: {error.reason}", error.fix)
    place = "in memory" if fitted.uses_cpu else "on the GPU"
    sizes = f"{fitted.shape.slots} slots and {fitted.shape.kv_tokens:,} KV tokens"
    lines = [f"fits {place}: {fitted.description}, with {sizes}"]
    lines += [describe_footprint(fitted.footprint), *filter(None, [fitted.compromise])]
    if len(plans) > 1:
        lines.append(f"`serve` starts {len(plans)} such workers, each on GPUs of its own")
    return Finding("model", "\n".join(lines))


def _nvidia_names() -> list[str]:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            command = [program, "--query-gpu=name", "--format=csv,noheader"]
            return subprocess.check_output(command, text=True, timeout=20).splitlines()
    return []


def _display_vendors() -> set[str]:
    with suppress(OSError):
        return {
            (device / "vendor").read_text().strip()
            for device in _PCI_DEVICES.iterdir()
            if (device / "class").read_text().startswith(_DISPLAY_CLASS)
        }
    return set()
