"""Having our kernels apply a model's adapters where they can, and llama.cpp elsewhere."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokenloom.protocol.errors import StartupError
from tokenloom.worker.adapter_flags import AdapterFlag
from tokenloom.worker.backend import Batch
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.kernels.lora import Factors, RowAdapters
from tokenloom.worker.llama.adapters import Adapters
from tokenloom.worker.llama.context import Context

log = logging.getLogger(__name__)

_DOWN, _UP = ".lora_a", ".lora_b"


def give_adapters(context: Context, adapters: Adapters, flags: Sequence[AdapterFlag]) -> bool:
    """Gives a context its adapters, and returns whether different ones can share a step."""
    context.adapters, model = adapters, context.model
    keeps_rows_in_order = context.shape.unified and not model.is_recurrent
    if model.kernels.extension and keeps_rows_in_order and not model.gpu_layers:
        files = {a.digest: _read(f.path) for a, f in zip(adapters.offered, flags, strict=True)}
        names = {name for factors in files.values() for name in factors or ["unreadable"]}
        if names <= model.in_our_layout - {"token_embd.weight"}:
            ours = RowAdapters(model.kernels.extension, files)
            _try_out(context, ours, next(iter(files)))
            if ours.reached_every_matrix:
                context.adapters = ours
                adapters.close()
    is_mixed = context.adapters is not adapters
    how = "which share steps" if is_mixed else "which take turns"
    log.info("adapters: %s, %s", ", ".join(flag.name for flag in flags), how)
    return is_mixed


def _read(path: Path) -> dict[str, Factors]:
    """Returns an adapter's factors by the name of their matrix, or none if it has experts'."""
    import gguf  # only now, because it costs a worker megabytes

    reader = gguf.GGUFReader(path)
    field, tensors = reader.fields.get("adapter.lora.alpha"), {t.name: t for t in reader.tensors}
    alpha, factors = field.contents() if field else 0, {}
    for name in (name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)):
        pair = tensors[name + _DOWN], tensors[name + _UP]
        a, b = (gguf.dequantize(each.data, each.tensor_type) for each in pair)
        if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            return {}
        factors[name] = Factors.of(a, b, alpha / len(a) if alpha else 1.0)
    return factors


def _try_out(context: Context, ours: RowAdapters, digest: str) -> None:
    """Decodes a few tokens, which shows how this architecture multiplies by each matrix."""
    batch, before = Batch(), context.adapters
    batch.add(0, 0, [0] * 5, outputs=2)
    batch.adapters[0] = ((digest, 1.0),)
    context.adapters = ours
    try:
        context.decode(batch)
    except DecodeError as error:
        raise StartupError(f"the model cannot decode with its adapters: {error}") from None
    finally:
        context.adapters = before
        context.memory.remove(0)
