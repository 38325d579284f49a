"""What `tokenloom doctor` finds: the build, the GPUs that it leaves unused, and what fits."""

import platform
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenloom.hardware import format_size
from tokenloom.models.llama.binding import REINSTALL
from tokenloom.models.llama.footprint import Footprint
from tokenloom.worker.llama.devices import GPU_SPARE_BYTES, Gpu
from tokenloom.worker.llama.sizing import MEMORY_SHARE

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"
_USEFUL_CONTEXT = 4096


class Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None  # if it is a problem


class Card(NamedTuple):
    """A GPU that the system has, whatever llama.cpp makes of it."""

    name: str
    backend: str  # as ggml calls it
    has_driver: bool = True


_CMAKE_OPTIONS = {"CUDA": "GGML_CUDA", "MTL": "GGML_METAL", "ROCm": "GGML_HIP"}
_MAKE_BACKENDS = {"CUDA": "cuda", "MTL": "metal"}


def find_cards() -> list[Card]:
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
    if used:
        names = (f"{gpu.name} ({format_size(gpu.free_bytes)} free)" for gpu in used)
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
    fix = f'CMAKE_ARGS="-D{_CMAKE_OPTIONS[card.backend]}=ON" {REINSTALL}'
    if card.backend in _MAKE_BACKENDS:
        fix = f"in a clone: make setup BACKEND={_MAKE_BACKENDS[card.backend]}\notherwise:  {fix}"
    return Finding("GPU", f"{unused}: llama.cpp was built without {card.backend}", fix)


def check_fit(model: Footprint, kv_tokens: int | None, gpus: Sequence[Gpu], host: int) -> Finding:
    """By the shares that a worker leaves for compute buffers."""
    tokens = kv_tokens or min(model.trained_context or _USEFUL_CONTEXT, _USEFUL_CONTEXT)
    cache = tokens * model.kv_bytes_per_token
    needed = model.weight_bytes + cache
    needs = f"{format_size(model.weight_bytes)} of weights"
    needs += f", {format_size(cache)} for {tokens:,} KV tokens"
    device = int(sum(max(0, gpu.free_bytes - GPU_SPARE_BYTES) for gpu in gpus) * MEMORY_SHARE)
    host = int(host * MEMORY_SHARE)
    room, place = (device, "on the GPU") if gpus else (host, "in memory")
    if needed <= room:
        most = (room - model.weight_bytes) // max(model.kv_bytes_per_token, 1)
        return Finding("model", f"fits {place}: {needs}; there is room for about {most:,}")
    fix = "use a smaller model or quantisation"
    if model.weight_bytes < room:
        fix = f"--kv-tokens {(room - model.weight_bytes) // model.kv_bytes_per_token}, or {fix}"
    elif gpus and needed <= device + host:
        fix = f"--gpu-layers {model.layers * device // needed} runs the rest on the CPU; or {fix}"
    return Finding("model", f"does not fit {place}: {needs}; {format_size(room)} is usable", fix)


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
