"""The blocking client: the asyncio one, on a thread of its own."""

import asyncio
import copy
import os
import queue
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Self, TypeVar, Unpack

from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.client.asynchronous import (
    DEFAULT_TIMEOUT,
    Addresses,
    KeyFile,
    RouterClient,
    Tokenized,
)
from tokenloom.router.client.completion import Completion
from tokenloom.router.client.options import Options, PromptInput, PromptOptions

_Result = TypeVar("_Result")


class _Background:
    def __init__(self, client: RouterClient) -> None:
        self.client = client
        self.pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="tokenloom", daemon=True
        )
        self._thread.start()

    def submit(self, call: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(call, self._loop)

    def close(self) -> None:
        self.submit(self._finish_calls()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _finish_calls(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await self.client.close()
            await asyncio.wait(others, timeout=0.1)
        await self.client.close()


class BlockingRouterClient:
    """`RouterClient` for scripts and WSGI apps. Threads may share one, and it survives a fork."""

    def __init__(
        self,
        address: Addresses = ROUTER_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        key: KeyFile = None,
    ) -> None:
        self._unused = RouterClient(address, timeout=timeout, key=key)  # each process copies it
        self.address = self._unused.address
        self._lock = threading.Lock()
        self._background: _Background | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompt: PromptInput, **options: Unpack[Options]) -> Completion:
        background = self._start()
        return _wait(background.submit(background.client.generate(prompt, **options)))

    def stream(self, prompt: PromptInput, **options: Unpack[Options]) -> Generator[Chunk]:
        background = self._start()
        chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()

        async def pump() -> None:
            async for chunk in background.client.stream(prompt, **options):
                chunks.put(chunk)

        pumping = background.submit(pump())
        pumping.add_done_callback(lambda _: chunks.put(None))
        try:
            while (chunk := chunks.get()) is not None:
                yield chunk
            pumping.result()
        finally:
            pumping.cancel()

    def tokenize(self, prompt: PromptInput, **options: Unpack[PromptOptions]) -> Tokenized:
        background = self._start()
        return _wait(background.submit(background.client.tokenize(prompt, **options)))

    def describe(self, model: str | None = None) -> ModelInfo:
        background = self._start()
        return _wait(background.submit(background.client.describe(model)))

    def status(self) -> ClusterStatus:
        background = self._start()
        return _wait(background.submit(background.client.status()))

    def drain(self, worker: str) -> ClusterStatus:
        background = self._start()
        return _wait(background.submit(background.client.drain(worker)))

    def close(self) -> None:
        with self._lock:
            background, self._background = self._background, None
        if background and background.pid == os.getpid():
            background.close()

    def _start(self) -> _Background:
        with self._lock:
            if self._background is None or self._background.pid != os.getpid():
                self._background = _Background(copy.copy(self._unused))
            return self._background


def _wait(future: Future[_Result]) -> _Result:
    try:
        return future.result()
    finally:
        future.cancel()  # Ctrl-C aborts the request
