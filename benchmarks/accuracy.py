"""Measures how far quantised models are from the F32 model, on our kernels and on llama.cpp's.

python -m benchmarks.accuracy F32.gguf MODEL.gguf...

The text is the prose of Python's language reference, which every Python has.
"""

from pathlib import Path
from pydoc_data.topics import topics

import cyclopts
import numpy as np

from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.selection import load_kernels
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context

_TOPICS = ("objects", "execmodel", "exceptions", "sequence-types")
_PASSAGE_TOKENS, _CHUNK = 384, 128


def log_probabilities(path: Path, kernels: str, passages: int, **settings) -> np.ndarray:
    """One row for each token of the text, over the whole vocabulary."""
    config = WorkerConfig(kernels=kernels, max_seqs=1, kv_tokens=512, **settings)
    model = Model(path, config)
    context, rows = open_context(model, config), []
    size = min(_CHUNK, context.max_outputs)
    for topic in _TOPICS[:passages]:
        tokens = model.tokenizer.encode(" ".join(topics[topic].split()), False)[:_PASSAGE_TOKENS]
        for start in range(0, len(tokens), size):
            batch, chunk = Batch(), tokens[start : start + size]
            batch.add(0, start, chunk, outputs=len(chunk))
            logits = context.decode(batch)
            shifted = logits - logits.max(axis=1, keepdims=True)
            rows.append(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
        context.memory.remove(0)
    context.close()
    model.close()
    return np.concatenate(rows)


def divergence(exact: np.ndarray, other: np.ndarray) -> float:
    """The mean Kullback-Leibler divergence of a token's distribution."""
    return float((np.exp(exact) * (exact - other)).sum(axis=1, dtype=np.float64).mean())


def main(f32: Path, *models: Path, passages: int = 4, kv_type: str = "f16") -> None:
    if problem := load_kernels().problem:
        raise SystemExit(problem)
    exact = log_probabilities(f32, "stock", passages)
    print(f"{len(exact)} tokens\n| model | ours | stock | ratio |")
    for path in models:
        ours, stock = (
            divergence(exact, log_probabilities(path, kernels, passages, kv_type=kv_type))
            for kernels in ("auto", "stock")
        )
        print(f"| {path.stem} | {ours:.2e} | {stock:.2e} | {ours / stock:.2f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
