"""What the servers are asked to do. Each round has its own seed, so it starts with a cold cache."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from tokenloom.bench import texts
from tokenloom.bench.random_model import Shape

SAMPLERS: dict[str, dict[str, float]] = {
    "default": {"temperature": 1.0},
    "greedy": {"temperature": 0},
    "top-k": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
}
# Gemma 3 270M's layers with half its window, and a small Qwen3.5: 141M and 154M parameters.
CHAT_SHAPES = {
    "chats-sliding": Shape(640, 2048, 18, 4, 1, 32_000, "gemma3", 256, window=256),
    "chats-hybrid": Shape(768, 2048, 12, 4, 2, 32_000, "qwen35", 256, state_heads=12),
}
_TOKEN_IDS = range(300, 20_000)  # ordinary tokens in any vocabulary

Encode = Callable[[str], list[int]]


class Turn(NamedTuple):
    """One request of a chat. Its prompt is the chat so far, answers included, and then `tokens`."""

    tokens: list[int]
    new_tokens: int
    dropped: int = 0  # from the end of the last prompt, as when a template spells it anew


Chat = list[Turn]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A benchmark case: a round's chats, how many of them run at once, and the servers' size."""

    name: str
    make: Callable[[random.Random, Encode], list[Chat]]
    at_once: int
    slots: int = 32
    kv_tokens: int = 16_384
    workers: int = 1
    sampler: str = "greedy"
    kind: Literal["unshared", "shared", "prefill", "pause", "pressure", "speculation", "http"]
    rounds: int = 3
    shape: Shape | None = None  # of a random model that it runs on, instead of the given one


def catalogue(streams: tuple[int, ...]) -> list[Workload]:
    """Returns every workload, with the decoding ones at each number of simultaneous `streams`."""

    def sized(group: str, count: int, slot_tokens: int = 128) -> Callable[..., Workload]:
        slots = max(32, count)
        kv_tokens = slots * slot_tokens
        name = f"{group}-{count}"
        return partial(
            Workload, name=name, at_once=count, slots=slots, kv_tokens=kv_tokens, rounds=5
        )

    unshared = [(count, sampler) for count in streams for sampler in ("greedy", "top-k")]
    chats = partial(Workload, slots=4, kv_tokens=2048, kind="shared")
    return [
        *(
            sized(sampler, count)(make=partial(_unshared, count), sampler=sampler, kind="unshared")
            for count, sampler in [*unshared, (max(streams), "top-p")]
        ),
        sized("http", max(streams))(make=partial(_unshared, max(streams)), kind="http"),
        Workload(name="prefill", make=_prefill, at_once=1, slots=4, kv_tokens=4096, kind="prefill"),
        Workload(
            name="prefix", make=_prefix, at_once=16, slots=16, kv_tokens=20_480, kind="shared"
        ),
        chats(name="chats", make=partial(_chats, 16), at_once=16),
        chats(name="chats-two-workers", make=partial(_chats, 32), at_once=32, workers=2),
        *(
            chats(name=name, make=_long_chats, at_once=6, kv_tokens=4096, rounds=2, shape=shape)
            for name, shape in CHAT_SHAPES.items()
        ),
        Workload(name="pause", make=_pause, at_once=2, slots=4, kind="pause"),
        Workload(
            name="pressure", make=_pressure, at_once=16, slots=16, kv_tokens=1024, kind="pressure"
        ),
        *(
            sized(group, count, 256)(make=partial(make, count), sampler=sampler, kind="speculation")
            for group, make, sampler in (("copy", _copy, "greedy"), ("free", _free, "top-k"))
            for count in streams
        ),
    ]


def noise(rng: random.Random, length: int) -> list[int]:
    """Returns random tokens, which any vocabulary has and no cache does."""
    return rng.choices(_TOKEN_IDS, k=length)


def _answer_length(streams: int) -> int:
    # Short runs, many times over, cancel a shared machine's drift better than a few long ones.
    return 96 if streams == 1 else 48 if streams <= 8 else 24


def _unshared(streams: int, rng: random.Random, _: Encode) -> list[Chat]:
    return [[Turn(noise(rng, 16), _answer_length(streams))] for _ in range(streams)]


def _prefill(rng: random.Random, _: Encode) -> list[Chat]:
    return [[Turn(noise(rng, 512), 1)]]


def _prefix(rng: random.Random, _: Encode) -> list[Chat]:
    prefix = noise(rng, 1024)
    return [[Turn(prefix + noise(rng, rng.randint(16, 32)), 32)] for _ in range(32)]


def _chats(count: int, rng: random.Random, _: Encode) -> list[Chat]:
    systems = [noise(rng, 256) for _ in range(3)]
    return [
        [
            Turn(opening + noise(rng, rng.randint(24, 40)), 24)
            for opening in (rng.choice(systems), [], [])
        ]
        for _ in range(count)
    ]


def _long_chats(rng: random.Random, _: Encode) -> list[Chat]:
    """Makes chats that open with more than a sliding window, and go back in every other turn.

    Such a turn drops the two tokens before the last answer, as templates do with the start of
    reasoning.
    """
    return [
        [
            Turn(noise(rng, 288), 24),
            *(Turn(noise(rng, rng.randint(24, 40)), 24, (chat + n) % 2 * 2) for n in range(3)),
        ]
        for chat in range(6)
    ]


def _pause(rng: random.Random, _: Encode) -> list[Chat]:
    """Makes a long answer, and a long prompt that starts once that is under way and ends both."""
    return [[Turn(noise(rng, 16), 2000)], [Turn(noise(rng, 3000), 1)]]


def _pressure(rng: random.Random, _: Encode) -> list[Chat]:
    return [[Turn(noise(rng, 32), 96)] for _ in range(16)]


def _copy(streams: int, rng: random.Random, encode: Encode) -> list[Chat]:
    length = _answer_length(streams)
    return [[Turn(encode(texts.to_edit(rng, length // 12 + 1)), length)] for _ in range(streams)]


def _free(streams: int, rng: random.Random, encode: Encode) -> list[Chat]:
    return [[Turn(encode(texts.opening(rng)), _answer_length(streams))] for _ in range(streams)]
