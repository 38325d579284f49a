"""What every server that is timed has in common."""

import json
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
import psutil

from tokenloom.protocol.errors import RequestFailed

POLL_SECONDS = 0.2


class Settings(NamedTuple):
    """The model and sizes that every server is started with. All but `workers` are per worker."""

    model: Path
    threads: int
    slots: int
    kv_tokens: int
    workers: int


class Piece(NamedTuple):
    """One part of a streamed answer: its new tokens, and the request's running counts."""

    tokens: list[int]
    generated: int  # so far
    prefilled: int  # known by the last piece


class Server(Protocol):
    """What a round needs of a server: answers to time, and processes whose memory to measure."""

    processes: list[psutil.Process]

    def stream(
        self, prompt: list[int], new_tokens: int, sampler: str, seed: int
    ) -> AsyncGenerator[Piece, None]:
        """Streams an answer of `new_tokens` tokens, or raises `TokenloomError` if it fails."""


async def read_events(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any]
) -> AsyncGenerator[dict[str, Any], None]:
    """Posts `body`, and yields each server-sent JSON event. An error raises `RequestFailed`."""
    try:
        async with http.post(url, json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RequestFailed(f"{url}: {event['error']}")
                    yield event
    except aiohttp.ClientError as error:
        raise RequestFailed(f"{url}: {error}") from None


def open_session() -> aiohttp.ClientSession:
    """Opens an HTTP session that gives each request a new connection, with no limit on them."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=3600))
