"""Which sampler suits a context."""

from tokenloom.worker.llama.context import Context
from tokenloom.worker.sampling.native import NativeSampler
from tokenloom.worker.sampling.sampler import Sampler


def open_sampler(context: Context, vocabulary_size: int) -> Sampler:
    """Returns the native sampler if our kernels are in use, and otherwise the NumPy one."""
    model = context.model
    if not model.kernels.extension:
        return Sampler(vocabulary_size)
    # After a decode on the CPU, ggml's threads are still spinning on the other cores.
    threads = 1 if model.uses_cpu else context.shape.threads
    return NativeSampler(vocabulary_size, model.kernels.extension.library, threads)
