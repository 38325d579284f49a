"""Timing a new context: what a step costs, and whether idle cells slow it."""

import time

from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.backend import Batch
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.llama.context import Context

_ROWS = 8
_TRIES = 5
_PATIENCE_SECONDS = 0.5  # for the tries of one measurement
_HURRIED_SECONDS = 0.08  # for one that the running worker corrects, since a call may wait for it
_IDLE_CELLS = 16_384
_FILL_CELLS = 256


def measure_speed(context: Context) -> Speed:
    """Times steps of one row and of several, and returns the cost of a step and of each row."""
    rows = _rows(context)
    one = _step_seconds(context, 1, _HURRIED_SECONDS)  # twice at least, as the first step is slow
    several = _step_seconds(context, rows, _HURRIED_SECONDS, least=1)
    row = min(max((several - one) / max(rows - 1, 1), one / 200), one * 0.9)
    # So few rows hide their cost behind reading the weights, which a prompt's many rows cannot.
    return Speed(one - row, row, max(several / rows, row))


def has_own_attention(context: Context) -> bool:
    """Decodes one token to see whether our kernel computes this context's attention.

    That depends on the context's cache and heads.
    """
    extension = context.model.kernels.extension
    if not extension or context.model.gpu_layers:
        return False
    before = extension.attention_count
    _decode(context, 1)
    context.memory.remove(0)
    return extension.attention_count > before


def warm_up(context: Context) -> None:
    """Runs a full batch, so that a driver compiles its kernels before any request waits for it."""
    shape = context.shape
    room = shape.kv_tokens if shape.unified else shape.kv_tokens // shape.slots
    for rows in (_ROWS * _ROWS, shape.batch_tokens):
        _decode(context, max(1, min(rows, shape.batch_tokens, room)), outputs=1)
        context.memory.remove(0)


def state_bytes(context: Context, tokens: int) -> int:
    """Returns the size of `tokens` tokens' saved state, extrapolated from one token's and two's."""
    sizes = []
    for rows in (1, min(2, _rows(context))):
        _decode(context, rows)
        sizes.append(context.memory.state_size(0))
        context.memory.remove(0)
    return sizes[0] + (tokens - 1) * (sizes[1] - sizes[0])


def idle_slowdown(context: Context) -> float:
    """Measures how many times as long a step takes with the pool full of idle cells."""
    memory, scratch, rows = context.memory, context.shape.slots, _rows(context)
    cells = min(context.shape.kv_tokens - rows, _IDLE_CELLS) - _FILL_CELLS
    if cells <= 0:
        return 1.0
    empty = _step_seconds(context, rows)
    # Loading one cell's state over and over fills the pool without computing anything.
    _decode(context, 1)
    memory.copy(0, scratch, 0, -1)
    memory.remove(0)
    filled = 1
    while filled < cells:
        if filled <= _FILL_CELLS:
            state, size = memory.save(scratch), filled
        if state is None or not memory.load(0, state, 1):
            break
        memory.copy(0, scratch, 0, -1)
        memory.remove(0)
        filled += size
    full = _step_seconds(context, rows)
    memory.remove(scratch)
    return full / max(empty, _step_seconds(context, rows))


def _rows(context: Context) -> int:
    shape = context.shape
    return min(_ROWS, shape.scored_rows + 1, shape.batch_tokens, shape.kv_tokens)


def _step_seconds(
    context: Context, rows: int, patience: float = _PATIENCE_SECONDS, least: int = 2
) -> float:
    times: list[float] = []
    while len(times) < least or (len(times) < _TRIES and sum(times) < patience):
        started = time.perf_counter()
        _decode(context, rows)
        times.append(time.perf_counter() - started)
        context.memory.remove(0)
    return min(times)


def _decode(context: Context, rows: int, outputs: int | None = None) -> None:
    batch = Batch()
    batch.add(0, 0, [0] * rows, outputs or rows)
    try:
        context.decode(batch)
    except DecodeError as error:
        raise StartupError(f"the model cannot decode a token: {error}") from None
