"""Whether two greedy runs agree, up to the rounding that a batch's shape brings."""

from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context

NEAR_TIE = 1e-3


def assert_same_greedy(model_path, prompt_ids, one, other):
    """They may part only where the model puts their two tokens within `NEAR_TIE`."""
    if one == other:
        return
    fork = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    assert fork is not None, "one run merely stops earlier"
    model = Model(model_path, None)
    context = open_context(model, WorkerConfig(kv_tokens=2048, batch_tokens=2048))
    batch = Batch()
    batch.add(0, 0, prompt_ids + one[:fork], outputs=1)
    logits = context.decode(batch)[0]
    gap = abs(float(logits[one[fork]] - logits[other[fork]]))
    context.close()
    model.close()
    assert gap <= NEAR_TIE, f"the runs part at token {fork}, where the logits differ by {gap}"
