"""`tokenloom serve` with its default sizes, for the cases of `gpu_check` that test those."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from tokenloom import RouterClient, RouterUnavailable
from tokenloom.launch.commands import start_command
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import free_address

POLL_SECONDS = 0.1


@asynccontextmanager
async def serve(
    model: Path, workers: int, *flags: str
) -> AsyncIterator[tuple[RouterClient, psutil.Process]]:
    """A client of the cluster once it has so many `workers`, and its supervisor."""
    listen = free_address()
    flags = (f"--listen={listen}", f"--handshake={free_address()}", *flags)
    child = start_command("tokenloom serve", "serve", str(model), "--no-http", *flags)
    try:
        async with RouterClient(listen) as client:
            while not await is_whole(client, workers):
                if child.process.poll() is not None:
                    raise StartupError(child.describe_exit())
                await asyncio.sleep(POLL_SECONDS)
            yield client, psutil.Process(child.process.pid)
    finally:
        child.stop()


async def is_whole(client: RouterClient, workers: int) -> bool:
    with suppress(RouterUnavailable):
        status = await client.status()
        return status.ready and len(status.workers) == workers
    return False


def noise(seed: object, length: int) -> list[int]:
    """Tokens that are ordinary in any vocabulary, and give n-gram drafts nothing to find."""
    return random.Random(str(seed)).choices(range(300, 20_000), k=length)
