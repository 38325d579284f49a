"""Fetching and supplying: what is refused, how each fault ends, and how long streams wait."""

import random

import pytest
from msgspec import structs

from tests.support.driver import generate_message
from tests.support.fake_engine import Rig
from tests.support.fake_memory import FakeMemory
from tests.support.peers import Peers, planned
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.engine.reports import NAMESPACE_BYTES
from tokenloom.protocol.engine.transfers import Prefix, WarmUp
from tokenloom.protocol.peer_wire import Chunk, Done, ToFetcher
from tokenloom.runtime.prefix_tree import pack
from tokenloom.worker.cache.reusing import ReusingCache
from tokenloom.worker.transfer import supplier
from tokenloom.worker.transfer.chunks import CHUNK_BYTES, digest_of

CELL_BYTES = 32 << 10
GREEDY = {"temperature": 0}
decode = Decoder(ToFetcher)


def text(seed, length):
    return random.Random(seed).choices(range(48), k=length)


PROMPT = text(0, 300)


@pytest.fixture
def peers(monkeypatch):
    """Two workers whose cells have a real size, and take a millisecond a megabyte to copy."""
    peers, save, load = Peers(), FakeMemory.save, FakeMemory.load
    peers.loads = 0

    def padded_save(memory, owner):
        state = save(memory, owner)
        size = len(memory._owned[owner]) * CELL_BYTES
        peers.now += size * 1e-9
        return len(state).to_bytes(4) + state.ljust(size - 4)

    def padded_load(memory, owner, state, end):
        peers.now += len(state) * 1e-9
        peers.loads += 1
        return load(memory, owner, state[4 : 4 + int.from_bytes(state[:4])], end)

    monkeypatch.setattr(FakeMemory, "save", padded_save)
    monkeypatch.setattr(FakeMemory, "load", padded_load)
    for name in "ab":
        rig = peers.join(name, Rig(kv_tokens=4096, cache="cells", host_bytes=1 << 30))
        rig.stepper._clock = lambda: 0.0  # so that it learns nothing from this machine's speed
        rig.stepper.costs.record = lambda *_: None
    peers.a, peers.b = peers.drivers.values()
    peers.expected = peers.a.tokens(peers.answer("a", PROMPT, **GREEDY))
    return peers


def fetch(peers, **options):
    """Returns how much b took from a, for a request whose answer must be the right one."""
    rid = peers.answer("b", PROMPT, **GREEDY, **planned("a", 299), **options)
    assert peers.b.tokens(rid) == peers.expected
    cached = peers.b.cached(rid)
    peers.b.engine.flush_caches()
    assert not peers.b.memory.used
    return cached


def outcomes(driver):
    return driver.engine.counters()["fetches"]


def test_a_fetch_leaves_one_token_to_compute(peers):
    assert fetch(peers) == 299 and peers.b.engine.counters()["prefilled_tokens"] == 1


def flipped(payload):
    return [payload[:-1] + bytes([payload[-1] ^ 1])]


@pytest.mark.parametrize(
    "damage",
    [flipped, lambda _: [], lambda each: [each, each], lambda each: [each[:-1]]],
    ids=["flipped", "dropped", "repeated", "cut short"],
)
@pytest.mark.parametrize("victim", [0, 1, 4, 5, 7], ids="message {}".format)
def test_what_is_damaged_never_reaches_the_model(peers, damage, victim):
    numbers = iter(range(1000))
    peers.tamper = lambda payload: damage(payload) if next(numbers) == victim else [payload]
    # The first piece is five messages, and those that came whole are kept.
    whole = victim > 4 or (victim == 4 and len(damage(b"x")) == 2)
    assert fetch(peers) == 32 * whole and peers.loads == whole
    is_stuck = victim == 4 and not damage(b"x")  # since no other piece follows until it is loaded
    assert outcomes(peers.b) == {"late" if is_stuck else "damaged": 1}


def test_state_of_other_tokens_is_refused_though_its_checksums_are_right(peers, monkeypatch):
    monkeypatch.setattr(supplier, "digest_of", lambda f, _, *rest: digest_of(f, b"other", *rest))
    assert fetch(peers) == peers.loads == 0 and outcomes(peers.b) == {"damaged": 1}


def test_state_that_the_model_refuses_is_computed(peers, monkeypatch):
    monkeypatch.setattr(FakeMemory, "load", lambda *_: False)
    assert fetch(peers) == 0 and outcomes(peers.b) == {"not_loaded": 1}


def test_nothing_crosses_from_one_namespace_to_another(peers):
    options = planned("a", 299)
    options["custom_params"]["cache_salt"] = "another tenant"
    assert peers.b.cached(peers.answer("b", PROMPT, **options)) == 0
    assert outcomes(peers.b) == {"missing": 1} and not peers.a.engine.counters()["supplied_bytes"]


