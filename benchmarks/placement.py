"""How long the router takes to decode and place a 4,000-token prompt among 1,000 workers."""

import random
import time
from collections import deque

import numpy as np

from tokenloom.protocol.client_wire import Generate, TokenPrompt
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.reports import Speed, Stored, Totals, WorkerReport, cache_namespace
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.router.core.accounts import Accounts
from tokenloom.router.placement.placer import Placer
from tokenloom.router.records.calls import Sender, read_call
from tokenloom.router.records.prompts import decode_peer
from tokenloom.router.records.requests import Request, TokenizedCall
from tokenloom.router.records.workers import Worker, WorkerKey
from tokenloom.runtime.prefix_tree import pack

_WORKERS, _CHATS_EACH, _OPEN, _TRIALS = 1000, 8, 4000, 8000
_SYSTEM, _CACHED, _PROMPT = 1000, 3900, 4000  # tokens


def main() -> None:
    rng, placer, options = random.Random(0), Placer(), GenerationOptions(max_new_tokens=100)
    systems = [rng.choices(range(50_000), k=_SYSTEM) for _ in range(4)]

    def history(chat: int) -> list[int]:
        own = np.random.default_rng(chat).integers(50_000, size=_CACHED - _SYSTEM)
        return systems[chat % len(systems)] + own.tolist()

    for number in range(_WORKERS):
        facts = WorkerFacts(kv_address=f"tcp://host-{number}:1", kv_fingerprint="the same")
        ready = ReadyResponse(8192, max_num_seqs=32, kv_cache_size_tokens=65_536, tokenloom=facts)
        worker = Worker(WorkerKey(number, b""), ready, "model", "model")
        placer.add_worker(worker)
        chats = range(number * _CHATS_EACH, (number + 1) * _CHATS_EACH)
        stored = [Stored(chat, cache_namespace(options), pack(history(chat)), 0) for chat in chats]
        placer.take_report(worker, WorkerReport(0, stored, [], Speed(), Totals()))

    seconds, at_home, running, accounts = [], 0, deque(), Accounts()
    for trial in range(_TRIALS):
        chat = rng.randrange(_WORKERS * _CHATS_EACH)
        tokens = history(chat) + rng.choices(range(50_000), k=_PROMPT - _CACHED)
        payload = encode(Generate.of(trial, TokenPrompt(tokens), CallOptions(), options))
        started = time.perf_counter()
        call = read_call(Sender(b"", "client"), decode_peer(payload), 0, accounts.identify, 0)
        request = Request(
            str(trial), TokenizedCall(call, "model", call.task.prompt, options), 0, []
        )
        placer.enqueue(request)
        placement = placer.choose(now=0)
        placer.assign(placement)
        seconds.append(time.perf_counter() - started)
        worker = placement.load.worker
        at_home += worker.key.pair == chat // _CHATS_EACH
        placer.mark_prefilled(request, worker)
        running.append((request, worker))
        if len(running) > _OPEN:
            placer.release(*running.popleft())
    p50, p99 = np.percentile(seconds, [50, 99]) * 1e6
    print(
        f"p50 {p50:.0f} µs, p99 {p99:.0f} µs; {at_home / _TRIALS:.1%} went to their chat's worker"
    )


if __name__ == "__main__":
    main()
