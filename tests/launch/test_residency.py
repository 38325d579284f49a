"""Which workers start and leave, with a real router's state and workers that take time."""

import random
from collections import Counter

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom.launch.cluster_file.contents import ModelEntry, ModelKeys
from tokenloom.launch.fleet.residency import Residency
from tokenloom.launch.fleet.site import Exit, ModelPlan, Plan, WorkerPlan
from tokenloom.protocol.client_wire import Failure
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.protocol.launcher_wire import Demand, Orders
from tokenloom.protocol.rules import ModelRule, Rules
from tokenloom.worker.config import WorkerConfig

STEP, LOAD_SECONDS, ANSWER_SECONDS = 0.25, 1, 1


class FakeWorker:
    def __init__(self, index, model, plan, now):
        self.index, self.model, self.plan, self.name = index, model, plan, f"w{index}"
        self.loaded_at, self.has_joined, self.ending = now + LOAD_SECONDS, False, None

    def poll(self):
        return self.ending

    def kill(self):
        self.ending = Exit("it was killed", is_explained=False)

    terminate = close = kill


class Team:
    """Models as name=(size, settings), on a site that has room for 10."""

    def __init__(self, **models):
        self.rules, self.workers, self.starts, self.broken = Rules(), [], [], {}
        self.world = World(0, None, read_rules=lambda: self.rules)
        self.residency, self.now, self.reloads = Residency(self), 0.0, 0
        self.due, self.waits, self.asked, self.calls = {}, {}, {}, 0
        self.load(**models)

    def load(self, **models):
        entries, plans = {}, {}
        for name, (size, settings) in models.items():
            keys = ModelKeys(**settings)
            rule = ModelRule(is_on_demand=keys.load == "on-demand", load_seconds=keys.load_seconds)
            entries[name] = ModelEntry(name, keys, WorkerConfig(), rule)
            workers = (WorkerPlan((), {"host": size}, keys.source),) * keys.workers
            plans[name] = ModelPlan(workers, path=name)
        self.rules = Rules({name: entry.rule for name, entry in entries.items()})
        self.residency.follow(entries, Plan({"host": 10}, plans))
        self.reloads += 1
        self.exchange()

    def start(self, entry, plan):
        self.workers.append(FakeWorker(len(self.starts), entry.name, plan, self.now))
        self.starts.append(entry.name)
        assert sum(each.plan.room["host"] for each in self.workers if not each.ending) <= 10
        return self.workers[-1]

    def ask(self, model):
        self.calls += 1
        self.asked[f"c{self.calls}"] = self.now
        fields = {"model": model, "request_id": f"c{self.calls}"}
        self.world.ask(self.calls, fields=fields, max_new_tokens=1)

    def exchange(self):
        orders = Orders(self.residency.reports(self.now), self.residency.leaving, self.reloads)
        self.world.tell(orders, b"launcher")
        demand = self.world.replies.pop(b"launcher")[-1]
        assert isinstance(demand, Demand)
        self.residency.step(demand, self.now)

    def run(self, seconds, each_step=lambda: None):
        for _ in range(int(seconds / STEP)):
            self.now += STEP
            self.world.wait(STEP)
            each_step()
            for worker in list(self.workers):
                self._work(worker)
            self.exchange()

    def _work(self, worker):
        world = self.world
        if worker.index in world.drained:
            assert not world.on(worker.index)
            worker.ending = Exit("it exited", is_explained=False)
        elif not (worker.has_joined or worker.ending) and self.now >= worker.loaded_at:
            worker.ending = self.broken.get(worker.plan.identity)
            worker.has_joined = not worker.ending
            if worker.has_joined:
                weights = {"weights_hash": worker.plan.identity, "vocabulary": b"v"}
                facts = WorkerFacts(name=worker.model, vocabulary_hash="v", **weights)
                world.join(worker.index, instance_id=worker.name, tokenloom=facts)
                world.load_vocabularies()
        if worker.ending:
            self.workers.remove(worker)
            world.lose(worker.index)
        for rid in world.on(worker.index):
            if self.now >= self.due.setdefault(rid, self.now + ANSWER_SECONDS):
                world.emit([2], LENGTH, rid)
                call = rid.split("~")[0]
                self.waits[call] = self.now - self.asked[call]

    @property
    def loaded(self):
        return sorted(each.model for each in self.workers if each.has_joined)

    @property
    def states(self):
        return {each.name: each.state for each in self.world.state.status().models}

    @property
    def failures(self):
        return [e.message for e in self.world.replies[b"client"] if isinstance(e, Failure)]


ALWAYS, ON_DEMAND = {}, {"load": "on-demand"}


def test_a_model_loads_for_its_first_call_and_goes_when_idle():
    team = Team(chat=(2, {"workers": 2}), large=(5, ON_DEMAND | {"idle_seconds": 20}))
    team.run(5)
    assert (team.loaded, team.states) == (["chat"] * 2, {"chat": "ready", "large": "cold"})
    team.ask("large")
    assert team.world.replies[b"launcher"][-1].models["large"].open_calls == 1  # told unasked
    assert team.states["large"] == "loading"
    team.run(20)
    assert (len(team.waits), team.states["large"]) == (1, "ready")
    team.run(40)
    assert (team.loaded, team.states["large"]) == (["chat"] * 2, "cold")
    assert "large" in team.world.unloaded[-1]  # its tokenizer
    team.ask("large")
    assert team.world.replies[b"launcher"][-1].models["large"].open_calls == 1
    team.run(3)
    assert (len(team.waits), team.failures) == (2, [])
    assert team.world.foreseen == ["chat", "large", "large"]


