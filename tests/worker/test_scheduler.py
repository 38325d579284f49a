import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_memory import FakeMemory
from tokenloom.protocol.engine.reports import Speed
from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.cache.base import KvCache
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.pace import Pace
from tokenloom.worker.scheduling.rows import Chunking, Span
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.scheduling.turns import Turns
from tokenloom.worker.sequence import Sequence


def scheduler_for(slots, kv_tokens, batch_tokens, memory=None):
    return Scheduler(KvCache(memory or FakeMemory(kv_tokens)), slots, kv_tokens, batch_tokens)


def add(scheduler, *lengths, tenant=""):
    sequences = [Sequence([0] * length, tenant=Tenant(tenant)) for length in lengths]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler, chunking=None):
    plan = scheduler.schedule(chunking)
    scheduler.record(plan)
    for span in plan:
        if not span.sequence.pending:
            span.sequence.tokens.append(0)
    return plan


def sizes(plan):
    return {span.sequence: span.end - span.start for span in plan}


def test_a_long_prompt_is_chunked_beside_running_requests():
    scheduler = scheduler_for(slots=4, kv_tokens=1000, batch_tokens=32)
    (running,) = add(scheduler, 5)
    step(scheduler)
    (long,) = add(scheduler, 70)
    plans = [sizes(step(scheduler)) for _ in range(4)]
    assert plans == [{running: 1, long: size} for size in (31, 31, 8, 1)]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = scheduler_for(slots=4, kv_tokens=20_000, batch_tokens=512)
    long, short = add(scheduler, 16_000, 20)
    assert sizes(step(scheduler)) == {long: 492, short: 20}


def test_short_prompts_do_not_starve_a_long_one():
    scheduler = scheduler_for(slots=16, kv_tokens=20_000, batch_tokens=64)
    long, *_ = add(scheduler, 1000, *[30] * 15)
    assert sizes(step(scheduler))[long] == 32


def test_what_fits_passes_what_does_not_but_not_for_ever():
    scheduler = scheduler_for(slots=4, kv_tokens=100, batch_tokens=100)
    first, big, *small = add(scheduler, 60, 50, *[10] * 20)
    for _ in range(12):
        for passer in sizes(step(scheduler)).keys() & small:
            scheduler.remove(passer)
    assert scheduler.running == [first] and len(scheduler.waiting) == 11
    scheduler.remove(first)
    assert big in sizes(step(scheduler))


@pytest.mark.parametrize("heavy", [[20] * 6, [950]], ids=["slots", "cells"])
def test_a_light_tenant_takes_the_place_of_a_heavy_ones_newest(heavy):
    scheduler = scheduler_for(slots=4, kv_tokens=1000, batch_tokens=512)
    add(scheduler, *heavy, tenant="heavy")
    for _ in range(3):
        step(scheduler)
    newest, (light,) = scheduler.running[-1], add(scheduler, 60, tenant="light")
    assert sizes(step(scheduler))[light] == 60 and scheduler.waiting[0] is newest
    scheduler.remove(light)
    assert newest in sizes(step(scheduler)) and scheduler.preemptions == 1


def test_a_tenant_that_has_had_more_still_gets_a_slot_from_one_that_holds_them_all():
    scheduler = scheduler_for(slots=4, kv_tokens=1000, batch_tokens=512)
    (earlier,) = add(scheduler, 400, tenant="modest")
    step(scheduler)
    scheduler.remove(earlier)
    add(scheduler, *[2] * 8, tenant="crowd")
    step(scheduler)
    (modest,) = add(scheduler, 5, tenant="modest")
    assert modest in sizes(step(scheduler))


def test_many_streams_of_a_heavy_tenant_sit_out_a_light_ones_prompt_but_not_for_long():
    scheduler, chunking = scheduler_for(16, 9000, 512), Chunking(rows=100)
    streams = add(scheduler, *[50] * 10, tenant="heavy")
    step(scheduler, chunking)
    add(scheduler, 1000, tenant="light")
    assert [streams[0] in sizes(step(scheduler, chunking)) for _ in range(4)] == [0, 0, 0, 1]


