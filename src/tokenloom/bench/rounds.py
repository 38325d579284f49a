"""One run of a workload on one server, as its client sees it."""

import asyncio
import itertools
import time
from contextlib import aclosing, suppress

import psutil
from msgspec import Struct

from tokenloom.bench.servers import Server
from tokenloom.bench.workloads import Chat, Turn, Workload
from tokenloom.prefix_tree import PrefixTree, pack
from tokenloom.protocol.errors import TokenloomError

_MEMORY_POLL_SECONDS = 0.5
_TOKENS_BEFORE_THE_PROMPT = 8


class Round(Struct):
    seconds: float = 0.0
    tokens: int = 0  # of the requests that finished
    finished: int = 0
    failures: list[str] = []
    first_token_seconds: list[float] = []
    # For each later token, the time since the one before. Tokens that come together have none.
    gaps: list[float] = []
    prefilled: int = 0
    distinct: int = 0  # prompt tokens that no cache could have spared
    peak_bytes: int = 0  # resident, summed over the server's processes

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class _Run:
    def __init__(self, server: Server, workload: Workload) -> None:
        self.result = Round()
        self.answered: list[tuple[list[int], list[int]]] = []
        self._server = server
        self._sampler = workload.sampler
        self._places = asyncio.Semaphore(workload.at_once)

    async def chat(self, number: int, turns: Chat) -> None:
        history: list[int] = []
        async with self._places:
            for turn in turns:
                history += turn.tokens
                try:
                    history += await self._ask(list(history), turn.new_tokens, seed=number)
                except TokenloomError as error:
                    self.result.failures.append(str(error))
                    return

    async def pause(self, stream: Turn, prompt: Turn) -> None:
        """The gaps are the stream's, and the first token is the prompt's."""
        arrival, last = None, time.perf_counter()
        async with aclosing(self._server.stream(*stream, self._sampler, 0)) as pieces:
            async for piece in pieces:
                now = time.perf_counter()
                if arrival:
                    self.result.gaps.append(now - last)
                    self.result.tokens += len(piece.tokens)
                    if arrival.done():
                        break
                elif piece.generated >= _TOKENS_BEFORE_THE_PROMPT:
                    arrival = asyncio.create_task(self.chat(1, [prompt]))
                last = now
        if arrival:
            await arrival

    async def watch_memory(self) -> None:
        while True:
            self.note_memory()
            await asyncio.sleep(_MEMORY_POLL_SECONDS)

    def note_memory(self) -> None:
        with suppress(psutil.NoSuchProcess):
            resident = sum(process.memory_info().rss for process in self._server.processes)
            self.result.peak_bytes = max(self.result.peak_bytes, resident)

    async def _ask(self, prompt: list[int], new_tokens: int, seed: int) -> list[int]:
        result, answer, generated, prefilled = self.result, [], 0, 0
        last = time.perf_counter()
        async for piece in self._server.stream(prompt, new_tokens, self._sampler, seed):
            if piece.generated > generated:
                now = time.perf_counter()
                (result.gaps if generated else result.first_token_seconds).append(now - last)
                result.gaps += [0.0] * (piece.generated - generated - 1)
                last = now
            answer += piece.tokens
            generated, prefilled = piece.generated, piece.prefilled
        if generated != new_tokens:
            raise TokenloomError(f"an answer had {generated} tokens, not {new_tokens}")
        result.tokens += generated
        result.finished += 1
        result.prefilled += prefilled
        self.answered.append((prompt, answer))
        return answer


async def run_round(server: Server, workload: Workload, chats: list[Chat]) -> Round:
    run = _Run(server, workload)
    watching = asyncio.create_task(run.watch_memory())
    started = time.perf_counter()
    if workload.kind == "pause" and len(chats) == 2:
        await run.pause(chats[0][0], chats[1][0])
    else:
        await asyncio.gather(*itertools.starmap(run.chat, enumerate(chats)))
    run.result.seconds = time.perf_counter() - started
    watching.cancel()
    run.note_memory()
    tree = PrefixTree[None]()
    for prompt, answer in run.answered:
        before = tree.held_tokens
        tree.add(b"", pack(prompt), None)
        run.result.distinct += tree.held_tokens - before
        tree.add(b"", pack(prompt + answer[:-1]), None)
    return run.result
