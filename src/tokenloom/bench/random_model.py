"""Writing Q4_0 models with random weights. With `ignore_eos`, speed does not depend on them."""

import math
from functools import cache
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode


class Shape(NamedTuple):
    """The architecture and dimensions of a random model."""

    width: int
    hidden: int  # of one expert, if there are experts
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    architecture: Literal["llama", "gemma3", "qwen35", "qwen3moe"] = "llama"
    head_width: int = 0  # if it is not width / heads
    context: int = 8192
    window: int = 0  # of gemma3's five layers in six
    state_heads: int = 0  # of qwen35's three layers in four
    experts: int = 0


_LOGIT_SPREAD = 3.0  # about a trained model's standard deviation
_BLOCK, _BLOCK_BYTES = 32, 18
_POOL_BLOCKS = 262_147  # a prime above any vocabulary's size, so no two tokens' rows are alike
_STATE_WIDTH, _HEADS_PER_GROUP, _CONVOLUTION = 128, 3, 4
_EXPERTS_USED = 8
_UNQUANTISED = ("ffn_gate_inp.weight", "ssm_conv1d.weight")

Sizes = dict[str, tuple[int, ...]]


def write_random_model(path: Path, shape: Shape) -> Path:
    """Writes a model as fast as the disk takes it: its matrices repeat a pool of random blocks."""
    shape = shape._replace(head_width=shape.head_width or shape.width // shape.heads)
    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_settings(writer, shape)
    _add_vocabulary(writer, shape.vocabulary)
    sizes: Sizes = {"output_norm.weight": (shape.width,)}
    sizes |= dict.fromkeys(("token_embd.weight", "output.weight"), (shape.vocabulary, shape.width))
    for layer in range(shape.layers):
        sizes |= {f"blk.{layer}.{name}": size for name, size in _block(shape, layer).items()}
    quantised = {n for n, size in sizes.items() if len(size) > 1 and not n.endswith(_UNQUANTISED)}
    for name, size in sizes.items():
        count, kind = math.prod(size), gguf.GGMLQuantizationType
        if name in quantised:
            length = count // _BLOCK * _BLOCK_BYTES
            writer.add_tensor_info(name, size, np.dtype(np.float32), length, kind.Q4_0)
        else:
            writer.add_tensor_info(name, size, np.dtype(np.float32), 4 * count)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(0)
    with path.open("ab") as file:
        for name, size in sizes.items():
            file.write(bytes(-file.tell() % writer.data_alignment))
            spread = (_LOGIT_SPREAD if name == "output.weight" else 1) / size[-1] ** 0.5
            if name in quantised:
                _write_blocks(file, math.prod(size) // _BLOCK, spread, rng)
            elif len(size) > 1:
                file.write(rng.normal(0, spread, size).astype(np.float32).data)
            else:
                file.write(np.full(size, -1 if name.endswith("ssm_a") else 1, np.float32).data)
        file.write(bytes(-file.tell() % writer.data_alignment))
    return path


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(_EXPERTS_USED)
        writer.add_expert_feed_forward_length(shape.hidden)
    if shape.state_heads:
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(_CONVOLUTION)
        writer.add_ssm_state_size(_STATE_WIDTH)
        writer.add_ssm_inner_size(_STATE_WIDTH * shape.state_heads)
        writer.add_ssm_time_step_rank(shape.state_heads)
        writer.add_ssm_group_count(shape.state_heads // _HEADS_PER_GROUP)


def _block(shape: Shape, layer: int) -> Sizes:
    width, hidden = shape.width, shape.hidden
    norms = {
        "gemma3": ("attn", "ffn", "post_attention", "post_ffw"),
        "qwen35": ("attn", "post_attention"),
    }.get(shape.architecture, ("attn", "ffn"))
    sizes: Sizes = {f"{name}_norm.weight": (width,) for name in norms}
    sizes |= _recurrence(shape) if shape.state_heads and layer % 4 < 3 else _attention(shape)
    matrices = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    if not shape.experts:
        return sizes | {f"ffn_{name}.weight": size for name, size in matrices.items()}
    sizes["ffn_gate_inp.weight"] = (shape.experts, width)
    return sizes | {f"ffn_{n}_exps.weight": (shape.experts, *size) for n, size in matrices.items()}


def _attention(shape: Shape) -> Sizes:
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    gates = queries if shape.architecture == "qwen35" else 0
    sizes: Sizes = {
        "attn_q.weight": (queries + gates, shape.width),
        "attn_k.weight": (keys, shape.width),
        "attn_v.weight": (keys, shape.width),
        "attn_output.weight": (shape.width, queries),
    }
    if shape.architecture != "llama":
        sizes |= dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (shape.head_width,))
    return sizes


def _recurrence(shape: Shape) -> Sizes:
    heads, values = shape.state_heads, shape.state_heads * _STATE_WIDTH
    channels = values + 2 * values // _HEADS_PER_GROUP
    return {
        "attn_qkv.weight": (channels, shape.width),
        "attn_gate.weight": (values, shape.width),
        "ssm_conv1d.weight": (channels, _CONVOLUTION),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_alpha.weight": (heads, shape.width),
        "ssm_beta.weight": (heads, shape.width),
        "ssm_norm.weight": (_STATE_WIDTH,),
        "ssm_out.weight": (shape.width, values),
    }


def _write_blocks(file: BinaryIO, count: int, spread: float, rng: np.random.Generator) -> None:
    start = int(rng.integers(_POOL_BLOCKS))
    while count:
        blocks = _pool(spread)[start : start + count]
        file.write(blocks.data)
        start, count = 0, count - len(blocks)


@cache
def _pool(spread: float) -> np.ndarray:
    """Returns random Q4_0 blocks whose weights have about the standard deviation `spread`.

    Each is a half-float scale and 32 nibbles, whose own spread is 4.6.
    """
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(_POOL_BLOCKS, _BLOCK_BYTES), dtype=np.uint8)
    scales = rng.choice(np.array([-1, 1], np.float16), _POOL_BLOCKS) * np.float16(spread / 4.6)
    blocks[:, :2] = scales.view(np.uint8).reshape(-1, 2)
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
