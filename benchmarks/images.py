"""Races llama-server to the first token after an image, and compares the two servers' answers.

python -m benchmarks.images MODEL.gguf MMPROJ.gguf IMAGE... --llama-server BINARY [--rounds 3]

It also times a second question about an image, and the pauses of a stream beside an image.
"""

import argparse
import asyncio
import base64
import io
import itertools
import json
import statistics
import time
from pathlib import Path

import aiohttp
from PIL import Image

from benchmarks.rivals import OURS, Sessions, post, race, running
from tokenloom.bench.contenders import STOCK_KERNELS
from tokenloom.bench.servers import Settings

CHAT = "/v1/chat/completions"
QUESTIONS = ("Describe this image.", "What text is in it?", "Which colours does it have?")
GREEDY = {"temperature": 0, "top_k": 1}

_marks = itertools.count(1)


def as_png(image: Image.Image) -> str:
    """Returns a URL of a lossless file, so that both servers decode the same pixels."""
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def unseen(image: Image.Image) -> str:
    image.putpixel((0, 0), (*divmod(next(_marks), 256), 0))
    return as_png(image)


async def ask(http: aiohttp.ClientSession, url: str, question: str, tokens: int) -> str:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens, **GREEDY}
    return json.loads(await post(http, CHAT, body))["choices"][0]["message"]["content"]


async def first_token_seconds(http: aiohttp.ClientSession, url: str, question: str) -> float:
    started = time.perf_counter()
    await ask(http, url, question, 1)
    return time.perf_counter() - started


async def compare(sessions: Sessions, images: list[Image.Image]) -> None:
    peer, same = list(sessions)[-1], dict.fromkeys([OURS, STOCK_KERNELS], 0)
    for url, question in itertools.product(map(as_png, images), QUESTIONS):
        theirs = await ask(sessions[peer], url, question, 48)
        for name in same:
            ours = await ask(sessions[name], url, question, 48)
            same[name] += ours.strip() == theirs.strip()
            if ours.strip() != theirs.strip():
                print(f"  {name}: {ours!r}\n  {peer}: {theirs!r}")
    for name, count in same.items():
        print(f"{name}: {count} of {len(images) * len(QUESTIONS)} answers are those of {peer}")


async def time_images(sessions: Sessions, image: Image.Image, rounds: int) -> None:
    gains = []

    async def rate(http: aiohttp.ClientSession, _: int) -> float:
        url = unseen(image)
        new, seen = [await first_token_seconds(http, url, question) for question in QUESTIONS[:2]]
        gains.extend([(new / seen, seen)] * (http is sessions[OURS]))
        return 1 / new

    await race("new images a second, to the first token", sessions, rate, rounds)
    gain, seconds = map(statistics.median, zip(*gains, strict=True))
    print(f"a second question's first token takes {1000 * seconds:.0f} ms, {gain:.0f} times sooner")


async def time_pauses(name: str, http: aiohttp.ClientSession, image: Image.Image) -> None:
    """Prints the gaps between a stream's events while an image is read beside it."""
    body = {"messages": [{"role": "user", "content": "Tell me a story."}], "stream": True}
    # With logprobs, a token that has no text is an event too.
    body |= {"ignore_eos": True, "max_tokens": 6000, "logprobs": True}
    times, reading, url = [], None, unseen(image)
    async with http.post(CHAT, json=body) as response:
        async for _ in response.content.iter_any():
            reading = reading or asyncio.create_task(first_token_seconds(http, url, QUESTIONS[0]))
            times.append(time.perf_counter())
            if reading.done():
                break
    gaps = sorted(1000 * (later - earlier) for earlier, later in itertools.pairwise(times))
    print(
        f"{name}: beside an image that took {await reading:.1f} s, a stream's gaps were "
        f"{gaps[len(gaps) * 99 // 100]:.0f} ms at p99 and {gaps[-1]:.0f} ms at most"
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("projector")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    settings = Settings(flags.model, flags.threads, 4, 16_384, 1)
    images = [Image.open(path).convert("RGB") for path in flags.images]
    common = ["--mmproj", flags.projector]
    ours = {OURS: [*common, "--speculate=off"]}
    ours[STOCK_KERNELS] = [*ours[OURS], "--kernels=stock"]
    peers = {
        "no flash attention": ["--flash-attn", "off"],
        "flash attention": ["--flash-attn", "on"],
    }
    peers = {name: [*common, "--kv-unified", *own] for name, own in peers.items()}
    async with running(settings, ours, flags.llama_server, peers) as sessions:
        await compare(sessions, images)
        del sessions[STOCK_KERNELS]
        await time_images(sessions, images[0], flags.rounds)
        for name in (OURS, list(sessions)[-1]):
            await time_pauses(name, sessions[name], images[0])


if __name__ == "__main__":
    asyncio.run(main())
