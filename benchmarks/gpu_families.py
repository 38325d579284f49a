"""A case of `gpu_check`: serve a model with default flags, fill its slots, and hold a long chat."""

import asyncio
import ctypes
import itertools
import sys
import time
from contextlib import aclosing
from pathlib import Path

import cyclopts

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import backend, endpoints, require_placed
from benchmarks.gpu_serving import noise, serve
from tokenloom import RouterClient
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.startup.fitting import fits_on_gpus

_PROMPT, _ANSWER = 48, 16
_LONG_PROMPT = 4096


async def check(model: Path, *, gpus: int = 1, card_mb: int = 0) -> None:
    """Fail unless each GPU gets a worker with its layers there, and all is answered.

    Parameters
    ----------
    card_mb
        Stand for a card of this size. A model that cannot fit whole may then be partly on the CPU.
    """
    if card_mb and backend() == "cuda":  # an RPC device has been started with that size
        _take_memory(card_mb << 20)
    must_be_whole = not card_mb or fits_on_gpus(model, WorkerConfig(rpc=endpoints()))
    started = time.perf_counter()
    async with serve(model, gpus) as (client, _):
        before = (await client.status()).workers
        for each in before:
            sizes = {"slots": each.max_seqs, "kv_tokens": each.kv_tokens}
            seconds = time.perf_counter() - started
            report(device=each.device, **sizes, context=each.max_model_len, start_seconds=seconds)
        await _fill_slots(client, sum(each.max_seqs for each in before))
        await _chat_beside_a_stream(client, min(_LONG_PROMPT, before[0].max_model_len // 2))
        after = await client.status()
    devices = {each.device for each in before}
    if must_be_whole:
        require_placed(*devices)
    elif not all("on the GPU" in device for device in devices):
        sys.exit("no layer is on the GPU")
    if len(devices) < gpus:
        sys.exit("the workers are on the same GPUs")
    if after.migrations or {each.name for each in after.workers} != {each.name for each in before}:
        sys.exit("a worker died or stalled under the load")


async def _fill_slots(client: RouterClient, slots: int) -> None:
    started = time.perf_counter()
    await asyncio.gather(*(_ask(client, noise(n, _PROMPT)) for n in range(slots)))
    seconds = time.perf_counter() - started
    report(streams=slots, seconds=seconds, tokens_per_second=slots * _ANSWER / seconds)


async def _chat_beside_a_stream(client: RouterClient, length: int) -> None:
    async def chat() -> None:
        prompt = noise("chat", length)
        for turn in (1, 2):
            started = time.perf_counter()
            answer, cached = await _ask(client, prompt)
            seconds = time.perf_counter() - started
            report(turn=turn, prompt=len(prompt), cached=cached, seconds=seconds)
            if turn > 1 and cached < length // 2:
                raise RuntimeError("the chat's next turn did not reuse its first")
            prompt += answer + noise(turn, _PROMPT)

    chatting, times = None, []
    stream = client.stream(noise("stream", 8), max_new_tokens=length, ignore_eos=True)
    async with aclosing(stream) as chunks:
        async for _ in chunks:
            times.append(time.perf_counter())
            chatting = chatting or asyncio.create_task(chat())
            if chatting.done():
                break
    await chatting
    report(worst_pause_ms=1000 * max(b - a for a, b in itertools.pairwise(times)))


async def _ask(client: RouterClient, prompt: list[int]) -> tuple[list[int], int]:
    """The answer, and how much of the prompt was cached."""
    chunks = [c async for c in client.stream(prompt, max_new_tokens=_ANSWER, ignore_eos=True)]
    answer = [token for chunk in chunks for token in chunk.token_ids]
    if len(answer) != _ANSWER:
        raise RuntimeError(f"an answer had {len(answer)} tokens, not {_ANSWER}")
    return answer, chunks[-1].cached_tokens


def _take_memory(left: int) -> None:
    """Allocate all but `left` bytes of the first card, until this process ends."""
    cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    context, address, free, total = ctypes.c_void_p(), ctypes.c_uint64(), size(), size()
    error = (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        or cuda.cuMemAlloc_v2(ctypes.byref(address), size(max(1, free.value - left)))
    )
    if error:
        sys.exit(f"cannot take the card's memory: CUDA error {error}")


if __name__ == "__main__":
    cyclopts.run(check)
