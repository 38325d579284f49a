"""The worst that a tenant can send inside each limit, for `benchmarks.isolation`.

python -m benchmarks.floods NAME URL KEY CONTEXT   # until it is killed
"""

import asyncio
import itertools
import json
import os
import random
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from tokenloom.protocol import limits

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
UNIQUE = "UNIQUE"  # in a body, this is replaced in each request, so that no cache helps
_BODY = limits.MAX_HTTP_BODY_BYTES - 1000
_RETRY_SECONDS = 0.25  # after a refusal


class Flood(NamedTuple):
    at_once: int
    path: str
    body: Callable[[int], dict]  # given the model's context


def gbnf_chain(characters: int) -> str:
    rules = characters // 21
    links = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(rules))
    return f'root ::= r0\n{links}r{rules} ::= "{UNIQUE}"'


def wide_schema(characters: int) -> dict:
    names = (f"p{n:05}" for n in range(characters // 31))
    return {"properties": {name: {"type": "string"} for name in [UNIQUE, *names]}}


def _endless(context: int, **more: object) -> dict:
    return {"prompt": UNIQUE, "max_tokens": context - 20, "ignore_eos": True, **more}


def _words(count: int) -> str:
    return UNIQUE + "".join(random.choices([" the", " of", " and", " to", " in"], k=count))


FLOODS = {
    "longest answers": Flood(256, TEXT, _endless),
    "longest prompts": Flood(64, TEXT, lambda context: {"prompt": _words(context - 40)}),
    "a full queue": Flood(24, TEXT, lambda c: _endless(c, prompt=[UNIQUE] * 8, n=128)),
    "4 MiB of text": Flood(4, TEXT, lambda _: {"prompt": _words(_BODY // 4)}),
    "4 MiB of control tokens": Flood(4, TEXT, lambda _: {"prompt": "<|im_end|>" * (_BODY // 10)}),
    "4 MiB of messages": Flood(
        4, CHAT, lambda _: {"messages": [{"role": "user", "content": "a"}] * (_BODY // 34)}
    ),
    "longest GBNF": Flood(
        8, TEXT, lambda _: {"prompt": "a", "grammar": gbnf_chain(limits.MAX_GRAMMAR_LENGTH)}
    ),
    "longest schemas": Flood(
        8, TEXT, lambda _: {"prompt": "a", "json_schema": wide_schema(limits.MAX_GRAMMAR_LENGTH)}
    ),
    "ambiguous grammars": Flood(
        64, TEXT, lambda c: _endless(c, grammar="start: x\nx: x x | /./ | /[a-z]+/")
    ),
    "most logprobs": Flood(4, TEXT, lambda c: _endless(c, n=16, logprobs=64, stream=True)),
    "most prompt logprobs": Flood(
        8, TEXT, lambda c: {"prompt": _words(c - 40), "echo": True, "logprobs": 64}
    ),
    "most stops and biases": Flood(
        128,
        TEXT,
        lambda context: _endless(
            context,
            stop=[f"{n:0256}" for n in range(limits.MAX_STOP_STRINGS)],
            logit_bias={str(n): 1 for n in range(limits.MAX_LOGIT_BIAS_ENTRIES)},
            frequency_penalty=1,
            repetition_penalty=1.5,
            typical_p=0.9,
        ),
    ),
    "idle connections": Flood(limits.MAX_HTTP_CONNECTIONS, "", dict),
}


async def _keep_sending(flood: Flood, url: str, key: str, context: int) -> None:
    body, numbers = json.dumps(flood.body(context)).encode(), itertools.count()

    async def send() -> None:
        while True:
            unique = body.replace(UNIQUE.encode(), b"%06d" % next(numbers))
            async with http.post(url + flood.path, data=unique) as reply:
                async for _ in reply.content.iter_any():
                    pass
            print(reply.status, flush=True)
            await asyncio.sleep(_RETRY_SECONDS * (reply.status == 429))

    async with aiohttp.ClientSession(
        headers={"x-api-key": key},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        await asyncio.gather(*(send() for _ in range(flood.at_once)))


async def _hold_connections(count: int, url: str) -> None:
    address, (_, hard) = urlsplit(url), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 100, hard))
    _held = [await asyncio.open_connection(address.hostname, address.port) for _ in range(count)]
    await asyncio.Event().wait()


if __name__ == "__main__":
    name, url, key, context = sys.argv[1:]
    os.nice(19)  # a real one would have a machine of its own
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")
    flood = FLOODS[name]
    asyncio.run(
        _keep_sending(flood, url, key, int(context))
        if flood.path
        else _hold_connections(flood.at_once, url)
    )
