"""A seed that fails here is replayed by `python -m tests.simulation --scenario NAME --seed N`."""

import logging
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec import structs

from tests.simulation.scale import Costs, Scale
from tests.simulation.scenarios import SCENARIOS
from tests.simulation.world import World
from tokenloom.protocol.engine.images import cell_ids
from tokenloom.protocol.engine.reports import Speed, cache_namespace
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.client.calls import Calls
from tokenloom.router.core import admission, detokenizer_pool, layouts
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.core.dispatcher import Dispatcher
from tokenloom.router.core.pool import Pool
from tokenloom.router.core.state import RouterState
from tokenloom.router.placement.placer import Placer
from tokenloom.router.records import requests
from tokenloom.router.records.calls import Sender
from tokenloom.router.records.parts import Part
from tokenloom.router.records.requests import Request
from tokenloom.router.records.revisions import Revision
from tokenloom.runtime.tenants import Tenant, Usage
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.scheduling import request as worker_request
from tokenloom.worker.scheduling.pace import Pace
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.transfer import chunks
from tokenloom.worker.transfer.fetcher import Fetcher


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def run(scenario, seeds):
    tally = Counter()
    for seed in range(seeds):
        try:
            tally += SCENARIOS[scenario](seed).run().tally
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    return tally


def test_300_seeds_keep_every_invariant():
    tally = run("crashes", 300)
    assert len([name for name in tally if name.endswith(("killed", "frozen", "cut off"))]) == 11
    assert tally["migrations"] > 200 and tally["answered"] > 0.85 * 300 * 24
    assert tally["progress reports"] > 1000


@pytest.mark.parametrize(
    ("scenario", "events"),
    [
        ("sick-workers", ["workers failing", "workers flaky", "workers slow", "found set aside"]),
        ("deadly-requests", ["deadly requests refused", "migrations"]),
        ("hostile-tenants", ["floods refused"]),
        ("rollouts", ["rollouts of weights", "rollouts of vocabulary", "rollouts of template"]),
    ],
)
def test_each_guarantee_holds(scenario, events):
    tally = run(scenario, 20)
    assert all(tally[event] for event in events) and tally["answered"] > 200


def test_embeddings_images_and_adapters_keep_every_invariant():
    tally = run("mixed-tasks", 24)
    assert tally["embed calls answered"] > 150 and tally["rerank calls answered"] > 60
    assert tally["answered with images"] > 200 and tally["answered with adapters"] > 200
    assert tally["calls spread over workers"] > 20 and tally["embedder rollouts"]
    assert tally["migrations"] > 50 and tally["workers killed"] > 20
    assert tally["fetches done"] > 10


def test_a_query_does_not_wait_for_another_tenants_corpus():
    assert run("embedding-floods", 4)["embed calls answered"] > 60


def test_transfers_and_their_faults_keep_every_invariant():
    tally = run("transfers", 40)
    outcomes = ["done", "missing", "late", "damaged", "unreachable", "avoided", "cancelled"]
    assert all(tally[f"fetches {outcome}"] for outcome in outcomes), tally
    assert tally["fetches done"] > 200 and tally["answered"] > 0.85 * 40 * 40
    assert tally["prefill workers killed"] and tally["decode workers killed"]


def test_a_rolling_restart_computes_next_to_nothing_again():
    assert run("rolling-restarts", 10)["workers stopped"] >= 20


def test_the_run_that_is_timed_counts_what_is_computed_twice():
    costs = Costs(Speed(0.005, 0.0005, 0.001), 23_000, 1e-5, 1e9)
    off, on = (Scale(costs, 3, "round-robin", has).measure(12, True)[0] for has in (False, True))
    assert 1 <= on < 1.2 and off > 1.5


def test_a_seed_replays_exactly():
    first, again, other = (World(seed).run().clock.trace for seed in (1, 1, 2))
    assert first == again != other


def same_id_for_each_attempt(patch):
    begin_attempt = Request.begin_attempt

    def planted(request):
        rid = getattr(request, "rid", None)
        begin_attempt(request)
        request.rid = rid or request.rid

    patch.setattr(Request, "begin_attempt", planted)


def continuation_without_the_prompts_length(patch):
    for_worker = Request.for_worker

    def planted(request, worker):
        asked = for_worker(request, worker)
        return asked._replace(prompt_length=len(asked.tokens))

    patch.setattr(Request, "for_worker", planted)


def decoders_not_rebuilt(patch):
    opening = detokenizer_pool._opening
    patch.setattr(
        detokenizer_pool, "_opening", lambda request, _, origin: opening(request, [], origin)
    )


def frames_in_flight_forgotten(patch):
    remove = DetokenizerPool.remove

    def planted(detokenizers, peer, now):
        if peer in detokenizers.members:
            detokenizers.members[peer].unanswered.clear()
        remove(detokenizers, peer, now)

    patch.setattr(DetokenizerPool, "remove", planted)


def text_from_before_a_start_over_accepted(patch):
    accepts = DetokenizerPool.accepts
    patch.setattr(DetokenizerPool, "accepts", lambda *arguments: accepts(*arguments) or True)


