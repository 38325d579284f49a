"""The asyncio client."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self, Unpack

from tokenloom.protocol.client_wire import Chunk, ClusterStatus, GetStatus
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import RequestFailed, TokenloomError
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.router.client.completion import Completion, join_chunks
from tokenloom.router.client.connection import Connection
from tokenloom.router.client.options import Options, PromptInput, encode_generate

DEFAULT_TIMEOUT = 4.0


class RouterClient:
    """Any number of concurrent calls on one event loop, over one connection.

    `timeout` is how long the router may stay silent. It does not limit how long a request takes.
    """

    def __init__(self, address: str = ROUTER_ADDRESS, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self.address = address
        self._timeout = timeout
        self._call_ids = itertools.count()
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
        connection, call_id = self._connect(), next(self._call_ids)
        inbox = connection.open(call_id, encode(GetStatus(call_id)))
        try:
            await inbox.filled(connection.loop)
        finally:
            connection.cancel(call_id)
        reply = inbox.replies.popleft()
        if not isinstance(reply, ClusterStatus):
            raise _as_error(reply)
        return reply

    async def close(self) -> None:
        """Abort all open calls. A later call connects again."""
        if self._connection:
            self._connection.close(RequestFailed, "the client was closed")

    async def _chunks(
        self, prompt: PromptInput, options: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[Chunk, None]:
        call_id = next(self._call_ids)
        payload, answers = encode_generate(call_id, prompt, options, stream)
        connection = self._connect()
        inbox = connection.open(call_id, payload, answers)
        try:
            while inbox.replies or inbox.unfinished:
                if not inbox.replies:
                    await inbox.filled(connection.loop)
                reply = inbox.replies.popleft()
                if not isinstance(reply, Chunk):
                    raise _as_error(reply)
                yield reply
        finally:
            connection.cancel(call_id)

    def _connect(self) -> Connection:
        connection = self._connection
        if connection and not connection.closed:
            if connection.loop is asyncio.get_running_loop():
                return connection
            if connection.loop.is_running():
                raise RuntimeError("this client is in use on another event loop; make one for each")
            connection.close(RequestFailed, "the client moved to another event loop")
        self._connection = Connection(self.address, self._timeout)
        return self._connection


def _as_error(reply: object) -> TokenloomError:
    return (
        reply
        if isinstance(reply, TokenloomError)
        else RequestFailed("the reply is of another kind")
    )