def test_a_source_with_another_fingerprint_gives_nothing(peers):
    peers.join("a", peers.a, fingerprint="other weights")
    assert fetch(peers) == 0 and outcomes(peers.b) == {"mismatch": 1}


def test_a_request_that_must_not_use_the_cache_fetches_nothing(peers):
    options = planned("a", 299)
    options["custom_params"]["cache_prompt"] = False
    assert peers.b.cached(peers.answer("b", PROMPT, **options)) == 0 and not outcomes(peers.b)


def test_a_source_that_dies_half_way_leaves_the_rest_to_compute(peers):
    peers.bytes_per_second = 200e6
    peers.b.add("r", PROMPT, **GREEDY, **planned("a", 299))
    peers.run(until=lambda: peers.loads).kill("a")
    peers.run()
    assert peers.b.tokens("r") == peers.expected and 0 < peers.b.cached("r") < 299
    assert outcomes(peers.b) == {"unreachable": 1}


def test_a_silent_source_is_given_up_and_then_avoided_for_longer_each_time(peers):
    peers.frozen.add("a")
    waits = []
    for pause in (0, 0, 6, 6, 6):
        peers.now += pause
        started = peers.now
        assert fetch(peers) == 0
        waits.append(round(peers.now - started))
    assert waits == [1, 0, 1, 0, 1] and outcomes(peers.b) == {"late": 3, "avoided": 2}
    peers.frozen.clear()
    peers.now += 20
    assert fetch(peers) == 299


def test_a_link_that_is_slower_than_computing_is_dropped_at_once_and_tried_again_later(peers):
    peers.bytes_per_second = CELL_BYTES / 0.0012  # computing takes 0.001 seconds a token
    assert fetch(peers) <= 32 and outcomes(peers.b) == {"slow_link": 1}
    supplied = peers.a.engine.counters()["supplied_bytes"]
    assert fetch(peers) == 0 and peers.a.engine.counters()["supplied_bytes"] == supplied
    assert peers.b.report().speed.fetch_row == pytest.approx(0.0012, rel=0.1)
    peers.bytes_per_second *= 4
    peers.now += 6
    assert fetch(peers) == 299


def test_a_fetchers_own_long_steps_are_not_held_against_its_source(peers):
    peers.b.add("r", PROMPT, **planned("a", 299)).step()
    while not peers.b.tokens("r"):
        peers.frozen = {"b"}
        for _ in range(80):  # in which the source answers, and waits
            peers.turn()
        peers.frozen = set()
        peers.turn()
    assert peers.b.cached("r") == 299


def test_every_message_is_bounded(peers):
    sizes = []
    peers.tamper = lambda payload: sizes.append(len(payload)) or [payload]
    assert fetch(peers) == 299 and CHUNK_BYTES <= max(sizes) < CHUNK_BYTES + 100


def test_a_source_sends_no_more_than_its_window_to_a_fetcher_that_loads_nothing(peers, monkeypatch):
    monkeypatch.setattr(supplier, "_WINDOW_BYTES", 1 << 20)
    peers.b.add("r", PROMPT, **planned("a", 299)).step()
    peers.frozen.add("b")
    peers.run()
    assert peers.a.engine.counters()["supplied_bytes"] == 1 << 20


def test_a_fetcher_holds_no_more_than_its_limit(peers, monkeypatch):
    def limited(payload):
        if isinstance(decode(payload), Done):  # by when the source has sent all
            monkeypatch.setattr(ReusingCache, "transit_bytes", 2 << 20)
        return [payload]

    peers.tamper = limited
    assert fetch(peers) == 32 and outcomes(peers.b) == {"too_large": 1}


@pytest.mark.parametrize("side", "ab")
def test_streams_on_either_side_get_a_token_between_pieces(peers, side):
    driver, long = peers.drivers[side], text(1, 3000)
    peers.answer("a", long)
    driver.stepper.costs.pause_seconds = 0.05
    driver.add("stream", [1, 2, 3], max_new_tokens=500)
    peers.turn()
    peers.b.add("r", long, **planned("a", 2999))
    step, gaps = driver.step, []

    def timed_step():
        started, tokens = peers.now, len(driver.tokens("stream"))
        step()
        assert len(driver.tokens("stream")) == tokens + 1
        gaps.append(peers.now - started)

    driver.step = timed_step
    peers.run(until=lambda: peers.b.tokens("r"))
    assert peers.b.cached("r") == 2999 and sum(gaps) > 0.09 and max(gaps) < 0.02


