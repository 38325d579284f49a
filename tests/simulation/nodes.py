"""Each process: production logic, with the simulated network in place of its sockets."""

import hashlib
import itertools
import math
from functools import partial

from msgspec import structs

from tests.simulation.equipment import Equipment, size_of
from tests.simulation.model import Crash, tokenizer_of, vocabulary_of
from tests.simulation.network import End, Process, connect
from tests.simulation.peers import PeerLinks, is_about_transfers
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Chat, Inputs, TextPrompt, ToClient
from tokenloom.protocol.codec import Decoder, decode_output, encode
from tokenloom.protocol.detokenizer_wire import (
    VERSION,
    DetokenizerHello,
    ToDetokenizer,
)
from tokenloom.protocol.engine.embeddings import PooledBatch
from tokenloom.protocol.engine.handshake import ReadyResponse
from tokenloom.protocol.engine.images import ImageLayout
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.router.client.calls import Calls
from tokenloom.router.core.state import RouterState
from tokenloom.router.detokenizer.state import DetokenizerState
from tokenloom.router.records.prompts import decode_peer
from tokenloom.router.records.workers import WorkerKey
from tokenloom.router.tokenizer.inputs import InputEncoder
from tokenloom.router.tokenizer.jobs import PlacedImage, PromptParts
from tokenloom.runtime.prefix_tree import pack
from tokenloom.worker.connection.handler import MessageHandler

_RETRY_SECONDS, _STEP_SECONDS = 0.2, 0.05

_decode_prompt = Decoder(TextPrompt | Chat | Inputs)
_decode_order = Decoder(ToDetokenizer)
_decode_reply = Decoder(ToClient)


