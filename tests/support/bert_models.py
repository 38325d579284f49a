"""Real BERT models from the hub as F16 files, with the tensors that llama.cpp's converter keeps."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download

from tests.support.tiny_models import write_tensors
from tokenloom.models.convert.weights import load_float32

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The capital of France is Paris.",
    "Zürich, 東京 and 1234.56 €;\tit's  TRUE",
    "a",
    "A long day of weaving, and then another one. " * 30,
]


def write_bert(path, repo):
    config, vocabulary, weights = (
        Path(hf_hub_download(repo, name))
        for name in ("config.json", "vocab.txt", "model.safetensors")
    )
    config, writer = json.loads(config.read_text()), gguf.GGUFWriter(path, "bert")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if repo == EMBEDDER:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    _add_word_pieces(writer, vocabulary.read_text().removesuffix("\n").split("\n"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors = {}
    for name, stored in SafetensorsLocal(weights).tensors.items():
        name = name.removeprefix("bert.").replace("classifier", "classifier.out_proj")
        if not name.startswith(("pooler", "embeddings.position_ids")):
            name = names.get_name(name, (".weight", ".bias"))
            is_matrix = len(stored.shape) == 2 and not name.startswith(("position", "token_types"))
            tensors[name] = load_float32(stored).astype(np.float16 if is_matrix else np.float32)
    write_tensors(writer, tensors)
    return path


def _add_word_pieces(writer, pieces):
    is_control = [piece in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") for piece in pieces]
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    writer.add_token_list(
        [
            piece if control else piece[2:] if piece.startswith("##") else f"▁{piece}"
            for piece, control in zip(pieces, is_control, strict=True)
        ]
    )
    writer.add_token_types(
        [gguf.TokenType.CONTROL if control else gguf.TokenType.NORMAL for control in is_control]
    )
    writer.add_eos_token_id(pieces.index("[SEP]"))
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
