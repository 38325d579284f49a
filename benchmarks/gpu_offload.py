"""A case of `gpu_check`: steps with half the layers on the CPU, on our kernels and on stock."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import cyclopts

from benchmarks.gpu_cases import report
from benchmarks.gpu_costs import step_ms
from benchmarks.gpu_devices import endpoints
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.selection import use_kernels
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context

_STEPS = {"rows-1": [1], "rows-8": [1] * 8, "rows-32": [1] * 32, "prefill-256": [256]}
_ROUNDS = 3


def offload(path: Path) -> None:
    """Time each kind of step on both, alternating. Fail if our kernels are not in use."""
    config = WorkerConfig(rpc=endpoints(), max_seqs=32, kv_tokens=1024)
    outline = Model(path, config, is_outline=True)
    config = replace(config, gpu_layers=max(outline.layers // 2, 2))  # one is the output head
    outline.close()
    sides = {kernels: replace(config, kernels=kernels) for kernels in ("auto", "stock")}
    contexts = {kernels: open_context(Model(path, own), own) for kernels, own in sides.items()}
    ours = contexts["auto"].model
    report(device=ours.describe_placement(), kernels=ours.kernels.name)
    if ours.kernels.problem:
        sys.exit(ours.kernels.problem)
    for name, rows in _STEPS.items():
        times: dict[str, list[float]] = {kernels: [] for kernels in contexts}
        for _ in range(_ROUNDS):
            for kernels, context in contexts.items():
                use_kernels(kernels)
                times[kernels].append(step_ms(context, rows, 0, settling=1, steps=1))
        ours_ms, stock_ms = map(median, times.values())
        report(step=name, ours_ms=ours_ms, stock_ms=stock_ms, gain=stock_ms / ours_ms)


if __name__ == "__main__":
    cyclopts.run(offload)
