"""Q4_0 Llama models with random weights. With `ignore_eos`, speed does not depend on them.

python -m benchmarks.random_model SHAPE FILE
"""

import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode


class Shape(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "small": Shape(128, 256, 2, 2, 2, 32_000),
    "wide-vocabulary": Shape(576, 1536, 30, 9, 3, 150_000),  # otherwise SmolLM2-135M's
    "1b": Shape(2048, 8192, 16, 32, 8, 128_256),
    "8b": Shape(4096, 14_336, 32, 32, 8, 128_256),
}
_LOGIT_SPREAD = 3.0  # about a trained model's standard deviation
_BLOCK, _BLOCK_BYTES = 32, 18


def write_random_model(path: Path, shape: Shape) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_vocabulary(writer, shape.vocabulary)

    rng, width = np.random.default_rng(0), shape.width
    kv_width = width // shape.heads * shape.kv_heads
    block = {
        **{"attn_q": (width, width), "attn_output": (width, width)},
        **{"attn_k": (kv_width, width), "attn_v": (kv_width, width)},
        **{"ffn_gate": (shape.hidden, width), "ffn_up": (shape.hidden, width)},
        "ffn_down": (width, shape.hidden),
    }
    matrices = {
        f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in block.items()
    }
    matrices |= dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width))
    for name, (rows, columns) in matrices.items():
        spread = (_LOGIT_SPREAD if name == "output" else 1) / columns**0.5
        values = _random_blocks(rng, rows * columns // _BLOCK, spread).reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", values, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    norms = [f"blk.{n}.{part}_norm" for n in range(shape.layers) for part in ("attn", "ffn")]
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _random_blocks(rng: np.random.Generator, count: int, spread: float) -> np.ndarray:
    """Each is a half-float scale and 32 nibbles, whose own spread is 4.6."""
    blocks = rng.integers(256, size=(count, _BLOCK_BYTES), dtype=np.uint8)
    scales = rng.choice(np.array([-1, 1], np.float16), count) * np.float16(spread / 4.6)
    blocks[:, :2] = scales.view(np.uint8).reshape(count, 2)
    return blocks


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    texts = [*bytes_to_unicode().values(), "Ġw", "<|endoftext|>"]
    kinds = [gguf.TokenType.NORMAL] * size
    kinds[257] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(texts + [f"Ġw{n}" for n in range(len(texts), size)])
    writer.add_token_types(kinds)
    writer.add_token_merges(["Ġ w"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(257)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(f"usage: python -m benchmarks.random_model {{{','.join(SHAPES)}}} FILE")
    write_random_model(Path(sys.argv[2]), SHAPES[sys.argv[1]])
