"""A case of `gpu_check`: what bare steps cost, by batch size, KV layout and mix of rows."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Literal

import cyclopts

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import endpoints, require_placed
from benchmarks.gpu_serving import noise
from tokenloom.runtime.hardware import decoding_threads
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.model import Model


def costs(path: Path, part: Literal["prompts", "rows"], *, tiny: bool = False) -> None:
    """Time a long prompt in batches of each size, or steps of many streams."""
    model = Model(path, WorkerConfig(rpc=endpoints()))
    require_placed(model.describe_placement())
    streams, length = (8, 128) if tiny else (128, 1024)
    shape = ContextShape(
        kv_tokens=8 * length,
        slots=streams,
        batch_tokens=512,
        scored_rows=streams,
        threads=decoding_threads(),
        kv_type="f16",
        flash_attention="auto",
        unified=True,
        shares_cells=False,
    )
    if part == "prompts":
        for rows in (length // 4, length // 2, length, 2 * length, 4 * length):
            with closing(Context(model, replace(shape, batch_tokens=rows))) as context:
                seconds = min(_prefill(context, 4 * length) for _ in range(2))
            report(batch_tokens=rows, prompt=4 * length, tokens_per_second=4 * length / seconds)
        return
    for unified in (True, False):
        roomy = replace(shape, kv_tokens=streams * (length + 256), unified=unified)
        with closing(Context(model, roomy)) as context:
            _prefill(context, length)
            state = context.memory.save(0)
            filled = 1
            for count in (1, streams // 8, streams // 2, streams):
                for slot in range(filled, count):
                    if not context.memory.load(slot, state, length):
                        raise RuntimeError("a saved sequence did not load")
                filled = count
                times = {name: step_ms(context, rows, length) for name, rows in _mixes(count)}
                layout = "unified" if unified else "per-slot"
                report(layout=layout, streams=count, context=length, **times)


def _mixes(streams: int) -> list[tuple[str, list[int]]]:
    """Kinds of step, each with the rows that it has in every slot."""
    others = [1] * (streams - 1)
    return [
        ("plain_ms", [1, *others]),
        ("one_drafts_3_ms", [4, *others]),
        ("all_draft_1_ms", [2] * streams),
        ("one_prompt_of_128_ms", [128, *others]),
        *[("every_other_slot_ms", [1, 0] * (streams // 2))] * (1 < streams <= 16),
    ]


def _prefill(context: Context, length: int) -> float:
    context.memory.remove(0)
    tokens, rows, started = noise(0, length), context.shape.batch_tokens, time.perf_counter()
    for start in range(0, length, rows):
        batch = Batch()
        batch.add(0, start, tokens[start : start + rows], outputs=start + rows >= length)
        context.decode(batch)
    return time.perf_counter() - started


def step_ms(
    context: Context, rows: list[int], length: int, settling: int = 2, steps: int = 5
) -> float:
    """The median time of a step with so many `rows` in each slot, after `length` tokens."""
    batch, times = Batch(), []
    for slot, count in enumerate(rows):
        batch.add(slot, length, noise(slot, count), outputs=count if count <= 4 else 1)
    for _ in range(settling + steps):
        started = time.perf_counter()
        context.decode(batch)
        times.append(time.perf_counter() - started)
        for slot in range(len(rows)):
            context.memory.remove(slot, length)
    return 1000 * median(times[settling:])


if __name__ == "__main__":
    cyclopts.run(costs)