class Router(Process):
    def __init__(self, world, name):
        super().__init__(world.clock)
        fixed = vocabulary_of(0) if world.is_vocabulary_fixed else None
        self.state = RouterState(
            self,
            name,
            fixed,
            world.policy,
            world.max_requests,
            world.expected_models,
            long_prompt_tokens=world.long_prompt_tokens,
        )
        self._sizes = world.slots, world.kv_tokens
        self._tokenizers = {self.state.models.fixed_name: tokenizer_of(0)}
        self._peers, self._workers, self._jobs = {}, {}, set()
        self._numbers = itertools.count()
        self._last = self.clock.now
        self._tick()

    @property
    def is_up(self):
        return self.is_alive and not self.is_frozen

    def accept_peer(self, key=""):
        peer = b"%d" % next(self._numbers)

        def on_message(payload):
            self._awake().peer_message(peer, decode_peer(payload), len(payload), key)

        def on_close():
            del self._peers[peer]
            self._awake().peer_lost(peer)

        end = self._peers[peer] = End(self, limits.SILENT_PEER_SECONDS, on_message, on_close)
        return end

    def accept_worker(self, name, facts):
        """Its input and its output, which are separate connections."""
        key = WorkerKey(next(self._numbers), b"")

        def on_output(payload):
            message = decode_output(payload)
            if isinstance(message, WorkerReport):
                self._awake().worker_report(key, message)
            elif isinstance(message, PooledBatch):
                self._awake().worker_vectors(key, message)
            elif isinstance(message, ImageLayout):
                self._awake().worker_layout(key, message)
            else:
                self._awake().worker_frame(key, message, payload)

        def on_close():
            del self._workers[key]
            self._awake().worker_lost(key)

        self._workers[key] = End(self, limits.FROZEN_SECONDS, None, on_close)
        slots, cells = self._sizes
        ready = ReadyResponse(cells, max_num_seqs=slots, instance_id=name, tokenloom=facts)
        ready.kv_cache_size_tokens, ready.max_num_batched_tokens = cells, min(cells // 4, 512)
        self.later(0, lambda: key in self._workers and self._awake().worker_joined(key, ready))
        return self._workers[key], End(self, limits.FROZEN_SECONDS, on_output, lambda: None)

    def send_peer(self, peer, payload):
        if peer in self._peers:
            self._peers[peer].send(payload)

    def send_worker(self, key, kind, payload):
        if key in self._workers:
            self._workers[key].send(kind, payload)

    def load_tokenizer(self, key, source):
        number = int(source.contents)
        self._tokenizers[key] = tokenizer_of(number)
        self.later(0.3, lambda: self._awake().vocabulary_loaded(key, vocabulary_of(number)))

    def expect_loads(self, are_coming):
        pass

    def unload_tokenizer(self, key):
        del self._tokenizers[key]

    def tokenize(self, key, job, tenant, payload, settings):
        def done():
            if job in self._jobs:
                self._jobs.remove(job)
                ids, parts = _tokenized(self._tokenizers[key], _decode_prompt(payload), settings)
                self._awake().prompt_encoded(job, pack(ids), None, parts)

        self._jobs.add(job)
        self.later(self.clock.rng.random() * 0.05, done)

    def cancel_tokenize(self, key, job):
        self._jobs.remove(job)

    def _awake(self):
        self.state.advance(min(self.clock.now - self._last, 1))
        self._last = self.clock.now
        return self.state

    def _tick(self):
        if self._awake().needs_ticks:
            self.state.tick()
        self.later(0.25, self._tick)


def _tokenized(tokenizer, prompt, settings):
    """A chat's images go before its text."""
    if isinstance(prompt, Inputs):
        each = InputEncoder(tokenizer).encode(prompt, settings.input_limit, settings.truncate)
        return list(itertools.chain(*each)), PromptParts(lengths=list(map(len, each)))
    if isinstance(prompt, TextPrompt):
        return tokenizer.encode(prompt.text), PromptParts()
    images = [
        PlacedImage(number, 0, size_of(file), hashlib.sha256(file).digest())
        for number, file in enumerate(settings.images)
    ]
    text = (settings.template or "") + prompt.prompt.messages[0]["content"]
    return tokenizer.encode(text), PromptParts(images)


class Worker(Process):
    links = PeerLinks

    def __init__(self, world, equipment=None, release=None):
        super().__init__(world.clock)
        world.tally["workers started"] += 1
        self.name, self._started = str(world.tally["workers started"]), self.clock.now
        self._equipment, self._release = equipment or Equipment(), release or world.releases[-1]
        self.backend, self.engine = self._equipment.start(self._release, world)
        self._is_leaving = False
        self._world = world
        self._links = {}
        self._is_stepping = False
        self.role, self._fingerprint = world.next_role(), self._equipment.fingerprint(self._release)
        self.peers = None  # unless it takes part in transfers
        if self._fingerprint and world.takes_part():
            self.peers = self.links(self, world, self._fingerprint, self._start_stepping)
        for number in range(len(world.routers)):
            self._join(number)

    def leave(self):
        """As on SIGTERM."""
        self._is_leaving = True
        for handler, *_ in self._links.values():
            handler.announce_leaving()
        self.later(0.5, self._exit_if_idle)

    def _exit_if_idle(self, was_idle=False):
        is_idle = not any(handler.is_needed for handler, *_ in self._links.values())
        self.kill() if is_idle and was_idle else self.later(0.5, self._exit_if_idle, is_idle)

    def _join(self, number):
        router = self._world.routers[number]
        if self._is_leaving:
            return
        if not router.is_up:
            self.later(_RETRY_SECONDS, self._join, number)
            return

        def on_message(*frames):
            assert self._equipment.can_serve(*frames), "a worker got what it cannot serve"
            assert self.peers or not is_about_transfers(*frames), "an older worker got a transfer"
            handler.handle(list(frames))
            if handler.is_drained:
                on_close()
            self._start_stepping()

        def on_close():
            del self._links[number]
            handler.close()
            for end in (inward, outward):
                end.close()
            self._start_stepping()
            self.later(_RETRY_SECONDS, self._join, number)

        facts = self._equipment.facts(self._release, self.clock.now - self._started)
        if self.peers:
            own = {"role": self.role, "kv_address": self.name, "kv_fingerprint": self._fingerprint}
            facts = structs.replace(facts, **own)
        theirs = router.accept_worker(self.name, facts)
        ours = (End(self, limits.SILENT_PEER_SECONDS, on_message, on_close) for _ in theirs)
        inward, outward = map(connect, ours, theirs)
        handler = MessageHandler(self.engine, 0, outward.send, is_our_router=True)
        self._links[number] = handler, inward, outward

    def _start_stepping(self):
        if not self._is_stepping:
            self._is_stepping = True
            self.later(max(_STEP_SECONDS, self.backend.step_seconds), self._step)

    def _step(self):
        try:
            self.engine.step()
        except Crash:
            self.kill()
            self._world.on_crash(self)
            return
        for handler, *_ in self._links.values():
            handler.flush(self.clock.now)
        self._is_stepping = False
        if self.engine.has_work or self.engine.rest_seconds < math.inf:
            self._start_stepping()


class Detokenizer(Process):
    def __init__(self, world, number):
        super().__init__(world.clock)
        self._world, self._number = world, number
        self._version = world.rng.choice([1, VERSION])
        self._dial()

    def _dial(self):
        self.state = DetokenizerState()
        router = self._world.routers[self._number]
        if not router.is_up:
            self.later(_RETRY_SECONDS, self._dial)
            return

        def on_message(payload):
            order = _decode_order(payload)
            if self._version == 1 and hasattr(order, "revision"):
                order.revision = 0  # the first release does not read it
            if reply := self.state.handle(order):
                end.send(encode(reply))

        end = connect(
            End(self, limits.SILENT_PEER_SECONDS, on_message, self._dial), router.accept_peer()
        )
        end.send(encode(DetokenizerHello(self._version)))


class Client(Process):
    def __init__(self, world, key=""):
        super().__init__(world.clock)
        self._key = key
        self.calls = Calls(lambda: self.clock.now)
        self._world = world
        self._end, self._silent_checks = None, 0
        self._dial()
        self._check()

    def _dial(self):
        self.calls.disconnected()
        router = self.clock.rng.choice(self._world.routers)
        self._end, self._silent_checks = None, 0
        if router.is_up:
            ours = End(
                self, float("inf"), self._on_message, partial(self.later, 0.01, self._redial)
            )
            self._end = connect(ours, router.accept_peer(self._key))
            self.calls.connected(self._end.send)

    def _redial(self):
        if self._end and not self._end.is_open:
            self._dial()

    def _on_message(self, payload):
        self._silent_checks = 0
        self.calls.handle(_decode_reply(payload))

    def _check(self):
        self.later(1, self._check)
        self._silent_checks += bool(self.calls.open)
        if self._end and self._silent_checks > 4:
            self._end.close()
        if not (self._end and self._end.is_open):
            self._dial()
        elif self.calls.open:
            self.calls.ping()
