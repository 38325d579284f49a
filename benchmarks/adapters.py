"""Races llama-server with four random LoRA adapters in use on 32 streams.

python -m benchmarks.adapters --llama-server BINARY [--model MODEL] [--rank 16] [--rounds 5]
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
import time
from pathlib import Path

import aiohttp
import gguf
import numpy as np

from benchmarks.rivals import OURS, post, race, running
from tokenloom.bench.servers import Settings
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model

ADAPTERS, STREAMS, PROMPT, ANSWER = 4, 32, 32, 96
ALL_MATRICES = r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(up|gate|down))\.weight"


def write_adapter(
    path: Path,
    model: Path,
    seed: int,
    rank: int,
    size: float = 0.02,
    targets: str = ALL_MATRICES,
    dtype: type = np.float16,
) -> dict[str, np.ndarray]:
    """Writes an adapter with random weights, and returns what it adds to each matrix."""
    reader, rng = gguf.GGUFReader(model), np.random.RandomState(seed)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2.0 * rank)
    deltas = {}
    for tensor in reader.tensors:
        if re.fullmatch(targets, tensor.name):
            width, height = map(int, tensor.shape)
            a, b = ((rng.randn(*s) * size).astype(dtype) for s in ((rank, width), (height, rank)))
            writer.add_tensor(f"{tensor.name}.lora_a", a)
            writer.add_tensor(f"{tensor.name}.lora_b", b)
            deltas[tensor.name] = 2 * b.astype(np.float32) @ a.astype(np.float32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return deltas


async def tokens_per_second(http: aiohttp.ClientSession, number: int) -> float:
    rng = random.Random(number)

    async def stream(adapter: int) -> None:
        body = {"prompt": [rng.randrange(100, 10_000) for _ in range(PROMPT)], "stream": True}
        body |= {"n_predict": ANSWER, "ignore_eos": True, "temperature": 0, "top_k": 1}
        body |= {"samplers": ["top_k"], "lora": [{"id": adapter, "scale": 1.0}]}
        last = (await post(http, "/completion", body)).rpartition(b"data: ")[2]
        assert json.loads(last)["tokens_predicted"] == ANSWER

    started = time.perf_counter()
    await asyncio.gather(*(stream(each % ADAPTERS) for each in range(STREAMS)))
    return STREAMS * ANSWER / (time.perf_counter() - started)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    settings = Settings(resolve_model(flags.model), flags.threads, STREAMS, 256 * STREAMS, 1)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"adapter-{number}.gguf") for number in range(ADAPTERS)]
        for seed, file in enumerate(files):
            write_adapter(file, settings.model, seed, flags.rank)
        ours = ["--speculate=off", *(f"--lora={file.stem}={file}" for file in files)]
        common = ["--lora", ",".join(map(str, files)), "--cache-ram", "0"]
        peers = {
            "unified KV": [*common, "--kv-unified"],
            "KV per slot": [*common, "--no-kv-unified"],
        }
        async with running(settings, {OURS: ours}, flags.llama_server, peers) as sessions:
            await race("tokens/s", sessions, tokens_per_second, flags.rounds)


if __name__ == "__main__":
    asyncio.run(main())
