"""A kind of run for each guarantee, with its own trouble and its own invariants."""

import gc
import sys
from types import FunctionType, ModuleType
from unittest import mock

from tests.simulation.model import Release
from tests.simulation.nodes import Client, Detokenizer, Worker
from tests.simulation.tasks import EmbeddingFloods, MixedTasks
from tests.simulation.transfers import RollingRestarts, Transfers
from tests.simulation.world import Asked, World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.errors import Overloaded
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.router.core.pool import Pool
from tokenloom.router.records.workers import Worker as WorkerRecord


class SickWorkers(World):
    """Workers fail, fail now and then, or crawl, and one stays well. No request may notice."""

    def __init__(self, seed):
        super().__init__(seed, workers=2 + seed % 3, requests=80)
        self._sick_steps = {}  # by worker, how many it had run when it fell ill

    def excuse(self, asked, error):
        raise AssertionError(f"a sick worker cost a request: {error}")

    def cause_trouble(self):
        if not self.unasked:
            for worker in self.workers:
                self._cure(worker)
            return
        rng = self.rng
        self.clock.after(rng.uniform(1, 6), self.cause_trouble)
        worker = rng.choice(self.workers[1:])
        if worker in self._sick_steps:
            self._check_set_aside(worker)
            return
        sickness = rng.choice(
            ["failing", "flaky", "slow"] if len(self.workers) == 2 else ["failing", "slow"]
        )
        self.tally[f"workers {sickness}"] += 1
        self._sick_steps[worker] = worker.engine.stepper.steps
        if sickness == "slow":
            worker.backend.step_seconds = 0.8
        else:
            worker.backend.is_failing = lambda: sickness == "failing" or rng.random() < 0.3

    def _check_set_aside(self, worker):
        has_crawled = worker.engine.stepper.steps - self._sick_steps[worker] > 10
        if has_crawled and worker.backend.step_seconds > 0.1:
            self.tally["found set aside"] += 1
            for router in self.routers:
                (shown,) = [w for w in router.state.status().workers if w.name == worker.name]
                assert shown.is_set_aside and not shown.requests, "a slow worker kept its work"

    def _cure(self, worker):
        worker.backend.step_seconds, worker.backend.is_failing = 0.01, lambda: False


class DeadlyRequests(World):
    """Now and then a request crashes or fails every worker that runs it. Only it may fail."""

    asks_for_progress = False

    def __init__(self, seed):
        super().__init__(seed, workers=2 + seed % 3, requests=60, routers=1)
        self._deadly = None

    def excuse(self, asked, error):
        assert asked.call.request_id, f"a neighbour was taken along: {error}"
        assert "two workers" in str(error) or "vetoed" in str(error), f"lost: {error}"
        return "deadly requests refused"

    def cause_trouble(self):
        if not self.unasked:
            return
        self.clock.after(self.rng.uniform(2, 5), self.cause_trouble)
        if self._deadly not in self.open:
            self._crashes, self.tally["deadly requests"] = 0, self.tally["deadly requests"] + 1
            kind, position = self.rng.choice(["poison", "poison", "veto"]), self.rng.choice([5, 8])
            if kind == "veto" and not all(worker.is_alive for worker in self.workers):
                return  # with no other worker, a failed step takes all its requests along
            options = GenerationOptions(max_new_tokens=9, ignore_eos=True, seed=self.unasked)
            call = CallOptions(request_id=f"{kind}-{position}")
            text = f"{self.tally['deadly requests']:06}"
            self._deadly = self.start(self.clients[0], Asked(text, "text", call, options))

    def on_crash(self, worker):
        self._crashes += 1
        assert self._crashes <= 3, "a request kept crashing workers"
        self.replace(self.workers, self.workers.index(worker), lambda: Worker(self))


