"""Writes a Q4_0 model of a named shape, with random weights.

python -m benchmarks.random_model SHAPE FILE
"""

import sys
from pathlib import Path

from tokenloom.bench.random_model import Shape, write_random_model
from tokenloom.bench.workloads import CHAT_SHAPES

SHAPES = {
    "small": Shape(128, 256, 2, 2, 2, 32_000),
    "wide-vocabulary": Shape(576, 1536, 30, 9, 3, 150_000),  # otherwise SmolLM2-135M's
    "1b": Shape(2048, 8192, 16, 32, 8, 128_256),
    "8b": Shape(4096, 14_336, 32, 32, 8, 128_256),
    # Gemma 3 12B, Qwen3.5-27B and Qwen3-30B-A3B.
    "sliding-12b": Shape(3840, 15_360, 48, 16, 8, 262_144, "gemma3", 256, 131_072, window=1024),
    "hybrid-27b": Shape(5120, 17_408, 64, 24, 4, 248_320, "qwen35", 256, 262_144, state_heads=48),
    "experts-30b": Shape(2048, 768, 48, 32, 4, 151_936, "qwen3moe", 128, 40_960, experts=128),
    "small-sliding": Shape(128, 256, 6, 2, 2, 32_000, "gemma3", window=64),
    "small-hybrid": Shape(128, 256, 4, 2, 2, 32_000, "qwen35", state_heads=3),
    "small-experts": Shape(128, 64, 2, 2, 2, 32_000, "qwen3moe", experts=16),
    "many-experts": Shape(128, 512, 4, 2, 2, 32_000, "qwen3moe", experts=256),  # 113 MiB
    **CHAT_SHAPES,
}


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(f"usage: python -m benchmarks.random_model {{{','.join(SHAPES)}}} FILE")
    write_random_model(Path(sys.argv[2]), SHAPES[sys.argv[1]])
