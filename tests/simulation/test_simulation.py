"""A seed that fails here is replayed by `python -m tests.simulation --seed N`."""

import logging
from collections import Counter

import pytest

from tests.simulation.world import World
from tokenloom.router.client.calls import Calls
from tokenloom.router.core import detokenizer_pool
from tokenloom.router.core.detokenizer_pool import DetokenizerPool
from tokenloom.router.records.requests import Request
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.scheduling.scheduler import Scheduler


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_300_seeds_keep_every_invariant():
    tally = Counter()
    for seed in range(300):
        try:
            tally += World(seed).run().tally
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert len([name for name in tally if name.endswith(("killed", "frozen", "cut off"))]) == 11
    assert tally["migrations"] > 200 and tally["answered"] > 0.85 * 300 * 24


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


@pytest.mark.parametrize(
    "plant",
    [
        same_id_for_each_attempt,
        continuation_without_the_prompts_length,
        decoders_not_rebuilt,
        frames_in_flight_forgotten,
        text_from_before_a_start_over_accepted,
        client_resumes_from_the_start,
        aborted_requests_keep_their_cells,
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(300):
            World(seed).run()
