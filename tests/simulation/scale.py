"""What transfers gain in a large cluster, simulated with the costs of a real worker here.

python -m tests.simulation.scale [MODEL] [--workers N] [--seconds S] [--gigabits G]

The router, the engines, the caches and the transfers are the product's. The model and the network
are only the time that they would take.
"""

import gc
import logging
import random
import time
from collections import Counter
from copy import copy
from functools import partial
from typing import NamedTuple

import cyclopts
import numpy as np

from tests.simulation.equipment import Equipment
from tests.simulation.model import FIRST
from tests.simulation.network import Clock
from tests.simulation.nodes import Client, Detokenizer, Router, Worker
from tests.simulation.peers import PeerLinks
from tests.simulation.world import World
from tests.support.driver import real_engine
from tests.support.fake_engine import TOKENIZER, VOCABULARY
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.client_wire import Accepted, Chunk, Generate, TokenPrompt
from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.runtime.prefix_tree import PrefixTree, pack
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.shared_cells import SharedCells
from tokenloom.worker.cache.store import Store
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.sampling.sampler import Sampler
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.scheduler import Scheduler

_SLOTS, _KV_TOKENS, _HOST_BYTES = 32, 16_384, 4 << 30
_USERS_PER_WORKER, _THINKING_SECONDS = 6, 3.0
_SYSTEMS, _SYSTEM, _TURNS, _QUESTION, _ANSWER = 40, 1500, 6, 100, 48  # the lengths in tokens
_FRAME_GAP_SECONDS = 0.04


class Costs(NamedTuple):
    speed: Speed
    cell_bytes: int
    copy_seconds: float  # for a cell, to the host or from it
    link_bytes_per_second: float


