"""One seeded run: requests and faults, and the invariants that must survive them."""

import random
from collections import Counter

from tests.simulation.model import expected_answer
from tests.simulation.network import Clock
from tests.simulation.nodes import Client, Detokenizer, Router, Worker
from tests.support.fake_engine import TOKENIZER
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

_OPENINGS = ["", "you are a helpful model ", "answer briefly "]
_SETTLING_SECONDS, _HANG_SECONDS = 30, 300


class World:
    def __init__(self, seed, workers=None, requests=24, longest_answer=24):
        self.rng = rng = random.Random(seed)
        self.clock = Clock(rng)
        self.tally = Counter()
        self._unasked, self._longest_answer = requests, longest_answer
        self._open = {}  # by inbox, its client
        self._last_ending = 0.0
        count = workers or rng.randint(1, 4)
        self.routers = [self._new_router() for _ in range(rng.randint(1, 2))]
        self.detokenizers = [
            [Detokenizer(self, number) for _ in range(rng.randint(1, 2))]
            for number in range(len(self.routers))
        ]
        self.workers = [Worker(self) for _ in range(count)]
        self.clients = [Client(self) for _ in range(2 + count // 50)]
        self._is_large = count > 50
        self._arrival_seconds = 0.04 / count if self._is_large else 0.3
        self._fault_seconds = 20 / count if self._is_large else rng.choice([0.5, 2])

    def run(self):
        self.clock.after(0, self._ask)
        self.clock.after(0.5, self._cause_faults)
        self.clock.after(_HANG_SECONDS, self._check_progress)
        self.clock.run_until(lambda: not self._unasked and not self._open)
        self.clock.run_for(_SETTLING_SECONDS)
        self._check_nothing_leaked()
        return self

    def _new_router(self):
        self.tally["routers started"] += 1
        return Router(self, f"r{self.tally['routers started']}")

    def _ask(self):
        rng = self.rng
        self._unasked -= 1
        if self._unasked:
            self.clock.after(rng.expovariate(1 / self._arrival_seconds), self._ask)
        text = rng.choice(_OPENINGS) + "".join(rng.choices("abc", k=rng.randint(1, 4)))
        ids, chat = TOKENIZER.encode(text), Chat(ChatPrompt([{"role": "user", "content": text}]))
        (prompt,) = rng.choices([TokenPrompt(ids), TextPrompt(text), chat], [4, 1, 1])
        # Each of these first letters is held back, until the next shows whether it is a stop.
        stops = [a + rng.choice("abcdef") for a in "abcdefghijkl"] if rng.random() < 0.3 else None
        options = GenerationOptions(
            max_new_tokens=rng.randint(1, self._longest_answer),
            stop=stops,
            top_k=rng.choice([1, 1, 1, 5]),
            seed=rng.randrange(1000),
            n=2 if rng.random() < 0.1 else 1,
        )
        client = rng.choice(self.clients)
        call = CallOptions(
            tenant=rng.choice(["", "", "a", "b"]),
            priority=rng.choice([0, 0, 1]),
            deadline=1.0 if rng.random() < 0.05 else None,
        )
        inbox = client.calls.start(Generate.of(0, prompt, call, options))
        self._open[inbox] = client
        self._await_ending(inbox, call, options, ids)
        if rng.random() < 0.05:
            self.clock.after(rng.random(), self._cancel, inbox)

    def _await_ending(self, inbox, call, options, prompt):
        def on_reply():
            inbox.on_reply = on_reply
            assert inbox in self._open, "a reply came after the end"
            if not inbox.answers:
                del self._open[inbox]
                self._last_ending = self.clock.now
                replies = [each for each in inbox.replies if not isinstance(each, Accepted)]
                self.tally[self._judge(call, options, prompt, replies)] += 1

        inbox.on_reply = on_reply

    def _judge(self, call, options, prompt, replies):
        error = None if isinstance(replies[-1], Chunk) else replies.pop()
        for index in range(options.n):
            tokens, text = expected_answer(prompt, options, index)
            chunks = [chunk for chunk in replies if chunk.index == index]
            got = [token for chunk in chunks for token in chunk.token_ids]
            said = "".join(chunk.text for chunk in chunks)
            endings = [chunk for chunk in chunks if chunk.finish_reason]
            if error and not endings:
                assert got == tokens[: len(got)] and text.startswith(said), "a gap or a repeat"
                continue
            assert (got, said) == (tokens, text), "a gap or a repeat"
            assert endings == chunks[-1:], "an answer must end exactly once"
            counts = endings[0].prompt_tokens, endings[0].completion_tokens
            assert counts == (len(prompt), len(tokens)), "wrong counts"
        if error is None:
            return "answered"
        if isinstance(error, DeadlineExceeded) and call.deadline:
            return "past their deadline"
        assert "two workers in a row" in str(error), f"lost: {error}"
        return "failed after two lost workers"

    def _cancel(self, inbox):
        if client := self._open.pop(inbox, None):
            client.calls.cancel(inbox)
            self.tally["cancelled"] += 1

    def _cause_faults(self):
        if not self._unasked:
            return
        rng = self.rng
        self.clock.after(rng.expovariate(1 / self._fault_seconds), self._cause_faults)
        number = rng.randrange(len(self.routers))
        rare = 0.01 if self._is_large else 1  # there are far more workers than anything else
        groups = {
            "worker": (self.workers, lambda: Worker(self)),
            "router": (self.routers, self._new_router),
            "detokenizer": (self.detokenizers[number], lambda: Detokenizer(self, number)),
            "client": (self.clients, None),
        }
        (kind,) = rng.choices(list(groups), [3, rare, 2 * rare, rare])
        group, replacement = groups[kind]
        place = rng.randrange(len(group))
        victim, seconds = group[place], rng.choice([0.3, 2, 4, 8, 12])
        faults = ["frozen", "cut off", *["killed"] * 2 * (replacement is not None)]
        fault = rng.choice(faults + ["stuck", "stopped"] * (kind == "worker"))
        if not victim.is_alive or victim.is_frozen or getattr(victim, "is_going", False):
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
            self.clock.after(
                0.6 + rng.random() * 2, lambda: group.__setitem__(place, replacement())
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
            assert not any(w.requests or w.is_stalled for w in status.workers), "a slot leaked"
            for each in state.detokenizers.members.values():
                assert not (each.streams or each.unanswered), "a frame leaked"
        for detokenizer in (each for group in self.detokenizers for each in group):
            assert not len(detokenizer.state.streams), "a decoder leaked"
        for worker in self.workers:
            counters = worker.engine.counters()
            assert not (counters["num_running"] or counters["num_waiting"]), "a request leaked"
            worker.engine.flush_caches()
            assert not worker.memory.used, "KV cells leaked"