class HostileTenants(World):
    """One key floods a small router under many names. Another's requests are quick and whole."""

    max_requests, max_bytes = 60, 300_000

    def __init__(self, seed):
        with mock.patch.object(limits, "MAX_OPEN_REQUEST_BYTES", self.max_bytes):
            super().__init__(seed, workers=1 + seed % 3, requests=12, longest_answer=4, routers=1)
        self.arrival_seconds = 1.5
        self._hostile = Client(self, key="hostile")

    def next_request(self):
        asked = super().next_request()
        return asked._replace(text=asked.text[-8:], call=CallOptions(tenant="light"))

    def judge(self, asked, replies):
        if asked.call.tenant == "light":
            assert isinstance(replies[-1], Chunk), f"the light tenant failed: {replies[-1]}"
            assert self.clock.now - asked.at < 2.5, "the light tenant had to wait"
        return super().judge(asked, replies)

    def excuse(self, asked, error):
        assert isinstance(error, Overloaded), f"lost: {error}"
        return "floods refused"

    def cause_trouble(self):
        rng = self.rng
        if not self.unasked:
            for inbox in [inbox for inbox, client in self.open.items() if client is self._hostile]:
                self.cancel(inbox)
            return
        self.clock.after(2, self.cause_trouble)
        self._check_limits()
        for _ in range(30):
            length = rng.choice([4, 4, 60])
            letter = rng.choice("-\N{FIRE}")  # one byte of memory each, or four
            options = GenerationOptions(
                max_new_tokens=110 - length,
                ignore_eos=True,
                n=rng.choice([1, 1, 8]),
                seed=0,
                top_k=1,
                stop=[letter * 200 + str(n) for n in range(32)] if rng.random() < 0.8 else None,
            )
            call = CallOptions(tenant=f"name-{rng.randrange(100)}", priority=100)
            text = "".join(rng.choices("abc", k=length))
            self.start(self._hostile, Asked(text, rng.choice(["ids", "text"]), call, options))

    def _check_limits(self):
        state = self.routers[0].state
        assert len(state.dispatcher.requests) <= self.max_requests, "too many requests are open"
        assert _real_size(state.dispatcher.requests) <= self.max_bytes, "too much memory is held"


class Rollouts(World):
    """The workers are replaced by another release's, twice. Each answer is wholly of one."""

    is_vocabulary_fixed = False

    def __init__(self, seed):
        super().__init__(seed, workers=1 + seed % 3, requests=110)
        self._since = 0.0  # when the newest release had all its workers

    def next_request(self):
        asked = super().next_request()
        return asked._replace(form=self.rng.choice(["text", "chat"]), call=CallOptions())

    def releases_for(self, asked):
        is_settled = self._since is not None and asked.at > self._since + 3
        return self.releases[-1:] if is_settled else self.releases

    def excuse(self, asked, error):
        raise AssertionError(f"a rollout cost a request: {error}")

    def cause_trouble(self):
        if len(self.releases) < 3:
            self.clock.after(2, self._start_release)

    def _start_release(self):
        rng, old, number = self.rng, list(self.workers), len(self.releases)
        change = rng.choice(Release._fields)
        self.tally[f"rollouts of {change}"] += 1
        self.releases.append(self.releases[-1]._replace(**{change: number}))
        self._since = None
        self.workers[:] = [Worker(self) for _ in old]
        self.clock.after(1, self._stop_old, old, rng.choice(["nothing", "router", "detokenizer"]))

    def _stop_old(self, old, victim):
        number, delay = self.rng.randrange(len(self.routers)), 0
        if victim == "router":
            self.routers[number].kill()
            self.routers[number], delay = self.new_router(), 4
        elif victim == "detokenizer":
            self.detokenizers[number][0].kill()
            self.detokenizers[number][0] = Detokenizer(self, number)
        self._since = self.clock.now + delay
        for worker in old:
            self.clock.after(delay + self.rng.random(), worker.leave)
        self.clock.after(delay + 6, self.cause_trouble)


def _real_size(root):
    """The bytes of all that `root` leads to, short of the workers and the code."""
    seen, unseen = {}, [root]
    while unseen:
        each = unseen.pop()
        if not (id(each) in seen or isinstance(each, _NOT_HELD)):
            seen[id(each)] = sys.getsizeof(each)
            unseen += gc.get_referents(each)
    return sum(seen.values())


_NOT_HELD = (type, ModuleType, FunctionType, Pool, WorkerRecord)

SCENARIOS = {
    "crashes": World,
    "sick-workers": SickWorkers,
    "deadly-requests": DeadlyRequests,
    "hostile-tenants": HostileTenants,
    "rollouts": Rollouts,
    "mixed-tasks": MixedTasks,
    "embedding-floods": EmbeddingFloods,
    "transfers": Transfers,
    "rolling-restarts": RollingRestarts,
}