def measure(model, link_bytes_per_second):
    """Times a real engine on one thread, at the contexts that the workload has."""
    driver = real_engine(model, kv_tokens=4096, max_seqs=16, speculate="off")
    prompt, memory = random.Random(0).choices(range(300, 20_000), k=1800), driver.context.memory

    def seconds(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def step_seconds(streams):
        for n in range(streams):
            driver.add(f"{streams}-{n}", [*prompt, n], max_new_tokens=48)
        return seconds(driver.run) / 48

    driver.add("prompt", prompt, max_new_tokens=8)
    prefill = seconds(lambda: [driver.step() for _ in range(4)]) / len(prompt)
    state = memory.save(0)
    copying = seconds(lambda: memory.load(1, memory.save(0), len(prompt))) / 2 / len(prompt)
    memory.remove(1)
    driver.run()
    one, eight = step_seconds(1), step_seconds(8)
    speed = Speed(one - (eight - one) / 7, (eight - one) / 7, prefill)
    return Costs(speed, len(state) // len(prompt), copying, link_bytes_per_second)


class _Device:
    """A model and its memory, of which only the time is left. A cell's state is one byte."""

    def __init__(self, costs):
        self.seconds, self._costs, self._cells = 0.0, costs, 0

    def decode(self, batch, meanwhile):
        speed, streams = self._costs.speed, sum(n == 1 for n in Counter(batch.slots).values())
        self.seconds += speed.step + streams * speed.row
        self.seconds += (len(batch.tokens) - streams) * speed.prefill_row
        meanwhile()
        return np.zeros((len(batch.outputs), VOCABULARY), np.float32)

    def remove(self, owner, start=0, end=-1):
        return True

    def copy(self, source, owner, start, end):
        self._cells = end - start

    def save(self, owner):
        self.seconds += self._cells * self._costs.copy_seconds
        return bytes(self._cells)

    def load(self, owner, state, end):
        self.seconds += len(state) * self._costs.copy_seconds
        return True


class _Timed(Equipment):
    def start(self, release, world):
        device, events, costs = _Device(world.costs), CacheEvents(), world.costs
        store = Store(events, _HOST_BYTES // costs.cell_bytes)
        cache = SharedCells(device, store, events, _KV_TOKENS, _SLOTS, range(_SLOTS + 1, 256))
        model = CostModel(copy(costs.speed), 0.1, 1e9, own_attention=True)
        scheduler, sampler = Scheduler(cache, _SLOTS, _KV_TOKENS, 512), Sampler(VOCABULARY)
        stepper = Stepper(device, scheduler, model, sampler, clock=lambda: device.seconds)
        return device, Engine(stepper, RequestFactory(TOKENIZER, _KV_TOKENS, 0), events)


class _Links(PeerLinks):
    """All that a worker sends shares one link."""

    busy_until = 0.0

    def answer(self, fetcher, number, messages):
        costs, now, messages = self._world.costs, self._worker.clock.now, list(messages)
        size = sum(map(len, messages[1:])) * costs.cell_bytes
        self.busy_until = max(self.busy_until, now) + 1e-6 + size / costs.link_bytes_per_second
        self._worker.later(self.busy_until - now, super().answer, fetcher, number, messages)


class _TimedWorker(Worker):
    """What a step makes is sent when the step would have ended."""

    links = _Links
    _next_frame = _looks_at = 0.0

    def _start_stepping(self):
        if not self._is_stepping:
            self._is_stepping = True
            self.later(0, self._step)

    def _step(self):
        before = self.backend.seconds
        self.engine.step()
        self.later(self.backend.seconds - before, self._end_step)

    def _end_step(self):
        now, self._is_stepping = self.clock.now, False
        if any(each.flush(now, now < self._next_frame) for each, *_ in self._links.values()):
            self._next_frame = now + _FRAME_GAP_SECONDS
        rest = 0 if self.engine.has_work else self.engine.rest_seconds
        if rest < float("inf") and now >= self._looks_at:
            self._looks_at = now + rest
            self.later(rest, self._start_stepping)
        elif not rest:
            self._start_stepping()


class Scale(World):
    """Users chat, and think between turns. A few system prompts are far more common than most."""

    slots, kv_tokens = _SLOTS, _KV_TOKENS

    def __init__(self, costs, workers, policy, has_transfers):
        self.costs, self.policy, self._has_transfers = costs, policy, has_transfers
        self.rng = random.Random(0)
        self.clock = Clock(random.Random(0), is_jittery=False)
        self.tally, self.releases, self.sources = Counter(), [FIRST], {}
        self.routers = [Router(self, "r")]
        Detokenizer(self, 0)
        self.workers = [_TimedWorker(self, _Timed()) for _ in range(workers)]
        self._client, self._everybody = Client(self), list(self.workers)
        self._systems = [self._say(self.rng, _SYSTEM) for _ in range(_SYSTEMS)]
        self._seen, self._first_tokens, self._end = PrefixTree(), [], 0.0

    def takes_part(self):
        return self._has_transfers

    def measure(self, seconds, restarts):
        self._end = 1 + seconds
        for user in range(_USERS_PER_WORKER * len(self.workers)):
            rng = random.Random(user)
            self.clock.after(1 + rng.random() * 2 * _THINKING_SECONDS, self._turn, rng, [], 0)
        for place in range(len(self.workers) * restarts):
            self.clock.after(
                1 + seconds * (place + 1) / (len(self.workers) + 2), self._restart, place
            )
        self.clock.run_until(lambda: self.clock.now > self._end and not self._client.calls.open)
        prefilled = sum(each.engine.stepper.prefilled_tokens for each in self._everybody)
        waits = np.percentile(self._first_tokens, [50, 99])
        return prefilled / self.tally["distinct"], self.tally["generated"] / seconds, *waits

    def _restart(self, place):
        self.workers[place].leave()
        self.workers[place] = _TimedWorker(self, _Timed())
        self._everybody.append(self.workers[place])

    def _say(self, rng, length):
        return rng.choices(range(1, 48), k=length)

    def _turn(self, rng, chat, turns_left):
        if self.clock.now > self._end:
            return
        if not turns_left:
            (chat,) = rng.choices(self._systems, [1 / (n + 1) for n in range(_SYSTEMS)])
        prompt, before = chat + self._say(rng, _QUESTION), self._seen.held_tokens
        self._seen.add(b"", pack(prompt), None)
        self.tally["distinct"] += self._seen.held_tokens - before
        options = GenerationOptions(max_new_tokens=_ANSWER, temperature=0, ignore_eos=True)
        inbox = self._client.calls.start(
            Generate.of(0, TokenPrompt(prompt), CallOptions(), options)
        )
        then = partial(self._turn, rng, turns_left=(turns_left or _TURNS) - 1)
        inbox.on_reply = partial(self._read, inbox, list(prompt), self.clock.now, rng, then)

    def _read(self, inbox, chat, asked_at, rng, then):
        while inbox.replies:
            if isinstance(chunk := inbox.replies.popleft(), Accepted):
                continue
            assert isinstance(chunk, Chunk), f"a request failed: {chunk}"
            if asked_at and chunk.token_ids:
                self._first_tokens.append(self.clock.now - asked_at)
                asked_at = None
            chat += chunk.token_ids
            self.tally["generated"] += len(chunk.token_ids) * (self.clock.now <= self._end)
        inbox.on_reply = partial(self._read, inbox, chat, asked_at, rng, then)
        if not inbox.answers:
            self._seen.add(b"", pack(chat[:-1]), None)
            self.clock.after(rng.expovariate(1 / _THINKING_SECONDS), then, chat)


def main(
    model: str = DEFAULT_MODEL, *, workers: int = 100, seconds: float = 60, gigabits: float = 10
) -> None:
    costs = measure(resolve_model(model), gigabits * 1e9 / 8)
    print(costs)
    logging.disable()
    gc.set_threshold(200_000)
    print("| simulated | transfers | prefilled / distinct | tokens/s | first token p50 / p99 |")
    for policy, restarts in (("cache-aware", False), ("cache-aware", True), ("round-robin", False)):
        for has_transfers in (False, True):
            ratio, speed, *waits = Scale(costs, workers, policy, has_transfers).measure(
                seconds, restarts
            )
            case = policy + ", every worker replaced" * restarts, ("off", "on")[has_transfers]
            figures = f"{ratio:.2f}", f"{speed:,.0f}", "{:.2f} / {:.2f} s".format(*waits)
            print("", *case, *figures, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