@pytest.mark.parametrize("has_stream", [True, False])
def test_state_that_cannot_be_cut_is_left_where_it_would_overrun_the_pause(peers, has_stream):
    a, b = (peers.join(n, Rig(4096, cache="checkpoints", host_bytes=1 << 30)) for n in "ab")
    peers.answer("a", long := text(1, 3000))
    b.stepper.costs.pause_seconds = 0.05
    if has_stream:
        b.add("stream", [1, 2, 3], max_new_tokens=200)
    rid = peers.answer("b", long, **planned("a", 2999))
    assert b.cached(rid) == (0 if has_stream else 2992) and a.engine.counters()["supplied_bytes"]
    assert outcomes(b) == {"too_large" if has_stream else "done": 1}


def test_an_abort_ends_the_fetch_on_both_sides(peers):
    peers.bytes_per_second = 200e6
    peers.b.add("r", PROMPT, **planned("a", 299))
    peers.run(until=lambda: peers.loads)
    peers.b.abort("r")
    peers.turn(), peers.turn()
    assert not (peers.a.engine.transfers.is_active or peers.b.engine.transfers.is_active)
    assert outcomes(peers.b) == {"cancelled": 1}


def test_a_request_that_is_preempted_while_it_fetches_takes_no_later_piece(peers):
    peers.bytes_per_second = 200e6
    peers.b.add("r", PROMPT, **GREEDY, **planned("a", 299))
    peers.run(until=lambda: peers.loads)
    peers.b.scheduler.preempt(peers.b.scheduler.running[0])
    peers.b.engine.flush_caches()
    peers.b.scheduler.schedule()
    assert peers.run().b.tokens("r") == peers.expected and peers.loads == 1


def test_requests_for_one_prefix_fetch_it_once(peers):
    for n in range(4):
        peers.b.add(str(n), PROMPT + text(n, 5), **planned("a", 300))
    peers.run()
    assert outcomes(peers.b) == {"done": 1} and peers.b.engine.counters()["prefilled_tokens"] <= 20


def test_two_workers_never_wait_for_each_other(peers):
    prompt, started = text(1, 100), peers.now
    peers.a.add("one", prompt, **planned("b", 99, is_computing=True))
    peers.b.add("other", prompt, **planned("a", 99, is_computing=True))
    peers.run()
    assert peers.a.tokens("one") and peers.b.tokens("other") and peers.now - started < 0.5


def warm_up(peers, *prompts):
    for prompt in prompts:
        peers.answer("a", prompt)
    prefixes = [Prefix("a", bytes(NAMESPACE_BYTES), pack(each)) for each in prompts]
    peers.b.engine.warm_up(peers.b.gateway, WarmUp(1, prefixes))


def test_a_warm_up_fetches_what_prefixes_share_once(peers):
    warm_up(peers, *(PROMPT + text(n, 50) for n in range(1, 5)))
    assert peers.run().b.report().warmed == [1]
    assert peers.b.engine.counters()["fetched_bytes"] < 2 * 300 * CELL_BYTES
    assert peers.b.cached(peers.answer("b", [*PROMPT, *text(4, 50), 1])) == 350


def test_a_warm_up_leaves_the_worker_its_own_entries(peers):
    b = peers.b = peers.join("b", Rig(4096, cache="cells", host_bytes=40 << 20))
    peers.answer("b", own := text(99, 100))
    b.cache.evict_idle()
    warm_up(peers, *(text(n, 200) for n in range(1, 16)))
    assert peers.run().b.report().warmed == [1]
    assert b.cached(peers.answer("b", own)) == 99
    assert b.cached(peers.answer("b", text(1, 200))) == 199, "the most used goes first"


def test_only_our_router_may_have_a_worker_dial_a_peer(peers):
    engine = peers.b.engine
    gateway = engine.attach(takes_reports=False)
    engine.add(gateway, "r", generate_message("r", PROMPT, **planned("a", 299)))
    (row,) = engine.take_frame(gateway).outputs()
    assert "only a tokenloom router takes transfer" in str(row.finish_details.error())


@pytest.mark.parametrize("seed", range(40))
def test_any_change_to_a_message_ends_in_the_right_answer(peers, seed):
    rng = random.Random(seed)

    def changed(payload):
        message = decode(payload)
        if rng.random() > (0.03 if isinstance(message, Chunk) else 0.5):
            return [payload]
        name = rng.choice(message.__struct_fields__)
        value = getattr(message, name)
        other = rng.choice([0, 1, value + 1, 2**31]) if isinstance(value, int) else value[:1]
        return [encode(structs.replace(message, **{name: other}))]

    peers.tamper = changed
    fetch(peers)
    assert sum(outcomes(peers.b).values()) == 1
