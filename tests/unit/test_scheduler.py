from hypothesis import given
from hypothesis import strategies as st

from tokenloom.worker.scheduler import Scheduler, Sequence


def add(scheduler, *lengths):
    sequences = [Sequence([0] * length) for length in lengths]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler):
    plan = scheduler.schedule()
    scheduler.record(plan)
    for span in plan.spans:
        if not span.sequence.pending:
            span.sequence.tokens.append(0)
    return plan


def sizes(plan):
    return {span.sequence: span.end - span.start for span in plan.spans}


def test_a_long_prompt_is_chunked_beside_running_requests():
    scheduler = Scheduler(slots=4, kv_tokens=1000, batch_tokens=32)
    (running,) = add(scheduler, 5)
    step(scheduler)
    (long,) = add(scheduler, 70)
    plans = [sizes(step(scheduler)) for _ in range(4)]
    assert plans == [{running: 1, long: size} for size in (31, 31, 8, 1)]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(slots=4, kv_tokens=20_000, batch_tokens=512)
    long, short = add(scheduler, 16_000, 20)
    assert sizes(step(scheduler)) == {long: 492, short: 20}


def test_short_prompts_do_not_starve_a_long_one():
    scheduler = Scheduler(slots=16, kv_tokens=20_000, batch_tokens=64)
    long, *_ = add(scheduler, 1000, *[30] * 15)
    assert sizes(step(scheduler))[long] == 32


def test_admission_waits_for_free_cells_and_keeps_order():
    scheduler = Scheduler(slots=4, kv_tokens=100, batch_tokens=100)
    first, big, small = add(scheduler, 60, 50, 5)
    assert sizes(step(scheduler)) == {first: 60}
    scheduler.remove(first)
    plan = step(scheduler)
    assert (plan.wipe_slots, sizes(plan)) == ([0], {big: 50, small: 5})


def test_the_newest_is_preempted_and_resumes_with_all_its_tokens():
    scheduler = Scheduler(slots=4, kv_tokens=20, batch_tokens=20)
    old, new = add(scheduler, 9, 9)
    step(scheduler)
    step(scheduler)
    plan = step(scheduler)
    assert (plan.wipe_slots, sizes(plan), scheduler.preemptions) == ([1], {old: 1}, 1)
    scheduler.remove(old)
    assert sizes(step(scheduler)) == {new: 11}


def test_removing_frees_the_slot_at_the_next_step():
    scheduler = Scheduler(slots=1, kv_tokens=100, batch_tokens=10)
    running, waiting = add(scheduler, 50, 5)
    step(scheduler)
    scheduler.remove(running)
    scheduler.remove(waiting)
    assert scheduler.has_work
    assert step(scheduler) == ([0], [])
    assert not scheduler.has_work


@given(
    st.integers(1, 6),
    st.integers(6, 40),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 24), st.integers(0, 30)), max_size=15),
    st.randoms(use_true_random=False),
)
def test_every_sequence_ends_and_the_cache_is_never_misused(slots, budget, requests, rng):
    scheduler = Scheduler(slots, kv_tokens=64, batch_tokens=budget)
    cache, targets = {}, {}
    for now in range(3000):
        for prompt, new, arrival in requests:
            if arrival == now:
                targets[add(scheduler, prompt)[0]] = prompt + new
        if targets and rng.random() < 0.02:
            scheduler.remove(aborted := rng.choice(list(targets)))
            del targets[aborted]
        if rng.random() < 0.02:
            scheduler.make_room()
        plan = step(scheduler)
        for slot in plan.wipe_slots:
            cache.pop(slot, None)
        for sequence, start, end, _ in plan.spans:
            assert cache.get(sequence.slot, (sequence, 0)) == (sequence, start)
            assert start < end and 0 <= sequence.slot < slots
            cache[sequence.slot] = (sequence, end)
            if len(sequence.tokens) == targets[sequence]:
                scheduler.remove(sequence)
                del targets[sequence]
        assert sum(sizes(plan).values()) <= budget
        assert sum(length for _, length in cache.values()) <= 64
        if now > 30 and not scheduler.has_work:
            break
    assert not targets and not cache
