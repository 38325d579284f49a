"""Having our kernels apply a model's adapters where they can, and llama.cpp elsewhere."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenloom.protocol.errors import StartupError
from tokenloom.worker.adapter_flags import AdapterFlag
from tokenloom.worker.backend import Batch
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.kernels.lora import Factors, RowAdapters
from tokenloom.worker.llama.adapters import Adapters
from tokenloom.worker.llama.context import Context
from tokenloom.worker.sampling.sampler import Logits

log = logging.getLogger(__name__)

_DOWN, _UP = ".lora_a", ".lora_b"
# The two may differ by this much of the logits, since rounding activations to bytes amplifies any
# difference, or by this much of what the adapter changes.
_ROUNDING, _OF_EFFECT = 0.15, 0.3


def give_adapters(context: Context, adapters: Adapters, flags: Sequence[AdapterFlag]) -> bool:
    """Gives a context its adapters, and returns whether different ones can share a step."""
    context.adapters, model = adapters, context.model
    keeps_rows_in_order = context.shape.unified and not model.is_recurrent
    if model.kernels.extension and keeps_rows_in_order and not model.gpu_layers:
        files = {a.digest: _read(f.path) for a, f in zip(adapters.offered, flags, strict=True)}
        names = {name for factors in files.values() for name in factors or ["unreadable"]}
        if names <= model.in_our_layout - {"token_embd.weight"}:
            ours = RowAdapters(model.kernels.extension, files)
            if _agree(context, adapters, ours):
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


def _agree(context: Context, theirs: Adapters, ours: RowAdapters) -> bool:
    """Says whether our kernels give llama.cpp's logits, as they should for any architecture."""
    digests = [each.digest for each in theirs.offered]
    expected = [_logits(context, theirs, digest) for digest in digests]
    plain = _logits(context, theirs, None)  # which leaves llama.cpp with no adapter
    for digest, wanted in zip(digests, expected, strict=True):
        allowed = max(_ROUNDING * wanted.std(), _OF_EFFECT * (wanted - plain).std())
        if not (_logits(context, ours, digest) - wanted).std() <= allowed:
            return False
    return True


def _logits(context: Context, way: Adapters | RowAdapters, digest: str | None) -> Logits:
    batch, before = Batch(), context.adapters
    for slot in range(min(2, context.shape.slots)):
        batch.add(slot, 0, [context.vocabulary_size // n for n in (7 + slot, 5, 3)], outputs=1)
        batch.adapters[slot] = ((digest, 1.0),) if digest else ()
    context.adapters = way
    try:
        return np.array(context.decode(batch))
    except DecodeError as error:
        raise StartupError(f"the model cannot decode with its adapters: {error}") from None
    finally:
        context.adapters = before
        for slot in batch.adapters:
            context.memory.remove(slot)