def test_a_light_tenants_prompt_has_the_step_to_itself_and_later_steps_stay_short():
    scheduler, chunking = scheduler_for(4, 9000, 512), Chunking(rows=100)
    (heavy,) = add(scheduler, 5000, tenant="heavy")
    assert [sizes(step(scheduler, chunking)) for _ in range(2)] == [{heavy: 512}] * 2
    (light,) = add(scheduler, 30, tenant="light")
    assert sizes(step(scheduler, chunking)) == {light: 30}
    scheduler.remove(light)
    assert sizes(step(scheduler, chunking)) == {heavy: 100}


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("is_scored", [False, True])
def test_a_long_prompts_step_keeps_to_the_pause_after_another_tenants_quick_ones(
    has_stream, is_scored
):
    costs = CostModel(Speed(0.004, 2e-4, 2e-4), 0.1, cells_per_row=4000, own_attention=True)
    scheduler = Scheduler(KvCache(FakeMemory(9000)), 4, 9000, 512, scored_rows=256)

    def timed_step():  # attention is five times as dear as its arithmetic says
        plan = step(scheduler, costs.chunking())
        seconds = 0.004 + sum(
            2e-4 * (end - start) * (1 + (start + end) / 2 / 800) + 4e-4 * outputs
            for _, start, end, outputs in plan
        )
        costs.record(sum(sizes(plan).values()), True, seconds)
        costs.record_prompts(plan, seconds)
        return seconds

    add(scheduler, *[5] * has_stream, tenant="streams")
    (heavy,), longest = add(scheduler, 8000, tenant="heavy"), 0
    heavy.wanted_from = 0 if is_scored else None
    while heavy.computed < 7000:
        (light,) = add(scheduler, 140, tenant="light")
        while light.computed < 140:
            timed_step()
        scheduler.remove(light)
        longest = max(longest, *[timed_step() * (heavy.computed > 4500) for _ in range(3)])
    assert 0.04 < longest < 0.12


def test_a_step_of_a_few_rows_does_not_make_prompts_look_cheap():
    costs = CostModel(Speed(0.01, 1e-3, 1e-3), 0.1, cells_per_row=4000, own_attention=True)
    chunk = [Span(Sequence([0] * 99), 0, 45, 0)]
    before = costs.chunking().pauses(chunk)
    costs.record_prompts([chunk[0]._replace(end=3)], 0.01)
    assert costs.chunking().pauses(chunk) == before
    costs.record_prompts(chunk, 0.03)
    assert costs.chunking().pauses(chunk) < before


@pytest.mark.parametrize(("seconds", "steps"), [(0.012, 4), (0.03, 1), (0.049, 1), (0.2, 1)])
def test_a_turn_has_as_many_steps_as_fit_in_half_of_the_pause(seconds, steps):
    turns, running = Turns(0.1, by_adapters=True), [Sequence([0]), Sequence([0])]
    running[1].adapters, changes = ((0, 1.0),), []
    for _ in range(4 * steps):
        turns.choose(running)
        turns.spend(seconds)
        changes.append(turns.has_changed)
    assert changes == ([True] + [False] * (steps - 1)) * 4


def test_two_heavy_tenants_get_the_same_rows_however_many_prompts_each_has():
    scheduler = scheduler_for(slots=16, kv_tokens=100_000, batch_tokens=64)
    many, one = add(scheduler, *[5000] * 8, tenant="many"), add(scheduler, 5000, tenant="one")
    for _ in range(100):
        step(scheduler)
    assert sum(each.computed for each in many) == pytest.approx(one[0].computed, rel=0.1)


def test_admission_goes_on_when_the_last_running_sequence_is_preempted_after_making_room():
    scheduler = scheduler_for(slots=4, kv_tokens=100, batch_tokens=100)
    first, _ = add(scheduler, 5, 5)
    step(scheduler)
    scheduler.make_room()
    scheduler.preempt(first)
    assert len(step(scheduler)) == 2


@pytest.mark.parametrize(
    ("is_calibrated", "steps", "is_slow"),
    [
        (True, [0.2] * 12, True),
        (True, ([0.01] * 4 + [0.9]) * 5, True),  # throttled in bursts
        (True, [0.04] * 200, False),
        (True, [0.01] * 50 + [30] + [0.01] * 300, False),  # frozen once
        (True, [0.2] * 12 + [0.01] * 16, False),
        (False, [0.2] * 50, False),  # a plugin that has always been that slow
        (False, [0.01] + [0.2] * 12, True),
    ],
)
def test_a_worker_is_slow_if_it_keeps_far_below_its_own_pace(is_calibrated, steps, is_slow):
    pace = Pace(is_calibrated)
    for seconds in steps:
        pace.record(seconds, expected=0.01)
    assert pace.is_slow == is_slow


def test_dear_attention_does_not_make_a_worker_slow():
    costs, pace = CostModel(Speed(0.004, 2e-4, 2e-4), 0.1, cells_per_row=4000), Pace()
    for _ in range(50):
        pace.record(0.11, costs.expected_when_well(24, 8000))  # as measured, with prompt logprobs
    assert not pace.is_slow


