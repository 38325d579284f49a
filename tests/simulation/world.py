"""One seeded run: requests and faults, and the invariants that must survive them."""

import random
from collections import Counter
from itertools import chain
from typing import NamedTuple

from tests.simulation.model import FIRST, KV_TOKENS, SLOTS, Backend, expected_answer
from tests.simulation.network import Clock
from tests.simulation.nodes import Client, Detokenizer, Router, Worker
from tokenloom.protocol.client_wire import (
    Accepted,
    Chat,
    ChatPrompt,
    Chunk,
    Generate,
    TextPrompt,
    TokenPrompt,
)
from tokenloom.protocol.errors import DeadlineExceeded
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.router.client.progress import ProgressFilter

_OPENINGS = ["", "you are a helpful model ", "answer briefly "]
_SETTLING_SECONDS, _HANG_SECONDS = 70, 300


class Asked(NamedTuple):
    text: str
    form: str  # ids, text or chat
    call: CallOptions
    options: GenerationOptions
    images: tuple[bytes, ...] = ()
    at: float = 0.0

    tint = 0  # of its adapters

    def message(self, may_watch):
        is_watched = may_watch and (self.options.seed or 0) % 2 == 1
        wishes = {"return_progress": is_watched, "images": self.images}
        return Generate.of(0, self.prompt, self.call, self.options, **wishes)

    @property
    def prompt(self):
        if self.form == "chat":
            return Chat(ChatPrompt([{"role": "user", "content": self.text}]))
        return TextPrompt(self.text) if self.form == "text" else TokenPrompt(self.ids(FIRST))

    def ids(self, release):
        return release.tokenizer.encode(release.opening * (self.form == "chat") + self.text)