def client_resumes_from_the_start(patch):
    send_again = Calls._send_again

    def planted(calls, inbox, send):
        inbox.answers = {index: [] for index in inbox.answers}
        send_again(calls, inbox, send)

    patch.setattr(Calls, "_send_again", planted)


def aborted_requests_keep_their_cells(patch):
    abort = Engine._abort

    def planted(engine, request, reason):
        with patch.context() as inner:
            inner.setattr(Scheduler, "_release", lambda *_: None)
            abort(engine, request, reason)

    patch.setattr(Engine, "_abort", planted)


def failed_requests_not_tried_again(patch):
    patch.setattr(Dispatcher, "retry", lambda _, failed, *__: list(failed))


def slowness_not_noticed(patch):
    patch.setattr(Pace, "record", lambda *_: None)


def trials_beside_other_suspects(patch):
    patch.setattr(Dispatcher, "_check_and_send", Dispatcher._send)


def usage_not_counted(patch):
    patch.setattr(Usage, "charge", lambda *_: None)


def options_not_counted_as_memory(patch):
    patch.setattr(admission, "_memory_of_options", lambda _: 0)


def other_weights_taken_for_the_same(patch):
    patch.setattr(Revision, "may_be", lambda one, other: one.tokenizer == other.tokenizer)


def last_old_worker_not_waited_for(patch):
    patch.setattr(Placer, "is_needed", lambda *_: False)


def answers_resumed_on_any_revision(patch):
    has = Pool.has
    patch.setattr(Pool, "has", lambda pool, vocabulary, _: has(pool, vocabulary, ""))


def adapters_share_a_cache(patch):
    patch.setattr(worker_request, "cache_namespace", lambda _: cache_namespace(GenerationOptions()))


def images_of_one_size_share_their_cells(patch):
    patch.setattr(layouts, "cell_ids", lambda _, chunk, count: cell_ids(b"", chunk, count))


def files_not_needed_of_a_worker(patch):
    patch.setattr(requests, "files_as_features", lambda *_: frozenset())


def parts_joined_as_they_come(patch):
    answer = Part.answer
    patch.setattr(Part, "answer", lambda part, data: structs.replace(answer(part, data), start=0))


def parts_keep_their_tenants_slots(patch):
    record_vectors = Dispatcher.record_vectors

    def planted(dispatcher, rid, data):
        if part := dispatcher.find(rid):
            dispatcher._pool_of(part).placer._held.add(part.call.tenant, 1)
        return record_vectors(dispatcher, rid, data)

    patch.setattr(Dispatcher, "record_vectors", planted)


def parts_not_told_apart_by_tenant(patch):
    patch.setattr(Sender, "tenant", lambda *_: Tenant("everyone"))


def checksums_not_compared(patch):
    patch.setattr(chunks, "zlib", SimpleNamespace(crc32=lambda *_: 0))


def sources_awaited_for_ever(patch):
    patch.setattr(Fetcher, "_lateness", lambda *_: "")


def leaving_workers_not_waited_for(patch):
    patch.setattr(RouterState, "_is_source", lambda *_: False)


@pytest.mark.parametrize(
    ("scenario", "plant", "symptom"),
    [
        ("crashes", same_id_for_each_attempt, ""),
        ("crashes", continuation_without_the_prompts_length, ""),
        ("crashes", decoders_not_rebuilt, ""),
        ("crashes", frames_in_flight_forgotten, ""),
        ("crashes", text_from_before_a_start_over_accepted, ""),
        ("crashes", client_resumes_from_the_start, ""),
        ("crashes", aborted_requests_keep_their_cells, ""),
        ("sick-workers", failed_requests_not_tried_again, "cost a request"),
        ("sick-workers", slowness_not_noticed, "kept its work"),
        ("deadly-requests", trials_beside_other_suspects, "a neighbour"),
        ("hostile-tenants", usage_not_counted, "had to wait"),
        ("hostile-tenants", options_not_counted_as_memory, "too much memory"),
        ("rollouts", other_weights_taken_for_the_same, "wrong model"),
        ("rollouts", last_old_worker_not_waited_for, "cost a request"),
        ("rollouts", answers_resumed_on_any_revision, "wrong model"),
        ("mixed-tasks", adapters_share_a_cache, "wrong model"),
        ("mixed-tasks", images_of_one_size_share_their_cells, "wrong model"),
        ("mixed-tasks", files_not_needed_of_a_worker, "cannot serve"),
        ("mixed-tasks", parts_joined_as_they_come, "wrong vectors"),
        ("mixed-tasks", parts_keep_their_tenants_slots, "slot leaked"),
        ("embedding-floods", parts_not_told_apart_by_tenant, "had to wait"),
        ("transfers", checksums_not_compared, "a splice|a gap"),
        ("transfers", sources_awaited_for_ever, "never ended"),
        ("rolling-restarts", leaving_workers_not_waited_for, "computed again"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, scenario, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom or None):
        run(scenario, 300)
