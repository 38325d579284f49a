"""Races llama-server at embeddings over HTTP, and compares the two servers' vectors or scores.

python -m benchmarks.embeddings MODEL.gguf --llama-server BINARY [--rerank] [--rounds 7]
"""

import argparse
import asyncio
import itertools
import json
import random
import time
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.rivals import OURS, Sessions, post, race, running
from tokenloom.bench.servers import Settings
from tokenloom.bench.texts import sentence

CALLERS, TEXTS = 32, 1000
# llama-server's set-ups that could be its best. With few slots, it gives each step less to mask.
PEERS = {
    "32 slots": ["--kv-unified"],
    "32 slots, no flash attention": ["--kv-unified", "--flash-attn", "off"],
    "8 slots": ["--kv-unified", "--parallel", "8"],
    "8 slots, no flash attention": ["--kv-unified", "--parallel", "8", "--flash-attn", "off"],
}


def sentences(seed: int, count: int) -> list[str]:
    """Returns texts of about ten words, as a query or a title has."""
    rng = random.Random(seed)
    return [sentence(rng) for _ in range(count)]


async def many_callers(http: aiohttp.ClientSession, number: int) -> float:
    texts = iter(sentences(number, TEXTS))

    async def caller() -> None:
        for text in texts:
            await post(http, "/v1/embeddings", {"input": text})

    started = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return TEXTS / (time.perf_counter() - started)


async def one_caller(http: aiohttp.ClientSession, number: int) -> float:
    body, started = {"input": sentences(-1 - number, TEXTS)}, time.perf_counter()
    await post(http, "/v1/embeddings", body)
    return TEXTS / (time.perf_counter() - started)


async def one_reranking(http: aiohttp.ClientSession, number: int) -> float:
    query, *documents = sentences(number, TEXTS + 1)
    started = time.perf_counter()
    await post(http, "/v1/rerank", {"query": query, "documents": documents})
    return TEXTS / (time.perf_counter() - started)


async def compare(sessions: Sessions, reranks: bool) -> None:
    query, *texts = sentences(0, 201)
    results = []
    for http in (sessions[OURS], list(sessions.values())[-1]):
        if reranks:
            reply = await post(http, "/v1/rerank", {"query": query, "documents": texts})
            rows = sorted(json.loads(reply)["results"], key=lambda row: row["index"])
            results.append(np.array([row["relevance_score"] for row in rows]))
        else:
            reply = await post(http, "/v1/embeddings", {"input": texts})
            results.append(np.array([row["embedding"] for row in json.loads(reply)["data"]]))
    ours, theirs = results
    if reranks:
        difference = np.abs(ours - theirs).max()
        print(f"scores differ by at most {difference:.2g}, in a range of {np.ptp(theirs):.2g}")
    else:
        print(f"the least cosine of the two servers' vectors is {(ours * theirs).sum(1).min():.7f}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    settings = Settings(flags.model, flags.threads, CALLERS, 512 * CALLERS, 1)
    common = ["--rerank" if flags.rerank else "--embedding", "--cache-ram", "0"]
    peers = {name: [*common, *own] for name, own in PEERS.items()}
    async with running(settings, {OURS: []}, flags.llama_server, peers) as sessions:
        await compare(sessions, flags.rerank)
        # Untimed, since our router starts its two tokenizers for long inputs on first use.
        for http, number in itertools.product(sessions.values(), (1000, 1001)):
            await (one_reranking if flags.rerank else one_caller)(http, number)
        if flags.rerank:
            await race("documents/s, one caller of 1,000", sessions, one_reranking, flags.rounds)
        else:
            await race("texts/s, 32 callers of one", sessions, many_callers, flags.rounds)
            await race("texts/s, one caller of 1,000", sessions, one_caller, flags.rounds)


if __name__ == "__main__":
    asyncio.run(main())
