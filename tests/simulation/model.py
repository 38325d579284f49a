"""A model whose logits depend on every token so far, and the answers that it must give."""

import zlib
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.support.fake_engine import TOKENIZER, VOCABULARY, FakeTokenizer
from tests.support.fake_memory import FakeMemory
from tokenloom.models.tokenizer import vocabulary_hash
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.adapter import FEATURES
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.shared_cells import SharedCells
from tokenloom.worker.cache.store import Store
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.errors import Unknown
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.scheduler import Scheduler

SLOTS, KV_TOKENS = 8, 120
_LOGITS = np.random.RandomState(0).randn(997, VOCABULARY).astype(np.float32)
_SAMPLER = Sampler(VOCABULARY)


class Release(NamedTuple):
    """One version of the model. Each number changes one thing about it."""

    weights: int = 0
    vocabulary: int = 0
    template: int = 0

    @property
    def tokenizer(self):
        return tokenizer_of(self.vocabulary)

    @property
    def opening(self):
        """What its chat template puts before a message."""
        return "<" * self.template

    def facts(self, age):
        return WorkerFacts(
            vocabulary_hash=vocabulary_hash(self.tokenizer.pieces),
            vocabulary=b"%d" % self.vocabulary,
            chat_template=self.opening or None,
            features=tuple(FEATURES),
            weights_hash=str(self.weights),
            age_seconds=age,
        )

    def logits(self, digests):
        return _LOGITS[[(digest + self.weights) % len(_LOGITS) for digest in digests]]


FIRST = Release()


@cache
def tokenizer_of(number):
    tokenizer, letters = FakeTokenizer(), TOKENIZER.letters
    tokenizer.letters = letters[number:] + letters[:number]
    tokenizer.pieces[: len(letters)] = map(str.encode, tokenizer.letters)
    tokenizer.adds_bos, tokenizer.bos_id = False, None
    return tokenizer


def vocabulary_of(number):
    tokenizer = tokenizer_of(number)
    return Vocabulary(tokenizer.pieces, tokenizer.control_ids, tokenizer.end_ids, False)


def tint_of(adapters):
    """What these adapters, each a digest and a scale, add to every row that the model reads."""
    return 1 + zlib.crc32(repr(sorted(adapters)).encode()) % 255 if adapters else 0


class Crash(Exception):
    pass


class Backend:
    """A request whose id begins with `poison-N` crashes it at position N, and `veto-N` fails it."""

    def __init__(self, release, mixes_adapters):
        self.memory = FakeMemory(KV_TOKENS)
        self.seconds = 0.0
        self.step_seconds, self.row_seconds = 0.01, 0.0
        self.is_failing = lambda: False
        self._release, self._mixes_adapters = release, mixes_adapters

    def decode(self, batch, meanwhile):
        self.seconds += self.step_seconds + self.row_seconds * len(batch.tokens)
        digests = list(map(self.memory.append, batch.slots, batch.positions, self._read(batch)))
        for slot, rid in batch.owners.items():
            kind, _, position = rid.partition("~")[0].partition("-")
            rows = zip(batch.slots, batch.positions, strict=True)
            if kind in ("poison", "veto") and (slot, int(position)) in rows:
                raise Crash if kind == "poison" else Unknown(-4, "vetoed")
        if self.is_failing():
            raise Unknown(-3, "the device is broken")
        meanwhile()
        return self._release.logits([digests[row] for row in batch.outputs])

    def _read(self, batch):
        rows = batch.tokens
        if batch.image:  # whose ids mean nothing to a model
            chunk, first = batch.image
            rows = chunk.embeddings[first : first + len(rows), 0].astype(int).tolist()
        if not batch.adapters:
            return rows
        tints = {slot: tint_of(batch.adapters.get(slot)) for slot in batch.owners}
        assert self._mixes_adapters or len(set(tints.values())) == 1, "adapters shared a step"
        return [(row + tints[slot]) % 256 for row, slot in zip(rows, batch.slots, strict=True)]


def new_engine(backend, adapters, takes_images, host_bytes):
    memory, events = backend.memory, CacheEvents()
    cache = SharedCells(
        memory, Store(events, host_bytes), events, KV_TOKENS, SLOTS, range(100, 104)
    )
    scheduler = Scheduler(cache, SLOTS, KV_TOKENS, batch_tokens=32)
    costs = CostModel(Speed(), pause_seconds=0.25, cells_per_row=1000)
    stepper = Stepper(backend, scheduler, costs, _SAMPLER, clock=lambda: backend.seconds)
    return Engine(stepper, RequestFactory(TOKENIZER, KV_TOKENS, 0, adapters, takes_images), events)


def expected_answer(release, prompt, options, index, tint):
    """Its tokens and text, worked out with no engine, cache or decoder."""
    digest, tokens, text = 0, [], ""
    for token in prompt:
        digest = zlib.crc32(bytes([(token + tint) % 256]), digest)
    while len(tokens) < options.max_new_tokens:
        (logits,) = release.logits([digest])
        token = _SAMPLER.sample(logits, options, options.seed + index, len(tokens))
        tokens.append(token)
        if token not in TOKENIZER.end_ids:
            text += release.tokenizer.letters[token]
        elif not options.ignore_eos:
            break
        if stop := next((stop for stop in options.stop or () if text.endswith(stop)), None):
            return tokens, text.removesuffix(stop)
        digest = zlib.crc32(bytes([(token + tint) % 256]), digest)
    return tokens, text
