"""What each system is asked to do."""

import random
from dataclasses import dataclass

SAMPLERS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top-k": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
}
PROMPT_TOKENS = 16
# Short runs, many times over, cancel a shared machine's drift better than a few long ones.
_NEW_TOKENS = {1: 96, 8: 48}
_NEW_TOKENS_OTHERWISE = 24


@dataclass(frozen=True)
class Workload:
    """Requests that all start at once and share nothing."""

    prompts: list[list[int]]
    new_tokens: int
    sampler: str

    @classmethod
    def seeded(cls, streams: int, sampler: str, seed: int) -> "Workload":
        rng = random.Random(f"{streams} {sampler} {seed}")
        prompts = [rng.choices(range(300, 20_000), k=PROMPT_TOKENS) for _ in range(streams)]
        return cls(prompts, _NEW_TOKENS.get(streams, _NEW_TOKENS_OTHERWISE), sampler)

    @property
    def output_tokens(self) -> int:
        return len(self.prompts) * self.new_tokens


@dataclass(frozen=True)
class Settings:
    """The same for every system."""

    threads: int
    slots: int = 32
    kv_tokens: int = 16_384