def test_the_least_recently_used_idle_model_makes_room_and_a_busy_one_does_not():
    team = Team(**dict.fromkeys("abcd", (3, ON_DEMAND)))
    for name in "abca":
        team.ask(name)
        team.run(10)
    team.ask("d")
    team.run(10)
    assert team.loaded == ["a", "c", "d"]
    team.ask("b")
    team.run(10, lambda: team.ask("c"))  # which was the least recently used
    assert (team.loaded, team.failures) == (["b", "c", "d"], [])


def test_models_that_cannot_fit_together_take_turns():
    team = Team(chat=(2, ALWAYS), **dict.fromkeys("abc", (6, ON_DEMAND)))
    team.run(120, lambda: [team.ask(name) for name in "abc" if team.now % 1 == 0])
    team.run(60)
    assert (len(team.waits), team.failures) == (team.calls, [])
    assert max(team.waits.values()) < 30
    assert "".join(team.starts[1:10]) == "abcabcabc"


def test_a_model_that_cannot_load_fails_its_calls_and_is_tried_again_later():
    team = Team(a=(1, ON_DEMAND | {"source": "a"}))
    team.broken["a"] = Exit("it is not a GGUF file", is_explained=True)
    team.ask("a")
    team.run(2)
    team.ask("a")
    assert team.failures == ["the model 'a' cannot load: it is not a GGUF file"] * 2
    assert (team.states, team.starts) == ({"a": "failed"}, ["a"])
    team.broken.clear()
    team.run(15)
    team.ask("a")
    team.run(3)
    assert (len(team.waits), team.world.state.status().models[0].problem) == (1, "")


def test_a_worker_that_never_loads_is_given_up_on():
    team = Team(a=(1, ON_DEMAND | {"load_seconds": 5}))
    team.ask("a")
    team.exchange()
    team.workers[0].loaded_at = 1e9
    team.run(7)
    assert (team.workers, team.states) == ([], {"a": "failed"})
    assert "no worker within 5 seconds" in team.failures[0]


@pytest.mark.parametrize("size", [2, 5])  # with room for one more worker, and without
def test_a_changed_model_rolls_under_load(size):
    team = Team(chat=(size, {"source": "old", "workers": 2}), gone=(0, ALWAYS))
    team.run(5)
    team.load(chat=(size, {"source": "new", "workers": 2}))
    team.run(15, lambda: team.ask("chat"))
    team.run(5)
    assert [each.plan.identity for each in team.workers] == ["new", "new"]
    assert (len(team.waits), team.failures) == (team.calls, [])
    team.ask("gone")
    assert team.failures[0].startswith("no model is named 'gone'; this cluster serves 'chat'.")


def test_the_old_workers_stay_if_the_new_ones_cannot_load():
    team = Team(chat=(2, {"source": "old"}))
    team.run(3)
    team.broken["new"] = Exit("no such plugin", is_explained=True)
    team.load(chat=(2, {"source": "new"}))
    team.run(5, lambda: team.ask("chat"))
    (model,) = team.world.state.status().models
    assert (model.state, model.problem, team.failures) == ("ready", "no such plugin", [])


def test_a_worker_shrinks_only_when_a_new_model_needs_its_room():
    team = Team(chat=(8, ALWAYS))
    team.run(3)
    team.load(chat=(4, ALWAYS), new=(6, ON_DEMAND))
    team.run(5)
    assert team.starts == ["chat"]
    team.ask("new")
    team.run(8, lambda: team.ask("chat"))
    assert (team.loaded, team.failures) == (["chat", "new"], [])


def test_a_dead_workers_room_is_kept_for_it():
    team = Team(chat=(4, ALWAYS), a=(4, ON_DEMAND), b=(4, ON_DEMAND))
    team.run(3)
    team.run(2, lambda: [team.ask(name) for name in "ab"])
    team.workers[0].kill()
    team.run(2)
    assert team.starts == ["chat", "a", "chat"]


@pytest.mark.parametrize("seed", range(20))
def test_no_call_is_lost_among_turns_reloads_and_deaths(seed):
    rng = random.Random(seed)

    def models():
        chat = {"source": rng.choice("xy"), "workers": rng.choice([1, 2])}
        rare = ON_DEMAND | {"idle_seconds": rng.choice([0, 3, 60])}
        return {"chat": (2, chat), **{name: (rng.choice([2, 4, 6]), rare) for name in "abc"}}

    def meddle():
        if rng.random() < 0.4:
            team.ask(rng.choice(["chat", *"abc"]))
        if rng.random() < 0.01:
            team.load(**models())
        if team.now % 25 == 0 and team.workers:
            rng.choice(team.workers).kill()

    team = Team(**models())
    team.run(100, meddle)
    team.run(150)
    assert (len(team.waits), team.failures) == (team.calls, [])
    assert Counter(team.loaded).keys() == {"chat"}
    team.world.assert_nothing_is_left()
