"""Small models with seeded random weights, which llama.cpp runs like any other."""

import json

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
WIDTH, HEADS, KV_HEADS, HIDDEN, LAYERS = 64, 4, 2, 128, 2
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def _added(texts, first_id):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": first_id + i, "content": text, "special": True, **flags}
        for i, text in enumerate(texts)
    ]


def byte_level_tokenizer():
    """Token n is byte n. Then come one merge and the control tokens."""
    characters = bytes_to_unicode()
    vocab = {characters[byte]: byte for byte in range(256)} | {"Ġa": 256}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition = {
        "added_tokens": _added(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], 257),
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["Ġ a"]},
    }
    return definition, {"eos_token": "<|endoftext|>", "chat_template": CHATML}


def sentencepiece_tokenizer():
    words = ["▁Good", "▁morning", "▁a"]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    letters = sorted(set("".join(words) + "[]"))
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    texts += [left + right for left, right in merges]
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    definition = {
        "added_tokens": _added(texts[:3], 0),
        "pre_tokenizer": space,
        "decoder": space,
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: token for token, text in enumerate(texts)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    return definition, config | {"chat_template": template}


def write_safetensors(path, tensors):
    header, offset = {}, 0
    for name, values in tensors.items():
        span = [offset, offset := offset + values.nbytes]
        kind = {"float32": "F32", "float16": "F16"}[values.dtype.name]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_llama_folder(folder, tokenizer=byte_level_tokenizer, sharded=False, **config):
    """A Hugging Face folder. The embedding is padded beyond the tokenizer, as many are."""
    folder.mkdir(parents=True, exist_ok=True)
    definition, tokenizer_config = tokenizer()
    size = 288
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": size,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        **config,
    }
    kv_width = WIDTH // HEADS * KV_HEADS
    shapes = {"model.embed_tokens": (size, WIDTH), "model.norm": (WIDTH,), "lm_head": (size, WIDTH)}
    for layer in range(LAYERS):
        block = {
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
            "self_attn.q_proj": (WIDTH, WIDTH),
            "self_attn.k_proj": (kv_width, WIDTH),
            "self_attn.v_proj": (kv_width, WIDTH),
            "self_attn.o_proj": (WIDTH, WIDTH),
            "mlp.gate_proj": (HIDDEN, WIDTH),
            "mlp.up_proj": (HIDDEN, WIDTH),
            "mlp.down_proj": (WIDTH, HIDDEN),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    tensors = {f"{name}.weight": values for name, values in random_tensors(shapes).items()}
    files = {"config": config, "tokenizer": definition, "tokenizer_config": tokenizer_config}
    if sharded:
        shard_of = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
        files["model.safetensors.index"] = {"metadata": {}, "weight_map": shard_of}
    else:
        shard_of = dict.fromkeys(tensors, "model.safetensors")
    for shard in set(shard_of.values()):
        write_safetensors(
            folder / shard, {n: t for n, t in tensors.items() if shard_of[n] == shard}
        )
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def random_tensors(shapes):
    rng = np.random.RandomState(0)  # the one generator whose stream NumPy never changes
    return {
        name: (rng.randn(*shape) * 0.2 + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }


def _attention_block(qk_norm):
    head = WIDTH // HEADS
    return {
        "attn_norm.weight": (WIDTH,),
        "attn_q.weight": (WIDTH, WIDTH),
        "attn_k.weight": (head * KV_HEADS, WIDTH),
        "attn_v.weight": (head * KV_HEADS, WIDTH),
        "attn_output.weight": (WIDTH, WIDTH),
        **({"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)} if qk_norm else {}),
    }


_FEED_FORWARD = {
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (HIDDEN, WIDTH),
    "ffn_up.weight": (HIDDEN, WIDTH),
    "ffn_down.weight": (WIDTH, HIDDEN),
}
_MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (4 + 2 * 16, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 4),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
_SSM_KEYS = {"conv_kernel": 4, "inner_size": 2 * WIDTH, "state_size": 16, "time_step_rank": 4}
_SHORT_CONVOLUTION = {
    "attn_norm.weight": (WIDTH,),
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}
_GEMMA_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
_EXPERTS = {
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate_inp.weight": (2, WIDTH),
    "ffn_gate_exps.weight": (2, HIDDEN, WIDTH),
    "ffn_up_exps.weight": (2, HIDDEN, WIDTH),
    "ffn_down_exps.weight": (2, WIDTH, HIDDEN),
}
_NEXT_TOKEN = {
    "nextn.eh_proj.weight": (WIDTH, 2 * WIDTH),
    **{f"nextn.{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head_norm")},
}
_LATENT_ATTENTION = {
    "attn_norm.weight": (WIDTH,),
    "attn_q.weight": (HEADS * 24, WIDTH),
    "attn_kv_a_mqa.weight": (32 + 8, WIDTH),
    "attn_kv_a_norm.weight": (32,),
    "attn_k_b.weight": (HEADS, 32, 16),
    "attn_v_b.weight": (HEADS, 16, 32),
    "attn_output.weight": (WIDTH, HEADS * 16),
}
_LATENT_KEYS = {
    **{"head_count_kv": 1, "q_lora_rank": 0, "kv_lora_rank": 32},
    **{"key_length": 32 + 8, "value_length": 32, "key_length_mla": 24, "value_length_mla": 16},
}
_EAGLE_ATTENTION = {
    name: (shape[0], 2 * WIDTH) if name[5] in "qkv" else shape
    for name, shape in _attention_block(False).items()
} | {"attn_norm_2.weight": (WIDTH,)}

# Each architecture's blocks, and its keys beyond the usual ones.
ARCHITECTURES = {
    "llama": ([_attention_block(False) | _FEED_FORWARD] * 2, {}),
    "gemma3": (  # sliding window
        [_attention_block(True) | _FEED_FORWARD | _GEMMA_NORMS] * 6,
        {"attention.sliding_window": 16},
    ),
    "qwen3": ([_attention_block(True) | _FEED_FORWARD] * 2, {}),
    "qwen2vl": (  # M-RoPE
        [_attention_block(False) | _FEED_FORWARD] * 2,
        {"rope.dimension_sections": [2, 3, 3, 0], "rope.freq_base": 100.0},
    ),
    "mamba": ([_MAMBA] * 2, {f"ssm.{key}": value for key, value in _SSM_KEYS.items()}),
    "lfm2": (  # hybrid
        [_SHORT_CONVOLUTION | _FEED_FORWARD, _attention_block(True) | _FEED_FORWARD],
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS]},
    ),
    "deepseek2": (  # MLA
        [_LATENT_ATTENTION | _FEED_FORWARD] * 2,
        {f"attention.{key}": value for key, value in _LATENT_KEYS.items()}
        | {"rope.dimension_count": 8, "leading_dense_block_count": 2}
        | {"expert_feed_forward_length": HIDDEN, "expert_shared_count": 0},
    ),
    "mellum": (  # its last block is for MTP
        [_attention_block(True) | _EXPERTS, _attention_block(True) | _EXPERTS | _NEXT_TOKEN],
        {
            "expert_count": 2,
            "expert_used_count": 1,
            "expert_feed_forward_length": HIDDEN,
            "nextn_predict_layers": 1,
        },
    ),
    "eagle3": (  # a head for "llama"
        [_EAGLE_ATTENTION | _FEED_FORWARD],
        {"target_layers": [0, 1, 0], "target_hidden_size": WIDTH, "norm_before_residual": True},
    ),
}


def write_gguf(
    path, architecture, keys=None, edit=None, controls=(), metadata=None, **writer_options
):
    """`edit` may change the tensors before they are written. `controls` get ids from 260 on."""
    blocks, own_keys = ARCHITECTURES[architecture]
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    usual = {
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": len(blocks),
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (usual | own_keys | (keys or {})).items():
        adders.get(type(value), writer.add_bool)(f"{architecture}.{key}", value)

    definition, _ = byte_level_tokenizer()
    texts = [*definition["model"]["vocab"], *(t["content"] for t in definition["added_tokens"])]
    texts += controls
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("falcon")  # one that llama.cpp runs through std::regex
    writer.add_token_list(texts)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * (len(texts) - 257)
    )
    writer.add_token_merges(definition["model"]["merges"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(257)
    adders[str] = writer.add_string
    for key, value in ({"tokenizer.chat_template": CHATML} | (metadata or {})).items():
        adders[type(value)](key, value)

    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (len(texts), WIDTH))
    shapes[f"{final_norm}.weight"] = (WIDTH,)
    for layer, block in enumerate(blocks):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    if architecture == "eagle3":
        shapes["fc.weight"] = (WIDTH, 3 * WIDTH)
    tensors = random_tensors(shapes)
    if edit:
        edit(tensors)
    write_tensors(writer, {n: -np.abs(t) if n.endswith("ssm_a") else t for n, t in tensors.items()})
    return path


def write_tensors(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def to_halves(tensors):
    """An `edit` after which our kernels take the matrices."""
    for name, values in tensors.items():
        if values.ndim == 2 and "conv." not in name and not name.endswith("ssm_a"):
            tensors[name] = values.astype(np.float16)


REFERENCE_FOLDERS = {
    "llama3-rope-sharded": {"rope_scaling": LLAMA3_ROPE, "sharded": True},
    "linear-rope-sentencepiece": {
        "rope_scaling": {"type": "linear", "factor": 2.0},
        "tokenizer": sentencepiece_tokenizer,
    },
}