class World:
    """Processes are killed, frozen, cut off and stopped. Subclasses cause other trouble."""

    is_vocabulary_fixed = True
    expected_models = ()
    max_requests = 1 << 20
    policy, long_prompt_tokens = "cache-aware", 40
    row_seconds = 0.0  # that each row adds to a step, as a worker times it
    slots, kv_tokens = SLOTS, KV_TOKENS
    host_bytes = 2000  # of each worker, where a cell takes about 12
    asks_for_progress = True  # in every other call

    def __init__(self, seed, workers=None, requests=24, longest_answer=24, routers=None):
        self.rng = rng = random.Random(seed)
        self.clock = Clock(rng)
        self.tally = Counter()
        self.releases = [FIRST]
        self.unasked, self._longest_answer = requests, longest_answer
        self.sources = {}  # by address, the links of each worker that takes part in transfers
        self.open = {}  # by inbox, its client
        self._last_ending = 0.0
        count = workers or rng.randint(1, 4)
        self.routers = [self.new_router() for _ in range(routers or rng.randint(1, 2))]
        self.detokenizers = [
            [Detokenizer(self, number) for _ in range(rng.randint(1, 2))]
            for number in range(len(self.routers))
        ]
        self.workers = list(map(self.new_worker, range(count)))
        self.clients = [Client(self) for _ in range(2 + count // 50)]
        self._is_large = count > 50
        self.arrival_seconds = 0.04 / count if self._is_large else 0.3
        self._fault_seconds = 20 / count if self._is_large else rng.choice([0.5, 2])

    def run(self):
        self.clock.after(0, self._ask)
        self.clock.after(0.5, self.cause_trouble)
        self.clock.after(_HANG_SECONDS, self._check_progress)
        self.clock.run_until(lambda: not self.unasked and not self.open)
        self.clock.run_for(_SETTLING_SECONDS)
        self._check_nothing_leaked()
        for links in self.sources.values():
            self.tally.update(links.tally())
        return self

    def new_router(self):
        self.tally["routers started"] += 1
        return Router(self, f"r{self.tally['routers started']}")

    def new_worker(self, place):
        return Worker(self)

    def takes_part(self):
        """Whether the next worker has transfers, which one of the first release has not."""
        return self.tally["workers started"] % 5 > 0

    def next_role(self):
        return "both"

    def tamper(self, payload):
        """What arrives of a message from one worker to another that fetches."""
        return [payload]

    def _ask(self):
        rng = self.rng
        self.unasked -= 1
        if self.unasked:
            self.clock.after(rng.expovariate(1 / self.arrival_seconds), self._ask)
        inbox = self.start(rng.choice(self.clients), self.next_request())
        if rng.random() < 0.05:
            self.clock.after(rng.random(), self.cancel, inbox)

    def next_request(self):
        rng = self.rng
        text = rng.choice(_OPENINGS) + "".join(rng.choices("abc", k=rng.randint(1, 4)))
        # Each of these first letters is held back, until the next shows whether it is a stop.
        stops = [a + rng.choice("abcdef") for a in "abcdefghijkl"] if rng.random() < 0.3 else None
        options = GenerationOptions(
            max_new_tokens=rng.randint(1, self._longest_answer),
            stop=stops,
            top_k=rng.choice([1, 1, 1, 5]),
            seed=rng.randrange(1000),
            n=2 if rng.random() < 0.1 else 1,
        )
        call = CallOptions(
            tenant=rng.choice(["", "", "a", "b"]),
            priority=rng.choice([0, 0, 1]),
            deadline=1.0 if rng.random() < 0.05 else None,
        )
        return Asked(text, *rng.choices(["ids", "text", "chat"], [4, 1, 1]), call, options)

    def start(self, client, asked):
        def on_reply():
            inbox.on_reply = on_reply
            assert inbox in self.open, "a reply came after the end"
            if not inbox.answers:
                del self.open[inbox]
                self._last_ending = self.clock.now
                replies = [each for each in inbox.replies if not isinstance(each, Accepted)]
                if isinstance(call, Generate) and call.return_progress:
                    replies = self._check_progress_reports(replies)
                self.tally[self.judge(asked, replies)] += 1

        asked = asked._replace(at=self.clock.now)
        call = asked.message(self.asks_for_progress)
        inbox = client.calls.start(call)
        self.open[inbox], inbox.on_reply = client, on_reply
        return inbox

    def _check_progress_reports(self, replies):
        """Checks the progress that a caller would see, and returns the other replies."""
        shown, told = ProgressFilter(), {}
        chunks = [each for each in replies if isinstance(each, Chunk)]
        self.tally["progress reports"] += sum(bool(chunk.progress) for chunk in chunks)
        for chunk in chain.from_iterable(map(shown.feed, chunks)):
            before, now = told.get(chunk.index), chunk.progress
            if now is None:
                assert before.processed == before.total, "a token came before its prompt was read"
            else:
                is_right = (
                    now.processed > before.processed if before else now.processed == now.cached
                )
                assert is_right, "progress went backwards, or began in the middle"
                told[chunk.index] = now
        return [each for each in replies if not getattr(each, "progress", None)]

    def judge(self, asked, replies):
        error = None if isinstance(replies[-1], Chunk) else replies.pop()
        releases = self.releases_for(asked)
        assert any(_is_answer(each, asked, replies, error) for each in releases), (
            "a gap, a repeat, a wrong count or the wrong model"
        )
        if error is None:
            return "answered"
        if isinstance(error, DeadlineExceeded) and asked.call.deadline:
            return "past their deadline"
        return self.excuse(asked, error)

    def releases_for(self, asked):
        return self.releases

    def excuse(self, asked, error):
        assert "two workers in a row" in str(error), f"lost: {error}"
        return "failed after two lost workers"

    def cancel(self, inbox):
        if client := self.open.pop(inbox, None):
            client.calls.cancel(inbox)
            self.tally["cancelled"] += 1

    def cause_trouble(self):
        if not self.unasked:
            return
        rng = self.rng
        self.clock.after(rng.expovariate(1 / self._fault_seconds), self.cause_trouble)
        number = rng.randrange(len(self.routers))
        rare = 0.01 if self._is_large else 1  # there are far more workers than anything else
        groups = {
            "worker": (self.workers, lambda: self.new_worker(place)),
            "router": (self.routers, self.new_router),
            "detokenizer": (self.detokenizers[number], lambda: Detokenizer(self, number)),
            "client": (self.clients, None),
        }
        (kind,) = rng.choices(list(groups), [3, rare, 2 * rare, rare])
        group, replacement = groups[kind]
        place = rng.randrange(len(group))
        victim, seconds = group[place], rng.choice([0.3, 2, 4, 8, 12])
        faults = ["frozen", "cut off", *["killed"] * 2 * (replacement is not None)]
        fault = rng.choice(faults + ["stuck", "stopped"] * (kind == "worker"))
        if not victim.is_alive or victim.is_frozen or victim.is_going:
            return
        self.tally[f"{kind}s {fault}"] += 1
        if fault in ("frozen", "stuck"):
            victim.freeze(seconds, answers_heartbeats=fault == "stuck")
        elif fault == "cut off":
            for end in list(victim.ends):
                end.cut(seconds)
        else:
            victim.is_going = True
            victim.kill() if fault == "killed" else victim.leave()
            self.replace(group, place, replacement)

    def replace(self, group, place, replacement):
        self.clock.after(
            0.6 + self.rng.random() * 2, lambda: group.__setitem__(place, replacement())
        )

    def _check_progress(self):
        assert self.clock.now - self._last_ending < _HANG_SECONDS, "a request never ended"
        self.clock.after(_HANG_SECONDS, self._check_progress)

    def _check_nothing_leaked(self):
        for router in self.routers:
            state, status = router.state, router.state.status()
            self.tally["migrations"] += status.migrations
            assert status.ready and len(status.workers) == len(self.workers), (
                "somebody never rejoined"
            )
            assert not (status.open_requests or status.queued_requests), "a call leaked"
            assert not (state.dispatcher.requests or state.detokenizers.backlogs), (
                "a journal leaked"
            )
            assert not any(w.requests or w.ailment for w in status.workers), "a slot leaked"
            assert not state.dispatcher.suspects.requests, "a suspect leaked"
            assert len(state.models.pools) == len(self.expected_models or [""]), "a revision leaked"
            _check_nothing_is_charged(state)
            assert not (state._warm_ups._open or state._warm_ups._leavers), "a warm-up leaked"
            for each in state.detokenizers.members.values():
                assert not (each.streams or each.unanswered), "a frame leaked"
        for detokenizer in (each for group in self.detokenizers for each in group):
            assert not len(detokenizer.state.streams), "a decoder leaked"
        for worker in self.workers:
            counters = worker.engine.counters()
            assert not (counters["num_running"] or counters["num_waiting"]), "a request leaked"
            assert not (worker.peers and worker.peers.transfers.is_active), "a transfer leaked"
            worker.engine.flush_caches()
            if isinstance(worker.backend, Backend):
                assert not worker.backend.memory.used, "KV cells leaked"


def _check_nothing_is_charged(state):
    admission = state._admission
    assert not (admission._requests.held or admission._memory.held), "a tenant's charge leaked"
    assert not state._calls._postponed, "a postponed call leaked"
    for placer in (pool.placer for pool in state.models.pools.values()):
        assert not (placer.crowding or placer._held), "a tenant's slot leaked"
        for load in placer.loads.values():
            assert not (load.unprefilled or load.adapter_sets or load.trial), "a load leaked"
            assert not (load.supplies or load.supplying), "a source leaked"


def _is_answer(release, asked, replies, error):
    """Whether all the chunks are this release's answers, or their beginnings after an error."""
    prompt = asked.ids(release)
    for index in range(asked.options.n):
        chunks = [chunk for chunk in replies if chunk.index == index]
        if error and not chunks:
            continue
        tokens, text = expected_answer(release, prompt, asked.options, index, asked.tint)
        got = [token for chunk in chunks for token in chunk.token_ids]
        said = "".join(chunk.text for chunk in chunks)
        endings = [chunk for chunk in chunks if chunk.finish_reason]
        if error and not endings:
            is_right = got == tokens[: len(got)] and text.startswith(said)
        else:
            assert endings == chunks[-1:], "an answer must end exactly once"
            counts = endings[0].prompt_tokens, endings[0].completion_tokens
            is_right = (got, said, *counts) == (tokens, text, len(prompt), len(tokens))
        if not is_right:
            return False
    return True
