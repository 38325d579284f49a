"""How long the router takes to place a 4,000-token prompt among 1,000 workers."""

import random
import time
from collections import deque

import numpy as np

from tokenloom.protocol.client_wire import Generate, TokenPrompt
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.reports import Speed, Stored, Totals, WorkerReport, cache_namespace
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.router.core.pool import Pool
from tokenloom.router.records import Call, Client, Request, TokenizedPrompt, Worker, WorkerKey
from tokenloom.runtime.prefix_tree import pack

_WORKERS, _CHATS_EACH, _OPEN, _TRIALS = 1000, 8, 4000, 8000
_SYSTEM, _CACHED, _PROMPT = 1000, 3900, 4000  # tokens


def main() -> None:
    rng, pool = random.Random(0), Pool(None, "model", "cache-aware")  # it has no effects here
    placer = pool.placer
    systems = [rng.choices(range(50_000), k=_SYSTEM) for _ in range(4)]

    def history(chat: int) -> list[int]:
        own = np.random.default_rng(chat).integers(50_000, size=_CACHED - _SYSTEM)
        return systems[chat % len(systems)] + own.tolist()

    for number in range(_WORKERS):
        worker = Worker(WorkerKey(number, b""), ReadyResponse(8192, max_num_seqs=32), pool)
        placer.add_worker(worker)
        chats = range(number * _CHATS_EACH, (number + 1) * _CHATS_EACH)
        stored = [Stored(chat, cache_namespace(None), pack(history(chat)), 0) for chat in chats]
        placer.take_report(worker, WorkerReport(0, stored, [], Speed(), Totals()))

    sampling, running = SamplingParams(max_new_tokens=100), deque()
    seconds, at_home, client = [], 0, Client(b"")
    for trial in range(_TRIALS):
        chat = rng.randrange(_WORKERS * _CHATS_EACH)
        tokens = history(chat) + rng.choices(range(50_000), k=_PROMPT - _CACHED)
        call = Call(client, Generate(trial, TokenPrompt(tokens), sampling), 0, 0)
        started = time.perf_counter()
        request = Request(str(trial), call, pool, 0, TokenizedPrompt.of(tokens, sampling))
        placement = placer.choose([request], now=0)
        placer.assign(placement)
        seconds.append(time.perf_counter() - started)
        at_home += placement.worker.key.pair == chat // _CHATS_EACH
        placer.mark_prefilled(request, placement.worker)
        running.append(placement)
        if len(running) > _OPEN:
            placer.release(*running.popleft()[:2])
    p50, p99 = np.percentile(seconds, [50, 99]) * 1e6
    print(
        f"p50 {p50:.0f} µs, p99 {p99:.0f} µs; {at_home / _TRIALS:.1%} went to their chat's worker"
    )


if __name__ == "__main__":
    main()
