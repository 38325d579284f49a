"""A cluster file's tenants, in the router's state."""

import logging
from collections import Counter

import pytest
from msgspec import structs

from tests.support.router_world import LENGTH, World
from tokenloom import Overloaded
from tokenloom.models.tokenizer import short_hash
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.client_wire import Cancel, Failure, GetStatus, Reload, Status
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.launcher_wire import Orders
from tokenloom.protocol.request_ids import OUTCOME_LOG
from tokenloom.protocol.rules import ModelRule, Rules, TenantRule, credential
from tokenloom.protocol.status import TenantUsage
from tokenloom.runtime.tenants import Tally, Tenant, weighted_group


class Office(World):
    """Each tenant's API key is its name. The one model is `default`."""

    def __init__(self, models=None, clients=None, **tenants):
        self.problem = ""
        self.set_rules(models, clients, **tenants)
        super().__init__(0, read_rules=self.read_rules)
        self.join_ours(0, features=("cache_salt", "prompt_length", "tenant"))
        self.wait(3)

    def set_rules(self, models=None, clients=None, **tenants):
        rules = {n: TenantRule((credential(n.encode()),), **rule) for n, rule in tenants.items()}
        self.rules = Rules(models or {}, rules, clients)

    def read_rules(self):
        if self.problem:
            raise StartupError(self.problem)
        return self.rules

    def call(self, key, prompt=(2,), peer=b"client", fields=None, **sampling):
        """Returns the call's error, or None if it is accepted."""
        self.calls += 1
        fields = {"tenant": credential(key.encode()) if key else "", **(fields or {})}
        self.ask(self.calls, prompt, peer, fields, **{"max_new_tokens": 10, **sampling})
        failures = [e for e in self.replies[peer] if isinstance(e, Failure)]
        return next((e.exception() for e in failures if e.call_id == self.calls), None)

    def seen_by(self, key, peer=b"client"):
        self.tell(GetStatus(0, credential(key.encode()) if key else ""), peer)
        return self.replies[peer].pop().cluster

    def reload(self, peer=b"client"):
        self.tell(Reload(0), peer)
        return self.replies[peer].pop()


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(OUTCOME_LOG, "handlers", [caplog.handler])
    monkeypatch.setattr(OUTCOME_LOG, "propagate", False)
    monkeypatch.setattr(OUTCOME_LOG, "disabled", False)
    caplog.set_level(logging.INFO, OUTCOME_LOG.name)
    return lambda: [each.facts for each in caplog.records if each.name == OUTCOME_LOG.name]


def test_open_requests_are_limited_over_all_connections():
    office = Office(a={"max_open_requests": 3}, b={})
    assert office.call("a", n=2) is office.call("a", peer=b"other") is None
    error = office.call("a", peer=b"third")
    assert isinstance(error, Overloaded)
    assert error.allowances == (("requests", 3, 0, 1),)
    assert office.call("b") is None
    office.tell(Cancel(1))
    assert office.call("a", n=2) is None
    assert office.seen_by("a").tenants[0].refusals == {"requests": 1}


def test_tokens_are_reserved_settled_and_come_back_over_a_minute():
    office = Office(a={"tokens_per_minute": 600})

    def left():
        return office.seen_by("a").tenants[0].remaining_tokens

    assert office.call("a", [2] * 100, max_new_tokens=5000) is None
    assert left() == 600 - 100 - 256
    error = office.call("a", [2] * 300)
    assert (error.exceeded, error.retry_after) == ("tokens", 6.6)
    assert error.allowances == (("tokens", 600, 244, pytest.approx(35.6)),)
    office.emit([2] * 20, FinishDetails("stop"))
    assert left() == 480
    office.wait(6)
    assert left() == 540
    assert "this prompt alone has 601" in str(office.call("a", [2] * 601))


def test_a_long_answer_is_charged_as_it_goes_and_is_never_cut():
    office = Office(a={"tokens_per_minute": 600})
    office.call("a", max_new_tokens=5000)
    office.emit([2] * 2000)
    office.wait(1)
    assert office.call("a").retry_after > 130
    assert len(office.running) == 1


