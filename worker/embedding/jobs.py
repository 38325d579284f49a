"""A request for vectors on the worker, and which inputs of all such requests go into a step."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.options import EmbeddingOptions
from tokenloom.protocol.validation import check_in_vocabulary
from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.runtime.tenants import Tenant, Usage
from tokenloom.worker.backend import Vectors

_INT16_PEAK = 32_760  # to which llama-server's norm 0 scales the largest value


class Job:
    """Some inputs, of which the first `done` have their vectors."""

    def __init__(self, message: EmbedRequest, vocabulary_size: int, context: int) -> None:
        """Raises `InvalidRequest` for anything that would make llama.cpp abort."""
        self.rid, self.options, self.lengths = message.rid, message.options, message.lengths
        self.tenant = Tenant(*message.tenant)
        self.done = 0
        self.vectors: list[bytes] = []
        self._starts = [0, *accumulate(self.lengths)]
        if len(message.tokens) != self._starts[-1] * TOKEN_BYTES or max(self.lengths) > context:
            raise InvalidRequest(f"the lengths must add up to the tokens, each {context} at most")
        self._tokens = memoryview(message.tokens).cast("i")
        check_in_vocabulary("an input", self._tokens, vocabulary_size)

    @property
    def tokens_left(self) -> int:
        """How many tokens its unfinished inputs have."""
        return self._starts[-1] - self._starts[self.done]

    def next_tokens(self, count: int) -> memoryview:
        """Returns the tokens of its next `count` inputs."""
        return self._tokens[self._starts[self.done] : self._starts[self.done + count]]


def pack_step(jobs: Iterable[Job], usage: Usage, tokens: int, inputs: int) -> dict[Job, int]:
    """Returns how many inputs of each job make up a step of about `tokens` tokens.

    The lightest tenant goes first. Its oldest job has an input in every step, so that it cannot
    starve, and then its shortest go first, so that a query does not wait for a whole corpus.
    """
    by_tenant: dict[Tenant, list[Job]] = {}
    for job in jobs:
        by_tenant.setdefault(job.tenant, []).append(job)
    counts: dict[Job, int] = {}
    for tenant in sorted(by_tenant, key=usage.rank):
        own = by_tenant[tenant]
        shortest = sorted(own, key=lambda job: job.tokens_left)
        for job, most in [(own[0], 1), *((each, inputs) for each in shortest)]:
            first = job.done + counts.get(job, 0)
            for length in job.lengths[first : first + most]:
                if not inputs or (counts and length > tokens):
                    break
                counts[job] = counts.get(job, 0) + 1
                tokens, inputs = max(tokens - length, 0), inputs - 1
    return counts


def shaped(vectors: Vectors, options: EmbeddingOptions) -> Vectors:
    """Cuts vectors to the dimensions that were asked for, and then scales them."""
    vectors, norm = vectors[:, : options.dimensions], options.normalize
    if norm is False:
        return vectors
    if norm is True:
        sizes = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    elif norm:
        sizes = np.linalg.norm(vectors.astype(np.float64), norm, axis=1).astype(np.float32)
    else:
        sizes = np.abs(vectors).max(axis=1) / _INT16_PEAK
    scaled: Vectors = vectors / np.maximum(sizes, np.finfo(np.float32).tiny)[:, None]
    return scaled
