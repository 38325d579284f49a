"""The real engine over a model that is only a hash of each slot's tokens."""

import numpy as np

from tests.support.driver import Driver
from tests.support.fake_memory import FakeMemory
from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.cache.base import KvCache
from tokenloom.worker.cache.checkpoints import Checkpoints
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.shared_cells import SharedCells
from tokenloom.worker.cache.store import Store
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.errors import NoKvCacheSlot
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.speculation.speculator import Speculator

VOCABULARY = 50


class FakeTokenizer(Tokenizer):
    """One character a token, then two end tokens."""

    def __init__(self):
        self.letters = 'abcdefghijklmnopqrstuvwxyz0123456789 {}[]":,<>/-'
        self.pieces = [letter.encode() for letter in self.letters] + [b"<eos>", b"<eot>"]
        self.control_ids = self.end_ids = [48, 49]

    def encode(self, text, parse_control=False):
        return [self.letters.index(letter) for letter in text if letter in self.letters]


TOKENIZER = FakeTokenizer()


class FakeBackend:
    def __init__(self, memory):
        self.memory = memory
        self.fail_with = None
        self.batches = []

    def decode(self, batch, meanwhile):
        if self.memory.used + len(batch.tokens) > self.memory.capacity:
            raise NoKvCacheSlot
        self.batches.append(batch)
        rows, outputs = [], set(batch.outputs)
        for row, (slot, token) in enumerate(zip(batch.slots, batch.tokens, strict=True)):
            digest = self.memory.append(slot, batch.positions[row], token)
            if row in outputs:
                rows.append(np.random.default_rng(digest).normal(size=VOCABULARY))
        if self.fail_with:  # after writing, as llama.cpp may
            error, self.fail_with = self.fail_with, None
            raise error
        meanwhile()
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)


class Rig(Driver):
    def __init__(
        self,
        kv_tokens=1024,
        real_cells=None,
        slots=8,
        cache="none",
        host_bytes=1 << 20,
        disk=None,
        spare_ids=20,
        proposer=None,
        draft_tokens=4,
    ):
        self.memory = FakeMemory(real_cells or kv_tokens, can_cut=cache != "checkpoints")
        self.backend, self.events = FakeBackend(self.memory), CacheEvents()
        self.store = Store(self.events, host_bytes, disk)
        parts, spare = (self.memory, self.store, self.events), range(100, 100 + spare_ids)
        self.cache = {
            "none": KvCache(self.memory),
            "cells": SharedCells(*parts, kv_tokens, slots, spare),
            "checkpoints": Checkpoints(*parts),
        }[cache]
        self.scheduler = Scheduler(self.cache, slots, kv_tokens, batch_tokens=64, scored_rows=10)
        self.speculator = proposer and Speculator(proposer, Speed(), draft_tokens)
        costs = CostModel(Speed(), pause_seconds=3600, cells_per_row=1e9)
        self.stepper = Stepper(
            self.backend, self.scheduler, costs, Sampler(VOCABULARY), self.speculator
        )
        super().__init__(Engine(self.stepper, RequestFactory(TOKENIZER, kv_tokens, 0), self.events))