def test_a_resumed_call_may_overdraw_but_not_without_end():
    office = Office(a={"max_open_requests": 1})
    resumed = {"resume": {0: [2]}}
    assert office.call("a") is office.call("a", fields=resumed) is None
    assert isinstance(office.call("a", fields=resumed), Overloaded)


@pytest.mark.parametrize("weight", [1, 3])
def test_a_full_worker_is_shared_by_weight(weight):
    office, served = Office(a={"weight": weight}, b={}), Counter()
    for key in "ab" * 300:
        office.call(key, [2] * 20, fields={"request_id": key})
    for _ in range(240):
        rid = next(iter(office.running))
        served[rid[0]] += 1
        office.emit([2] * 10, LENGTH, rid)
    assert served["a"] / served["b"] == pytest.approx(weight, rel=0.1)


def test_a_weight_reaches_workers_in_the_groups_name():
    office = Office(a={"weight": 2.5})
    office.call("a")
    ((_, request),) = office.running.values()
    heavy, light = Tenant(*request.sampling_params.custom_params["tenant"]), Tenant("other")
    assert Tally([(heavy, 5), (light, 3)]).compare(heavy, light) == (2, 3)
    tiny = Tenant(weighted_group("a", 0.00123456789))
    assert Tally([(tiny, 1)]).rank(tiny)[0] == pytest.approx(810, rel=0.001)


def test_a_model_that_is_not_allowed_might_as_well_not_exist():
    models = {"secret": ModelRule(("hidden",), is_on_demand=True)}
    office = Office(models, a={"models": ("default",)}, b={"models": ()})
    for name in ("secret", "hidden"):
        error = office.call("a", fields={"model": name})
        assert str(error).startswith(f"no model is named '{name}'; this cluster serves 'default'.")
    assert office.call("a") is None  # with no name, since it has only one
    assert "serves none" in str(office.call("b"))
    assert [each.name for each in office.seen_by("a").models] == ["default"]
    assert office.seen_by("").models[0].state == "cold"


def test_an_adapter_that_is_yet_to_load_is_never_answered_by_its_base():
    office = Office({"default": ModelRule(adapters=("sql",))})
    assert office.call("", fields={"model": "sql"}) is None
    office.wait(1)
    assert not office.running
    office.join_ours(1, features=("lora", "adapter d"), adapters=(Adapter("sql", "d", 0),))
    office.wait(1)
    assert [index for index, _ in office.running.values()] == [1]


def test_tenants_share_a_cache_only_if_the_operator_says_so():
    office = Office(a={}, b={}, c={"share_cache": True}, d={"share_cache": True})

    def salt(key, given=None):
        office.call(key, custom_params={"cache_salt": given} if given else None)
        request = office.state.dispatcher.requests.copy().popitem()[1]
        return request.source.options.cache_salt

    assert salt("a") == salt("a")
    assert salt("c") is salt("d") is salt("") is None
    spoofs = [salt(key, salt("a")) for key in ("b", "c")]
    assert len({None, salt("a"), salt("a", "x"), salt("b"), salt("b", "x"), *spoofs}) == 7


def test_only_an_operator_sees_other_tenants():
    office = Office(a={}, b={}, ops={"operator": True})
    office.call("a", [2, 3])
    office.emit([2] * 10, LENGTH)
    own, whole = office.seen_by("b"), office.seen_by("ops")
    assert (own.viewer, own.is_operator, [each.name for each in own.tenants]) == ("b", False, ["b"])
    assert [each.usage for each in whole.tenants] == [
        [TenantUsage("default", 1, 0, 2, 0, 10)],
        [],
        [],
    ]


