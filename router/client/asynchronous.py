"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar, Unpack

from tokenloom.protocol.client_wire import (
    Chunk,
    Describe,
    Description,
    Drain,
    GetStatus,
    Status,
    Tokens,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import RequestFailed, TokenloomError
from tokenloom.protocol.limits import MAX_MODELS, ROUTER_ADDRESS
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import ClusterStatus
from tokenloom.protocol.transport.keys import KEY_VARIABLE, load_key
from tokenloom.router.client.calls import Inbox, Question, Reply
from tokenloom.router.client.completion import Completion, join_chunks
from tokenloom.router.client.connection import Connection
from tokenloom.router.client.options import (
    Options,
    PromptInput,
    PromptOptions,
    encode_generate,
    encode_tokenize,
)

DEFAULT_TIMEOUT = 4.0

Addresses = str | Sequence[str]
KeyFile = str | os.PathLike[str] | None

_Reply = TypeVar("_Reply")


class Tokenized(NamedTuple):
    ids: list[int]
    model: ModelInfo


class RouterClient:
    """Any number of concurrent calls on one event loop, over one connection.

    Of several addresses, given as a list or with commas, it uses one at a time. `timeout` is how
    long a router may stay silent, not how long a request may take. `key` is a file from
    `tokenloom keygen`, by default the one that TOKENLOOM_KEY names.
    """

    def __init__(
        self,
        address: Addresses = ROUTER_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        key: KeyFile = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self.address = address if isinstance(address, str) else ",".join(address)
        self._timeout = timeout
        key = key or os.environ.get(KEY_VARIABLE)
        self._key = load_key(key) if key else None
        self._connection: Connection | None = None
        self._models: dict[str, ModelInfo] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompt: PromptInput, **options: Unpack[Options]) -> Completion:
        """Wait for the whole answer. Cancelling the task aborts the request."""
        return join_chunks([chunk async for chunk in self._chunks(prompt, options, stream=False)])

    def stream(
        self, prompt: PromptInput, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Yield the answer as it is made. Leaving the loop aborts the request."""
        return self._chunks(prompt, options, stream=True)

    async def tokenize(self, prompt: PromptInput, **options: Unpack[PromptOptions]) -> Tokenized:
        """The ids that `generate` would give the model, which it also takes as a prompt."""
        connection = self._connect()
        question = encode_tokenize(connection.calls.next_id(), prompt, options)
        tokens = await _ask(connection, Tokens, *question)
        async with connection.describing:  # so that a burst fetches a vocabulary once
            info = self._models.get(tokens.model)
            if info is None or info.fingerprint != tokens.fingerprint:
                connection = self._connect()
                wanted = Describe(connection.calls.next_id(), tokens.model)
                info = (await _ask(connection, Description, wanted)).info
                if len(self._models) >= MAX_MODELS:
                    self._models.clear()
                self._models[tokens.model] = info
        return Tokenized(tokens.ids, info)

    async def describe(self, model: str | None = None) -> ModelInfo:
        """A model's name, context and vocabulary. Its `decode` turns ids into text."""
        return (await self.tokenize([], model=model)).model

    async def status(self) -> ClusterStatus:
        connection = self._connect()
        return (await _ask(connection, Status, GetStatus(connection.calls.next_id()))).cluster

    async def drain(self, worker: str) -> ClusterStatus:
        """Move a worker's requests to the others, and have it exit."""
        connection = self._connect()
        return (await _ask(connection, Status, Drain(connection.calls.next_id(), worker))).cluster

    async def close(self) -> None:
        """Abort all open calls. A later call connects again."""
        if self._connection:
            self._connection.close(RequestFailed, "the client was closed")

    async def _chunks(
        self, prompt: PromptInput, options: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[Chunk, None]:
        connection = self._connect()
        calls = connection.calls
        inbox = calls.start(*encode_generate(calls.next_id(), prompt, options, stream))
        connection.watch()
        try:
            while inbox.replies or inbox.answers:
                reply = inbox.replies.popleft() if inbox.replies else await _next_reply(inbox)
                if not isinstance(reply, Chunk):
                    raise _as_error(reply)
                yield reply
        finally:
            calls.cancel(inbox)

    def _connect(self) -> Connection:
        connection = self._connection
        if connection and not connection.closed:
            if connection.loop is asyncio.get_running_loop():
                return connection
            if connection.loop.is_running():
                raise RuntimeError("this client is in use on another event loop; make one for each")
            connection.close(RequestFailed, "the client moved to another event loop")
        addresses = [address.strip() for address in self.address.split(",")]
        self._connection = Connection(addresses, self._key, self._timeout)
        return self._connection


async def _ask(
    connection: Connection, kind: type[_Reply], question: Question, payload: bytes = b""
) -> _Reply:
    inbox = connection.calls.start(question, payload or encode(question))
    connection.watch()
    try:
        reply = await _next_reply(inbox)
    finally:
        connection.calls.cancel(inbox)
    if not isinstance(reply, kind):
        raise _as_error(reply)
    return reply


async def _next_reply(inbox: Inbox) -> Reply:
    arrived = asyncio.get_running_loop().create_future()
    inbox.on_reply = lambda: None if arrived.done() else arrived.set_result(None)
    await arrived
    return inbox.replies.popleft()


def _as_error(reply: object) -> TokenloomError:
    if isinstance(reply, TokenloomError):
        return reply
    return RequestFailed("the reply is of another kind")
