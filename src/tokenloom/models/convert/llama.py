"""Writing the GGUF file. Memory holds one tensor at a time, so any size of model converts."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf.utility import LocalTensor
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from tokenloom.models.convert.config import LlamaConfig
from tokenloom.models.convert.vocabulary import write_vocabulary
from tokenloom.models.convert.weights import list_tensors, load_float32
from tokenloom.models.hf_folder import TokenizerFiles
from tokenloom.protocol.errors import StartupError

DEFAULT_QUANT = "Q8_0"
_FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}


@dataclass(frozen=True)
class _Tensor:
    name: str
    source: LocalTensor
    type: TensorType

    @property
    def size(self) -> int:
        """The bytes that the tensor takes once it is converted."""
        return math.prod(gguf.quant_shape_to_byte_shape(self.source.shape, self.type))


def check_quant(quant: str | None) -> str:
    """Returns the quantisation in capitals, or the default, and refuses one we cannot write."""
    name = (quant or DEFAULT_QUANT).upper()
    if name not in _FILE_TYPES:
        raise StartupError(
            f"a safetensors model converts to {', '.join(_FILE_TYPES)}, not {quant}; "
            "for other types use a GGUF repo"
        )
    return name


def check_convertible(folder: Path) -> None:
    """Raises `StartupError` if the model's config or tokenizer cannot be converted.

    It needs no weights, so it can fail before gigabytes of them are downloaded.
    """
    LlamaConfig.read(folder)
    write_vocabulary(TokenizerFiles(folder), gguf.GGUFWriter(None, "llama"))


def convert(folder: Path, target: Path, quant: str, model_name: str) -> None:
    """Writes the safetensors model in `folder` to `target` as GGUF, showing a progress bar."""
    config = LlamaConfig.read(folder)
    tensors = _plan(folder, config, quant)
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(model_name)
    writer.add_file_type(_FILE_TYPES[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    config.write(writer)
    write_vocabulary(TokenizerFiles(folder), writer)

    float32 = np.dtype(np.float32)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.source.shape, float32, tensor.size, tensor.type)
    divisors = config.rope_divisors()
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, float32, divisors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in track(tensors, f"Converting to {quant}", console=Console(stderr=True)):
            writer.write_tensor_data(gguf.quantize(_values(tensor, config), tensor.type))
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()


def _plan(folder: Path, config: LlamaConfig, quant: str) -> list[_Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = []
    for source_name, source in list_tensors(folder).items():
        tied = source_name == "lm_head.weight" and config.tie_word_embeddings
        if tied or source_name.endswith("rotary_emb.inv_freq"):
            continue
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise StartupError(f"{source_name!r} is not a Llama tensor; use a GGUF of this model")
        tensors.append(_Tensor(name, source, _tensor_type(name, source.shape, quant)))
    return tensors


def _tensor_type(name: str, shape: tuple[int, ...], quant: str) -> TensorType:
    if len(shape) == 1:
        return TensorType.F32
    wanted = TensorType[quant]
    if wanted == TensorType.Q4_0 and name in ("token_embd.weight", "output.weight"):
        wanted = TensorType.Q8_0  # four bits cost the most quality here
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if shape[-1] % block_size == 0 else TensorType.F16


def _values(tensor: _Tensor, config: LlamaConfig) -> NDArray[np.float32]:
    values = load_float32(tensor.source)
    if ".attn_q." in tensor.name or ".attn_k." in tensor.name:
        # transformers rotates a head's two halves against each other; llama.cpp, neighbours.
        halves = np.arange(len(values)).reshape(-1, 2, config.head_size // 2)
        return values[halves.transpose(0, 2, 1).ravel()]
    return values
