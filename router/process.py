"""The router process: one thread that moves messages between sockets and `RouterState`."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import zmq
from msgspec import Struct

from tokenloom.lifecycle import collect_garbage_rarely
from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol import sockets
from tokenloom.protocol.client_wire import ChatPrompt, Failure, FromClient, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.detokenizer_wire import FromDetokenizer, Vocabulary
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame, StartupError
from tokenloom.protocol.requests import MessageType
from tokenloom.router.engine_sockets import EngineSockets
from tokenloom.router.prompts.pool import Loaded, TokenizerPool, Wake
from tokenloom.router.records import Policy, WorkerKey
from tokenloom.router.state import RouterState

log = logging.getLogger(__name__)

_TICK_SECONDS = 1


class _GenerateHead(Struct, array_like=True, tag="Generate"):
    call_id: int


_decode_peer = Decoder[FromClient | FromDetokenizer](FromClient | FromDetokenizer)
_decode_head = Decoder[_GenerateHead](_GenerateHead)


class Router:
    def __init__(self) -> None:
        self._waiter = sockets.Waiter()
        self._handlers: dict[sockets.Socket | int, Callable[[], None]] = {}
        self._losses: deque[Callable[[], None]] = deque()
        self._peers: dict[int, bytes] = {}  # by connection
        self._wake = Wake()
        self._tokenizers: TokenizerPool | None = None

    def run(
        self,
        listen: str,
        handshake: str,
        tokenizer: TokenizerSource | None,
        policy: Policy,
        on_listening: Callable[[], None],
    ) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._close_tokenizers)
            vocabulary = self._load_now(tokenizer) if tokenizer else None
            self._state = RouterState(self, secrets.token_hex(4), vocabulary, policy)
            self._front = sockets.open_socket(zmq.ROUTER)
            self._front_monitor = sockets.Monitor(self._front)
            sockets.bind(self._front, listen)
            cleanup.callback(sockets.close, self._front, listen)
            cleanup.callback(self._front_monitor.close)
            self._engines = EngineSockets(handshake, self._state, self._watch)
            cleanup.callback(self._engines.close)
            self._watch(self._front, self._on_peer)
            self._watch(self._front_monitor.socket, self._on_disconnect)
            self._watch(self._wake.fd, self._on_tokenizer)
            log.info("clients connect at %s, workers at %s", listen, handshake)
            on_listening()
            collect_garbage_rarely()
            self._loop()

    def send_peer(self, peer: bytes, payload: bytes) -> None:
        if not sockets.try_send(self._front, peer, payload):
            self._losses.append(partial(self._state.peer_lost, peer))

    def send_worker(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> None:
        if not self._engines.send(worker, kind, payload):
            self._losses.append(partial(self._state.worker_lost, worker))

    def load_tokenizer(self, source: TokenizerSource) -> None:
        self._close_tokenizers()
        self._tokenizers = TokenizerPool(source, self._wake)

    def tokenize(self, job: int, prompt: TextPrompt | ChatPrompt) -> None:
        assert self._tokenizers, "there is no vocabulary without a tokenizer"
        self._tokenizers.submit(job, prompt)

    def cancel_tokenize(self, job: int) -> None:
        if self._tokenizers:
            self._tokenizers.cancel(job)

    def _loop(self) -> None:
        next_tick = 0.0
        while True:
            ticking = self._state.needs_ticks
            for source in self._waiter.wait(1000 * _TICK_SECONDS if ticking else -1):
                try:
                    self._handlers[source]()
                except MalformedFrame as error:
                    self._state.dropped.record("a peer", error)
                while self._losses:
                    self._losses.popleft()()
            if ticking and (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS / 2
                self._state.tick(now)

    def _watch(self, source: sockets.Socket | int, handler: Callable[[], None]) -> None:
        self._waiter.add(source)
        self._handlers[source] = handler

    def _on_peer(self) -> None:
        identity, frame, *_ = sockets.receive(self._front)
        peer, payload = identity.bytes, frame.bytes
        connection = sockets.connection_of(frame)
        if self._peers.get(connection) != peer:
            self._on_disconnect()  # first, because a closed connection's number is reused
            self._peers[connection] = peer
        try:
            message = _decode_peer(payload)
        except MalformedFrame as error:
            with suppress(MalformedFrame):  # if it is a call at all, its sender is waiting
                refusal = InvalidRequest(f"the request does not decode: {error}")
                self.send_peer(peer, encode(Failure.of(_decode_head(payload).call_id, refusal)))
            raise
        self._state.peer_message(peer, message, len(payload), time.monotonic())

    def _on_disconnect(self) -> None:
        for _, connection in self._front_monitor.events():
            if peer := self._peers.pop(connection, None):
                self._state.peer_lost(peer)

    def _on_tokenizer(self) -> None:
        self._wake.clear()
        for event in self._tokenizers.results() if self._tokenizers else ():
            if isinstance(event, Loaded):
                self._state.vocabulary_loaded(event.result)
            else:
                self._state.prompt_encoded(event.job, event.result)

    def _load_now(self, source: TokenizerSource) -> Vocabulary:
        self._tokenizers = TokenizerPool(source, self._wake)
        self._wake.clear()  # blocks until the first result, which is the vocabulary
        result = next(self._tokenizers.results()).result
        if not isinstance(result, Vocabulary):
            raise StartupError(f"cannot load the tokenizer of --model: {result}")
        return result

    def _close_tokenizers(self) -> None:
        if self._tokenizers:
            self._tokenizers.close()
