"""The real engine over a model that is only a hash of each slot's tokens."""

from collections import defaultdict

import numpy as np

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.worker.engine import Engine
from tokenloom.worker.errors import NoKvCacheSlot
from tokenloom.worker.intake import Intake
from tokenloom.worker.scheduler import Scheduler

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
    def __init__(self, cells):
        self.cells = cells
        self.slots = defaultdict(list)
        self.fail_with = None
        self.batches = []

    def decode(self, batch):
        if self.fail_with:
            error, self.fail_with = self.fail_with, None
            raise error
        if sum(map(len, self.slots.values())) + len(batch.tokens) > self.cells:
            raise NoKvCacheSlot
        self.batches.append(batch)
        rows = []
        for row, (slot, token) in enumerate(zip(batch.slots, batch.tokens, strict=True)):
            assert batch.positions[row] == len(self.slots[slot])
            self.slots[slot].append(token)
            if row in batch.outputs:
                rows.append(np.random.default_rng(self.slots[slot]).normal(size=VOCABULARY))
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def wipe(self, slot):
        self.slots.pop(slot, None)


def generate_message(rid, prompt=(1, 2, 3), fields=None, **sampling):
    return TokenizedGenerateReqInput(
        rid=rid,
        input_ids=list(prompt),
        sampling_params=SamplingParams(**{"ignore_eos": True, "max_new_tokens": 8, **sampling}),
        **{"stream": True, **(fields or {})},
    )


class Rig:
    def __init__(self, kv_tokens=1024, real_cells=None, slots=8):
        self.backend = FakeBackend(real_cells or kv_tokens)
        self.scheduler = Scheduler(slots, kv_tokens, batch_tokens=64, scored_rows=10)
        self.engine = Engine(self.backend, self.scheduler, Intake(TOKENIZER, kv_tokens, 0))
        self.rows = defaultdict(list)

    def add(self, rid, *arguments, **options):
        self.engine.add(rid, generate_message(rid, *arguments, **options))
        return self

    def step(self):
        self.engine.step()
        frame = self.engine.take_frame()
        for row in frame.outputs() if frame else ():
            self.rows[row.rid].append(row)
        return frame

    def run(self):
        self.step()
        while self.engine.has_work or self.engine.awaits_grammar:
            self.step()
        return self

    def tokens(self, rid):
        return [token for row in self.rows[rid] for token in row.output_ids]

    def text(self, rid):
        return b"".join(TOKENIZER.pieces[token] for token in self.tokens(rid)).decode()

    def finish(self, rid):
        (details,) = [row.finish_details for row in self.rows[rid] if row.finish_reason]
        return details