def test_a_clients_key_is_its_tenants_and_can_name_no_other():
    office = Office(
        clients=("bound", "loose"), a={"client_keys": ("bound",)}, ops={"operator": True}
    )
    office.keys = {key: short_hash(key) for key in (b"bound", b"loose")}
    assert office.call("", peer=b"bound", fields={"tenant": "ops"}) is None
    assert office.seen_by("").tenants[0].open_requests == 1
    assert "no tenant's" in str(office.call("", peer=b"loose", fields={"tenant": "ops"}))
    assert not office.seen_by("", b"loose").models
    assert office.call("a", peer=b"loose") is None  # as from a frontend
    assert "cannot reload" in office.reload(b"bound").message
    with pytest.raises(MalformedFrame):
        office.tell(Orders({}, ["any"]), b"bound")


def test_a_reload_revokes_keys_keeps_counts_and_lets_open_calls_finish():
    office = Office(clients=("old",), a={"client_keys": ("old",)}, b={"max_open_requests": 2})
    office.keys = {b"old": short_hash(b"old")}
    assert office.call("a") is office.call("b") is None
    office.set_rules(clients=(), b={"max_open_requests": 1})
    office.problem = "a typo"
    assert office.reload().message == "nothing was changed: a typo"
    assert (office.seen_by("").reload_problem, office.seen_by("a").reload_problem) == ("a typo", "")
    office.problem = ""
    assert isinstance(office.reload(), Status)
    assert "missing or wrong" in str(office.call("a"))
    assert "revoked" in str(office.call("", peer=b"old"))
    assert isinstance(office.call("b"), Overloaded)
    assert len(office.running) == 2


def test_a_reload_waits_for_the_launcher_and_takes_its_refusal():
    office, orders = Office(a={}), Orders({}, [])
    office.tell(orders, b"launcher")
    office.set_rules(b={})
    for reloads, problem, allowed in ((0, "no such file", "a"), (1, "", "b")):
        office.tell(Reload(7), b"operator")
        assert not office.replies[b"operator"]
        tickets = (office.replies[b"launcher"][-1].ticket,)
        done = structs.replace(orders, reloads=reloads, tickets=tickets, reload_problem=problem)
        office.tell(done, b"launcher")
        assert isinstance(office.replies[b"operator"].pop(), Failure if problem else Status)
        assert [key for key in "ab" if office.call(key) is None] == [allowed]


def test_a_frontend_that_checks_no_keys_is_refused_by_a_router_with_tenants():
    keyless = {"tenant": "auth:"}
    assert "--tenant-keys" in str(Office(a={}).call("", fields=keyless))
    assert Office().call("", fields=keyless) is None


def test_a_requests_line_says_where_its_time_went(lines):
    office = Office(a={})
    office.call("a", [2, 3, 2], fields={"request_id": "mine"})
    office.wait(2)
    office.emit([2])
    office.lose(0)
    office.wait(1)
    facts = WorkerFacts(vocabulary_hash=office.vocabulary_hash)
    office.join(1, instance_id="second", tokenloom=facts)
    office.emit([2] * 9, LENGTH)
    (line,) = lines()
    assert line.pop("worker") == "engine-0,second"
    assert line == {
        **{"request_id": "mine", "tenant": "a", "model": "default", "outcome": "finished"},
        **{"prompt_tokens": 3, "cached_tokens": 0, "generated_tokens": 10, "moves": 1},
        **{"queued_seconds": 0, "first_token_seconds": 2, "tokens_per_second": 9, "seconds": 3},
    }


def test_every_other_ending_has_a_line_too_without_a_prompt_or_a_key(lines):
    office = Office(a={"max_open_requests": 1})
    office.call("wrong")
    office.call("a", fields={"model": "other"})
    office.call("a", regex="s3cret(", json_schema="s3cret")
    office.call("a")
    office.call("a")
    office.emit([], FinishDetails.aborted("the grammar s3cret is bad", 400))
    office.call("a")
    office.tell(Cancel(office.calls))
    assert [(each["outcome"], each.get("reason", "")[:30]) for each in lines()] == [
        ("refused", "unauthorized"),
        ("refused", "unknown model"),
        ("refused", "invalid request"),
        ("refused", "the tenant 'a' may have 1 requ"),
        ("refused", "invalid request"),
        ("abandoned", ""),
    ]
    assert "s3cret" not in str(lines())
    assert "auth:" not in str(lines())
