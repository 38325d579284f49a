"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, Unpack

from tokenloom.protocol.client_wire import Chunk, ClusterStatus, Drain, GetStatus
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import RequestFailed, TokenloomError
from tokenloom.protocol.keys import KEY_VARIABLE, load_key
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.router.client.calls import Inbox, Reply
from tokenloom.router.client.completion import Completion, join_chunks
from tokenloom.router.client.connection import Connection
from tokenloom.router.client.options import Options, PromptInput, encode_generate

DEFAULT_TIMEOUT = 4.0

Addresses = str | Sequence[str]
KeyFile = str | os.PathLike[str] | None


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

    async def status(self) -> ClusterStatus:
        connection = self._connect()
        return await _ask(connection, GetStatus(connection.calls.next_id()))

    async def drain(self, worker: str) -> ClusterStatus:
        """Move a worker's requests to the others, and have it exit."""
        connection = self._connect()
        return await _ask(connection, Drain(connection.calls.next_id(), worker))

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


async def _ask(connection: Connection, question: GetStatus | Drain) -> ClusterStatus:
    inbox = connection.calls.start(question, encode(question))
    connection.watch()
    try:
        reply = await _next_reply(inbox)
    finally:
        connection.calls.cancel(inbox)
    if not isinstance(reply, ClusterStatus):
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
