"""Which sampler suits a context."""

from tokenloom.worker.llama.context import Context
from tokenloom.worker.sampling.native import NativeSampler
from tokenloom.worker.sampling.sampler import Sampler


def open_sampler(context: Context, vocabulary_size: int) -> Sampler:
    model = context.model
    if not model.kernels.extension:
        return Sampler(vocabulary_size)
    # After a decode on the CPU, ggml's threads are still spinning on the other cores.
    threads = context.shape.threads if model.gpu_layers == model.layers else 1
    return NativeSampler(vocabulary_size, model.kernels.extension.library, threads)
