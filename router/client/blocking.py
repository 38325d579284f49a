"""The blocking client: the asyncio one, on a thread of its own."""

import asyncio
import copy
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar, Unpack

from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.chat.events import ChatEvent
from tokenloom.router.client.asynchronous import (
    DEFAULT_TIMEOUT,
    Addresses,
    KeyFile,
    RouterClient,
    Tokenized,
)
from tokenloom.router.client.chat_reply import ChatReply
from tokenloom.router.client.completion import Completion
from tokenloom.router.client.embeddings import (
    Embeddings,
    EmbedInput,
    EmbedOptions,
    Ranking,
    RerankOptions,
)
from tokenloom.router.client.options import (
    ChatOptions,
    Messages,
    Options,
    PromptInput,
    PromptOptions,
)
from tokenloom.router.client.schemas import Value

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
    """Makes the calls of `RouterClient`, with the same arguments, from scripts and WSGI apps.

    Threads may share one, and it survives a fork. Ctrl-C aborts the call that it interrupts.
    """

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
        """Returns the whole answer to a prompt: a text, token ids, or the messages of a chat.

        The answer is the model's own text, with any reasoning and tool calls left in it.
        """
        return self._wait(lambda client: client.generate(prompt, **options))

    def stream(self, prompt: PromptInput, **options: Unpack[Options]) -> Generator[Chunk]:
        """Yields the answer that `generate` would return, in chunks, as it is made.

        Leaving the loop aborts the request.
        """
        yield from self._iterate(lambda client: client.stream(prompt, **options))

    def chat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | None = None,
        **options: Unpack[ChatOptions],
    ) -> ChatReply[Value]:
        """Returns the answer to a conversation, with its reasoning, text and tool calls apart.

        With a `schema`, which is a pydantic model or a type that msgspec decodes, the text is JSON
        and the reply's `parsed` is its value.
        """
        return self._wait(lambda client: client.chat(messages, schema=schema, **options))

    def stream_chat(
        self, messages: Messages, *, schema: type[Any] | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[ChatEvent]:
        """Yields the answer that `chat` would return, as events, as it is made.

        Leaving the loop aborts the request.
        """
        yield from self._iterate(
            lambda client: client.stream_chat(messages, schema=schema, **options)
        )

    def embed(self, inputs: EmbedInput, **options: Unpack[EmbedOptions]) -> Embeddings:
        """Returns a vector for a text or a list of token ids, or for each in a list of those."""
        return self._wait(lambda client: client.embed(inputs, **options))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """Scores each document against a query, and returns the best `top_n` first."""
        return self._wait(lambda client: client.rerank(query, documents, top_n=top_n, **options))

    def tokenize(self, prompt: PromptInput, **options: Unpack[PromptOptions]) -> Tokenized:
        """Returns the token ids that `generate` would give the model, and that model.

        To generate from the ids, pass the model on as `model`. The call is then refused if the
        name has come to mean another vocabulary.
        """
        return self._wait(lambda client: client.tokenize(prompt, **options))

    def describe(self, model: str | None = None, *, tenant: str = "") -> ModelInfo:
        """Returns a model's name, context and vocabulary. Its `decode` turns ids into text."""
        return self._wait(lambda client: client.describe(model, tenant=tenant))

    def status(self, *, tenant: str = "", brief: bool = False) -> ClusterStatus:
        """Returns the cluster's models, workers, tenants, queues and counters as they are now.

        With a `tenant`, it has only what that may see. If `brief`, it only says who the caller is.
        """
        return self._wait(lambda client: client.status(tenant=tenant, brief=brief))

    def reload(self) -> ClusterStatus:
        """Has the cluster file and the key read again, and returns the status once they apply.

        Raises `InvalidRequest` if they are bad, and then nothing has changed.
        """
        return self._wait(lambda client: client.reload())

    def drain(self, worker: str) -> ClusterStatus:
        """Moves a worker's requests to the others, has it exit, and returns the new status."""
        return self._wait(lambda client: client.drain(worker))

    def close(self) -> None:
        """Aborts all open calls. A later call connects again."""
        with self._lock:
            background, self._background = self._background, None
        if background and background.pid == os.getpid():
            background.close()

    def _start(self) -> _Background:
        with self._lock:
            if self._background is None or self._background.pid != os.getpid():
                self._background = _Background(copy.copy(self._unused))
            return self._background

    def _wait(self, call: Callable[[RouterClient], Coroutine[Any, Any, _Result]]) -> _Result:
        background = self._start()
        future = background.submit(call(background.client))
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C aborts the request

    def _iterate(
        self, call: Callable[[RouterClient], AsyncGenerator[_Result, None]]
    ) -> Generator[_Result]:
        background = self._start()
        items: queue.SimpleQueue[_Result | None] = queue.SimpleQueue()

        async def pump() -> None:
            async for item in call(background.client):
                items.put(item)

        pumping = background.submit(pump())
        pumping.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
            pumping.result()
        finally:
            pumping.cancel()
