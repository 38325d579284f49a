"""A model whose logits depend on every token so far, and the answers that it must give."""

import zlib

import numpy as np

from tests.support.fake_engine import TOKENIZER, VOCABULARY
from tests.support.fake_memory import FakeMemory
from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.shared_cells import SharedCells
from tokenloom.worker.cache.store import Store
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.scheduler import Scheduler

SLOTS, KV_TOKENS = 8, 120
_LOGITS = np.random.RandomState(0).randn(997, VOCABULARY).astype(np.float32)
_SAMPLER = Sampler(VOCABULARY)


class _Backend:
    def __init__(self, memory):
        self._memory = memory

    def decode(self, batch, meanwhile):
        digests = list(map(self._memory.append, batch.slots, batch.positions, batch.tokens))
        meanwhile()
        return _LOGITS[[digests[row] % len(_LOGITS) for row in batch.outputs]]


def new_engine():
    memory, events = FakeMemory(KV_TOKENS), CacheEvents()
    cache = SharedCells(memory, Store(events, 2000), events, KV_TOKENS, SLOTS, range(100, 104))
    scheduler = Scheduler(cache, SLOTS, KV_TOKENS, batch_tokens=32)
    ticks = iter(range(1 << 62))  # so that every step takes 10 ms
    costs = CostModel(Speed(), pause_seconds=0.25, cells_per_row=1000)
    stepper = Stepper(_Backend(memory), scheduler, costs, _SAMPLER, clock=lambda: next(ticks) / 100)
    return Engine(stepper, RequestFactory(TOKENIZER, KV_TOKENS, 0), events), memory


def expected_answer(prompt, options, index):
    """Its tokens and text, worked out with no engine, cache or decoder."""
    digest, tokens, text = 0, [], ""
    for token in prompt:
        digest = zlib.crc32(bytes([token]), digest)
    while len(tokens) < options.max_new_tokens:
        token = _SAMPLER.sample(
            _LOGITS[digest % len(_LOGITS)], options, options.seed + index, len(tokens)
        )
        tokens.append(token)
        if token in TOKENIZER.end_ids:
            break
        text += TOKENIZER.letters[token]
        if stop := next((stop for stop in options.stop or () if text.endswith(stop)), None):
            return tokens, text.removesuffix(stop)
        digest = zlib.crc32(bytes([token]), digest)
    return tokens, text