def test_the_newest_is_preempted_and_resumes_with_all_its_tokens():
    scheduler = scheduler_for(slots=4, kv_tokens=20, batch_tokens=20)
    old, new = add(scheduler, 9, 9)
    step(scheduler)
    step(scheduler)
    plan = step(scheduler)
    assert (sizes(plan), scheduler.preemptions) == ({old: 1}, 1)
    scheduler.remove(old)
    assert sizes(step(scheduler)) == {new: 11}


def test_prompts_come_in_small_chunks_only_while_somebody_is_generating():
    scheduler, small = scheduler_for(4, 9000, 512), Chunking(rows=64, tile_rows=64, mixed_cells=100)
    (first,) = add(scheduler, 20)
    assert sizes(step(scheduler, small)) == {first: 20}
    (second,) = add(scheduler, 10 + 63 * 64)
    plans = [sizes(step(scheduler, small)) for _ in range(2)]
    assert plans == [{first: 1, second: 10}, {first: 1, second: 63}]  # the odd tokens go first
    scheduler.remove(first)
    assert sizes(step(scheduler, small)) == {second: 449}


def test_prompts_take_turns_with_streams_that_hold_many_cells():
    scheduler, small = scheduler_for(4, 9000, 512), Chunking(rows=64, tile_rows=64, mixed_cells=100)
    (stream,) = add(scheduler, 400)
    step(scheduler)
    (prompt,) = add(scheduler, 150)
    plans = [sizes(step(scheduler, small)) for _ in range(4)]
    assert plans == [{prompt: 22}, {stream: 1}, {prompt: 64}, {stream: 1}]


def test_with_our_attention_prompts_and_streams_share_every_step():
    costs = CostModel(Speed(0.01, 0.001, 0.001), 0.0505, cells_per_row=1, own_attention=True)
    scheduler = scheduler_for(4, 9000, 512)
    (stream,) = add(scheduler, 400)
    step(scheduler)
    (prompt,) = add(scheduler, 100)
    plans = [sizes(step(scheduler, costs.chunking())) for _ in range(3)]
    assert plans == [{stream: 1, prompt: size} for size in (39, 39, 22)]
    for _ in range(8):
        costs.record(24, True, 1.0)
    assert costs.chunking().rows == 24


def test_chunks_shrink_as_rows_get_dearer():
    costs = CostModel(Speed(0.01, 0.0004, 0.0004), pause_seconds=0.25, cells_per_row=1000)
    chunks = []
    for row_seconds in (0.0004, 0.001, 0.1):
        for _ in range(8):
            costs.record(128, True, 0.01 + 128 * row_seconds)
        chunks.append(costs.chunking().rows)
    assert chunks == [576, 192, 64]


@given(
    st.integers(1, 6),
    st.integers(6, 40),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 24), st.integers(0, 30)), max_size=15),
    st.randoms(use_true_random=False),
)
def test_every_sequence_ends_and_the_cache_is_never_misused(slots, budget, requests, rng):
    memory, targets = FakeMemory(64), {}
    scheduler = scheduler_for(slots, 64, budget, memory)
    for now in range(3000):
        for prompt, new, arrival in requests:
            if arrival == now:
                targets[add(scheduler, prompt, tenant=rng.choice("aab"))[0]] = prompt + new
        if targets and rng.random() < 0.02:
            scheduler.remove(aborted := rng.choice(list(targets)))
            del targets[aborted]
        if rng.random() < 0.02:
            scheduler.make_room()
        plan = step(scheduler)
        for sequence, start, end, _ in plan:
            assert start < end and 0 <= sequence.slot < slots
            for position in range(start, end):
                memory.append(sequence.slot, position, 0)
        assert memory.used <= 64
        for sequence, *_ in plan:
            if len(sequence.tokens) == targets[sequence]:
                scheduler.remove(sequence)
                del targets[sequence]
        assert sum(sizes(plan).values()) <= budget
        if now > 30 and not scheduler.has_work:
            break
    assert not targets and not memory.used


def test_a_wrong_first_measurement_is_corrected():
    costs = CostModel(Speed(0.05, 0.001), pause_seconds=0.25, cells_per_row=1000)
    for rows in [1, 4, 16] * 100:
        costs.record(rows, False, 0.01 + 0.002 * rows)
    assert (costs.speed.step, costs.speed.row) == pytest.approx((0.01, 0.002), rel=0.2)
