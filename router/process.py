"""The router process: one thread that moves messages between sockets and `RouterState`."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.rules import Rules
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.authentication import Authenticator
from tokenloom.protocol.transport.keys import Key
from tokenloom.router.config import RouterConfig
from tokenloom.router.core.state import RouterState
from tokenloom.router.records.workers import WorkerKey
from tokenloom.router.sockets.clients import ClientSocket
from tokenloom.router.sockets.workers import WorkerSockets
from tokenloom.router.tokenizer.jobs import PromptSettings
from tokenloom.router.tokenizer.spare import Spare
from tokenloom.router.tokenizer.tokenizers import Loaded, Tokenizers
from tokenloom.runtime.lifecycle import collect_garbage_rarely
from tokenloom.runtime.tenants import Tenant

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_LONGEST_TURN_SECONDS = 1.0  # any more was a pause of ours, which must not be blamed on others


class OwnModel(NamedTuple):
    """The router's --model."""

    name: str
    tokenizer: TokenizerSource
    chat_template: str | None
    chat_format: FormatName | None = None


class Router:
    """Runs the router's loop, and carries out the `Effects` of its state."""

    def __init__(self) -> None:
        self._waiter = sockets.Waiter()
        self._handlers: dict[sockets.Socket | int, Callable[[], None]] = {}
        self._losses: deque[Callable[[], None]] = deque()
        self._wake = sockets.Wake()
        self._reload_wake = sockets.Wake()
        self._spare = Spare()
        self._tokenizers: dict[str, Tokenizers] = {}

    def run(
        self,
        config: RouterConfig,
        key: Key | None,
        own_model: OwnModel | None,
        read_rules: Callable[[], Rules],
        on_listening: Callable[[], None],
    ) -> None:
        """Binds the sockets, calls `on_listening`, and serves until the process is stopped."""
        with ExitStack() as cleanup:
            cleanup.callback(self._close_tokenizers)
            vocabulary = self._load_now(own_model) if own_model else None
            name = secrets.token_hex(4)
            self._state = RouterState(
                self,
                name,
                vocabulary,
                config.policy,
                config.max_requests,
                config.expect,
                is_priority_global=config.priority_scope == "cluster",
                read_rules=read_rules,
                long_prompt_tokens=config.long_prompt_tokens,
            )
            if key:
                authenticator = Authenticator(key, lambda: self._state.accounts.public_keys)
                self._watch(authenticator.socket, authenticator.answer)
            self._clients = ClientSocket(config.listen, key, self._state, self._watch)
            cleanup.callback(self._clients.close)
            self._workers = WorkerSockets(config.handshake, key, self._state, self._watch)
            cleanup.callback(self._workers.close)
            self._watch(self._wake.fd, self._on_tokenizer)
            self._watch(self._reload_wake.fd, self._on_reload)
            log.info("clients connect at %s, workers at %s", config.listen, config.handshake)
            on_listening()
            collect_garbage_rarely()
            self._loop()

    def ask_for_reload(self) -> None:
        """Has the loop read the rules again. A signal handler may call it."""
        self._reload_wake.signal()

    def send_peer(self, peer: bytes, payload: bytes) -> None:
        """Sends to a client or a detokenizer, and drops one that cannot take it."""
        if not self._clients.send(peer, payload):
            self._losses.append(partial(self._clients.drop, peer))

    def send_worker(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> None:
        """Sends to a worker, and counts one that cannot take it as lost."""
        if not self._workers.send(worker, kind, payload):
            self._losses.append(partial(self._state.worker_lost, worker))

    def load_tokenizer(self, key: str, source: TokenizerSource) -> None:
        """Starts a tokenizer's processes, in place of any that had this key."""
        self.unload_tokenizer(key)
        self._tokenizers[key] = Tokenizers(source, self._wake, self._spare)

    def expect_loads(self, are_coming: bool) -> None:
        """Keeps a tokenizer's process in reserve, or stops doing so."""
        self._spare.keep(are_coming)

    def foresee_tokenizer(self, path: str) -> None:
        """Has the process in reserve read a model's vocabulary, while a worker loads the model."""
        self._spare.foresee(path)

    def unload_tokenizer(self, key: str) -> None:
        """Stops a tokenizer's processes, if there are any."""
        if tokenizers := self._tokenizers.pop(key, None):
            tokenizers.close()

    def tokenize(
        self, key: str, job: int, tenant: Tenant, prompt: bytes, settings: PromptSettings
    ) -> None:
        """Queues a prompt for a tokenizer."""
        self._tokenizers[key].submit(job, tenant, prompt, settings)

    def cancel_tokenize(self, key: str, job: int) -> None:
        """Stops all work on a prompt."""
        self._tokenizers[key].cancel(job)

    def _loop(self) -> None:
        state, next_tick, last = self._state, 0.0, time.monotonic()
        while True:
            ticking = state.needs_ticks
            ready = self._waiter.wait(int(1000 * _TICK_SECONDS) if ticking else -1)
            previous, last = last, time.monotonic()
            state.advance(min(last - previous, _LONGEST_TURN_SECONDS))
            for source in ready:
                try:
                    self._handlers[source]()
                except MalformedFrame as error:
                    state.dropped.record("a peer", error)
                self._settle_losses()
            if ticking and state.now >= next_tick:
                next_tick = state.now + _TICK_SECONDS
                state.tick()
                self._settle_losses()

    def _settle_losses(self) -> None:
        while self._losses:
            self._losses.popleft()()

    def _watch(self, source: sockets.Socket | int, handler: Callable[[], None]) -> None:
        self._waiter.add(source)
        self._handlers[source] = handler

    def _on_reload(self) -> None:
        self._reload_wake.clear()
        self._state.reload()

    def _on_tokenizer(self) -> None:
        self._wake.clear()
        for key, tokenizers in list(self._tokenizers.items()):
            for event in tokenizers.results():
                if isinstance(event, Loaded):
                    self._state.vocabulary_loaded(key, event.result)
                else:
                    self._state.prompt_encoded(event.job, event.result, event.setup, event.parts)

    def _load_now(self, own: OwnModel) -> Vocabulary:
        self.load_tokenizer(own.name, own.tokenizer)
        self._wake.clear()  # blocks until the first result, which is the vocabulary
        result = next(self._tokenizers[own.name].results()).result
        if not isinstance(result, Vocabulary):
            raise StartupError(f"cannot load the tokenizer of --model: {result!s}")
        result.model, result.chat_format = own.name, own.chat_format
        if own.chat_template:
            result.chat_template, result.template_problem = own.chat_template, ""
        return result

    def _close_tokenizers(self) -> None:
        self._spare.keep(False)
        for key in list(self._tokenizers):
            self.unload_tokenizer(key)
