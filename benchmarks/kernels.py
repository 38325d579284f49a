"""Times bare steps on our kernels and on llama.cpp's, alternating in one process.

python -m benchmarks.kernels MODEL [PATTERN...] [--instruction-set avx2]

To time an instruction set that is not the CPU's best, build llama.cpp for that set too, and point
LLAMA_CPP_LIB_PATH at it.
"""

import random
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import cyclopts

from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels import selection
from tokenloom.worker.llama import model as model_module
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context

_CHUNK = 512


class Step(NamedTuple):
    sequences: int
    tokens: int  # of each sequence
    own_cells: int = 16
    shared_cells: int = 0


STEPS = {
    **{f"rows-{count}": Step(count, 1) for count in (1, 2, 4, 8, 16, 32)},
    "prefill-256": Step(1, 256, own_cells=0),
    "long-1": Step(1, 1, own_cells=3000),
    "long-chunk-16": Step(1, 16, own_cells=3000),
    "long-chunk-64": Step(1, 64, own_cells=3000),
    "apart-16": Step(16, 1, own_cells=400),
    "shared-16": Step(16, 1, own_cells=32, shared_cells=1024),
}


class Side(NamedTuple):
    name: str
    kernels: str
    context: Context


def main(
    model: Path,
    *patterns: str,
    rounds: int = 5,
    instruction_set: str | None = None,
    kv_type: str | None = None,
    gpu_layers: int = 0,
    alone: bool = False,
) -> None:
    """Stock runs with and without its repacked weights, and the better counts. ALONE omits it."""
    runnable = [instruction_set] if instruction_set else selection.runnable_sets()
    with mock.patch.object(selection, "runnable_sets", lambda: runnable):
        kernels = selection.load_kernels()
    if kernels.problem:
        raise SystemExit(kernels.problem)
    steps = {n: s for n, s in STEPS.items() if any(fnmatchcase(n, p) for p in patterns or "*")}
    cells = max(s.sequences * (s.own_cells + s.tokens) + s.shared_cells for s in steps.values())
    config = WorkerConfig(
        max_seqs=32, kv_tokens=cells + 256, kv_type=kv_type, gpu_layers=gpu_layers
    )
    sides = [Side("ours", "auto", _open(model, config))]
    for name, repacks in {} if alone else {"stock": True, "no repack": False}.items():
        sides.append(Side(name, "stock", _open(model, replace(config, kernels="stock"), repacks)))
    print(f"{model.name}, {kernels.name}: median ms of {rounds}")
    print("| step |", " | ".join(side.name for side in sides), "| gain | G products/s | GB/s |")
    loaded = sides[0].context.model
    for name, step in steps.items():
        times = _time(sides, step, rounds)
        ours, *others = map(median, times)
        gain = f"{min(others) / ours:.2f}" if others else ""
        products = step.sequences * step.tokens * loaded.parameters
        if step.tokens > 1:  # only one token reaches the output matrix
            products -= (step.tokens - 1) * loaded.width * sides[0].context.vocabulary_size
        rates = f"{products / ours / 1e9:.0f} | {loaded.size / ours / 1e9:.1f}"
        milliseconds = " | ".join(f"{1000 * each:.1f}" for each in (ours, *others))
        print(f"| {name} | {milliseconds} | {gain} | {rates} |", flush=True)


def _open(path: Path, config: WorkerConfig, repacks: bool = True) -> Context:
    load = model_module.load_model

    def load_with_choice(path, params):
        params.use_extra_bufts = repacks
        return load(path, params)

    with mock.patch.object(model_module, "load_model", load_with_choice):
        return open_context(Model(path, config), config)


def _time(sides: list[Side], step: Step, rounds: int) -> list[list[float]]:
    rng, start = random.Random(1), step.shared_cells + step.own_cells
    selection.use_kernels("auto")  # filling the caches is not timed, so let it be quick
    for side in sides:
        _fill(side.context, step, rng)
    batch, times = Batch(), [[] for _ in sides]
    for slot in range(step.sequences):
        batch.add(slot, start, _tokens(rng, step.tokens), outputs=1)
    for _ in range(rounds + 1):
        for side, own in zip(sides, times, strict=True):
            selection.use_kernels(side.kernels)
            began = time.perf_counter()
            side.context.decode(batch)
            own.append(time.perf_counter() - began)
            for slot in range(step.sequences):
                side.context.memory.remove(slot, start)
    for side in sides:
        for slot in range(step.sequences):
            side.context.memory.remove(slot)
    return [own[1:] for own in times]


def _fill(context: Context, step: Step, rng: random.Random) -> None:
    def feed(slot: int, start: int, count: int) -> None:
        for at in range(start, start + count, _CHUNK):
            batch = Batch()
            batch.add(slot, at, _tokens(rng, min(_CHUNK, start + count - at)), outputs=0)
            context.decode(batch)

    feed(0, 0, step.shared_cells)
    for slot in range(1, step.sequences):
        context.memory.copy(0, slot, 0, step.shared_cells)
    feed(0, step.shared_cells, step.own_cells)
    # Loading a copy gives each sequence cells of its own, without computing them.
    state = None if step.shared_cells else context.memory.save(0)
    for slot in range(1, step.sequences):
        if state is None or not context.memory.load(slot, state, step.own_cells):
            feed(slot, step.shared_cells, step.own_cells)


def _tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(300, 20_000), k=count)


if __name__ == "__main__":
    cyclopts.run(main)
