"""A case of `gpu_check`: kill one of two workers under load, and count the lost requests."""

import asyncio
import sys
import time
from pathlib import Path

import cyclopts

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import require_placed
from benchmarks.gpu_serving import POLL_SECONDS, is_whole, noise, serve
from tokenloom import RouterClient, TokenloomError

_REQUESTS, _ANSWER = 64, 128
_UNDER_WAY = 16  # tokens
_LEAST_KEPT = 0.9  # of its KV size, by a worker that is started again


class _Load:
    def __init__(self, client: RouterClient) -> None:
        self.under_way = asyncio.Event()
        self.worst_pause = 0.0
        self._client = client

    async def is_lost(self, number: int) -> bool:
        tokens, last = 0, None
        options = {"max_new_tokens": _ANSWER, "ignore_eos": True}
        try:
            async for chunk in self._client.stream(noise(number, 32), **options):
                now = time.perf_counter()
                if self.under_way.is_set():
                    self.worst_pause = max(self.worst_pause, now - (last or now))
                tokens, last = tokens + len(chunk.token_ids), now
                if tokens >= _UNDER_WAY:
                    self.under_way.set()
        except TokenloomError as error:
            print(error, file=sys.stderr)
            return True
        return tokens != _ANSWER


async def kill(model: Path) -> None:
    """Fail if a request is lost, or none had to move, or the worker comes back smaller."""
    async with serve(model, 2, "--workers=2") as (client, supervisor):
        require_placed(*(each.device for each in (await client.status()).workers))
        load = _Load(client)
        answers = asyncio.gather(*map(load.is_lost, range(_REQUESTS)))
        await load.under_way.wait()
        before = (await client.status()).workers
        victim = max(before, key=lambda each: each.requests)
        pid = int(victim.name.rpartition("-")[2])
        next(child for child in supervisor.children() if child.pid == pid).kill()
        killed = time.perf_counter()
        lost, moved = sum(await answers), (await client.status()).migrations
        report(requests=_REQUESTS, moved=moved, lost=lost, worst_pause_ms=1000 * load.worst_pause)
        if lost or not moved:
            sys.exit("requests were lost" if lost else "the worker had no request when it died")
        while not await is_whole(client, 2):
            await asyncio.sleep(POLL_SECONDS)
        names = {each.name for each in before}
        (new,) = [each for each in (await client.status()).workers if each.name not in names]
        report(
            back_within_seconds=time.perf_counter() - killed,
            kv_tokens_before=victim.kv_tokens,
            kv_tokens_after=new.kv_tokens,
        )
        require_placed(new.device)
        if new.kv_tokens < _LEAST_KEPT * victim.kv_tokens:
            sys.exit("the worker came back with a smaller cache")


if __name__ == "__main__":
    cyclopts.run(kill)
