"""The worker process: it joins each gateway, and runs the engine's steps between messages."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.protocol import limits
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.engine.handshake import HandshakeInit, ReadyResponse
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import Key
from tokenloom.runtime.lifecycle import collect_garbage_rarely, put_off_stop
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.connection.connector import Connector
from tokenloom.worker.connection.handler import MessageHandler
from tokenloom.worker.connection.link import Link, LinkLost
from tokenloom.worker.engine.base import BaseEngine
from tokenloom.worker.startup.embedder import LoadedEmbedder, find_pooling
from tokenloom.worker.startup.loaded_model import LoadedModel
from tokenloom.worker.transfer.sockets import PeerSockets
from tokenloom.worker.transfer.transfers import Transfers

log = logging.getLogger(__name__)

# Each frame wakes the router, the detokenizer and a client, and each of those stalls all of
# ggml's threads by taking a core from one. So steps that are quicker than this share a frame.
_CPU_FRAME_GAP_SECONDS = 0.04
_GRAMMAR_POLL_MS = 2
_DEVICE_POLL_MS = 1000
_HUNG_SECONDS = 30.0  # beyond what a step should take; far longer than a router waits
_LEAVING_POLL_MS = 50
_HAND_OVER_SECONDS = 0.5  # without requests, after which a router's word is not awaited
_NOTICED_SECONDS = 1.0  # a shorter wait for the disk needs no warning
_MESSAGES_PER_STEP = 256  # from each gateway, so that a flood cannot stall running requests


class _Joined(NamedTuple):
    address: str
    link: Link
    handler: MessageHandler


class Worker:
    """A loaded model, and the loop that serves it to every gateway that it has joined."""

    def __init__(
        self, path: Path, config: WorkerConfig, index: int | None, key: Key | None
    ) -> None:
        # The wire cannot hand out indexes, and equal ones collide on the gateway's sockets.
        self._index = secrets.randbelow(1 << 16) if index is None else index
        self._key = key
        self._model: LoadedModel | LoadedEmbedder
        if pooling := find_pooling(path, config):
            self._model = LoadedEmbedder(path, config, self._index, pooling)
        else:
            self._model = LoadedModel(path, config, self._index)
        self._engine: BaseEngine[Any] = self._model.engine
        self._dropped = DroppedFrames()
        self._joined: list[_Joined] = []
        self._connector = Connector(self._dial)
        self._peers: tuple[PeerSockets, Transfers] | None = None
        if isinstance(self._model, LoadedModel) and self._model.kv_fingerprint:
            network = PeerSockets(key, self._connector.wake.signal)
            self._peers = network, self._model.start_transfers(network)
            if config.kv_listen:
                network.listen(config.kv_listen)
        self._due_back = math.inf  # when the loop should have come round again
        self._set_aside_since: float | None = None
        self._is_told_to_stop = False
        self._leaving_at: float | None = None  # if it has no requests until then
        self._engine.warn_of_long_steps(self._warn_of_long_step)
        # A step's frame is sent while a GPU works on the next.
        self._overlaps = self._model.overlap(self._flush)

    @property
    def fault(self) -> str | None:
        """Why it should be restarted, or None. Another thread may read it."""
        now, since = time.monotonic(), self._set_aside_since
        if now >= self._due_back:
            return "it is stuck in a step"
        if since is not None and now - since >= limits.RESTART_SECONDS:
            return f"a router has had it set aside for {limits.RESTART_SECONDS:g} seconds"
        return None

    @property
    def is_serving(self) -> bool:
        """Whether it has joined at least one gateway, and takes new requests."""
        is_fit = self.fault is None and self._set_aside_since is None and self._leaving_at is None
        return is_fit and bool(self._joined)

    def run(self, addresses: Sequence[str], drain_seconds: float = limits.DRAIN_SECONDS) -> None:
        """Joins the gateways at `addresses` and serves them until drained or stopped.

        After a stop signal, it has `drain_seconds` to finish what no other worker can take over.
        """
        collect_garbage_rarely()
        put_off_stop(max(drain_seconds, _HAND_OVER_SECONDS), self._on_stop_signal)
        self._connector.start(addresses)
        with closing(self._engine), ExitStack() as cleanup:
            if self._peers:
                cleanup.callback(self._peers[0].close)
            try:
                self._serve()
            finally:
                for each in self._joined:
                    if not each.link.is_our_router:
                        each.link.say_goodbye()
                    each.link.close()

    def _on_stop_signal(self) -> None:
        self._is_told_to_stop = True
        self._connector.wake.signal()

    def _serve(self) -> None:
        engine, next_frame = self._engine, 0.0
        while True:
            if self._take_messages():
                self._flush()  # nothing is held across a prefill, which may be long
                self._follow_routers()
            if self._is_told_to_stop and self._has_left():
                log.info("drained")
                return
            self._due_back = time.monotonic() + _HUNG_SECONDS
            self._hear_peers()
            engine.step()
            now = time.monotonic()
            if not self._overlaps:
                if self._flush(only_if_urgent=now < next_frame):
                    next_frame = now + _CPU_FRAME_GAP_SECONDS
            elif not engine.has_work or any(e.handler.controller.has_replies for e in self._joined):
                self._flush()

    def _hear_peers(self) -> None:
        if self._peers:
            network, transfers = self._peers
            for event in network.events():
                transfers.hear(event)

    def _flush(self, only_if_urgent: bool = False) -> bool:
        now = time.monotonic()
        return sum([each.handler.flush(now, only_if_urgent) for each in self._joined]) > 0

    def _warn_of_long_step(self, seconds: float) -> None:
        if seconds < _NOTICED_SECONDS:
            return
        self._due_back += seconds
        for each in self._joined:
            each.handler.warn_of_long_step(seconds)

    def _take_messages(self) -> bool:
        """Handles messages and gateways that come or go, and returns whether there were any.

        If the engine has no work, it first waits for one of them.
        """
        engine, joined = self._engine, list(self._joined)
        if not engine.has_work and not any(each.link.is_stuck for each in joined):
            sources = [source for each in joined for source in each.link.sources]
            idle_ms = _DEVICE_POLL_MS if self._model.remote_gpus else -1
            idle_ms = idle_ms if self._leaving_at is None else _LEAVING_POLL_MS
            wait_ms = _GRAMMAR_POLL_MS if engine.awaits_thread else idle_ms
            if (rest_ms := 1000 * engine.rest_seconds) < (math.inf if wait_ms < 0 else wait_ms):
                wait_ms = int(rest_ms)
            wake, self._due_back = self._connector.wake, math.inf
            if wake.fd in sockets.Waiter(wake.fd, *sources).wait(wait_ms):
                wake.clear()
            self._check_devices()
        has_input = False
        for address, link in self._connector.arrivals():
            handler = MessageHandler(
                engine, self._index, link.send, link.is_our_router, self._facts
            )
            self._joined.append(_Joined(address, link, handler))
            if self._leaving_at is not None:
                handler.announce_leaving()
            has_input = True
        for each in joined:
            try:
                has_input |= self._read(each)
            except LinkLost as reason:
                if not self._is_told_to_stop:  # or the whole cluster may just be stopping
                    log.warning("lost the router at %s: %s; joining again", each.address, reason)
                self._part_from(each)
                self._connector.rejoin(each.address)
                has_input = True
        return has_input

    def _check_devices(self) -> None:
        """Queries each remote device, so that ggml aborts now if one is gone.

        That is better than aborting later, with requests that we have taken.
        """
        self._due_back = time.monotonic() + _HUNG_SECONDS
        for gpu in self._model.remote_gpus:
            gpu.memory()

    def _read(self, joined: _Joined) -> bool:
        for taken in range(_MESSAGES_PER_STEP):
            frames = joined.link.receive(0)
            if frames is None:
                return taken > 0
            try:
                joined.handler.handle(frames)
            except MalformedFrame as error:
                self._dropped.record("the gateway", error)
        return True

    def _dial(self, address: str, is_wanted: Callable[[], bool]) -> Link:
        return Link(address, self._index, self._describe, self._key, self._model.names, is_wanted)

    def _describe(self, init: HandshakeInit) -> ReadyResponse:
        ready, inputs = self._model.ready_response(init), init.addresses.inputs
        plans_transfers = init.tokenloom and init.tokenloom.version >= 4
        if self._peers and plans_transfers and ready.tokenloom and inputs:
            ready.tokenloom.kv_address = self._peers[0].address_beside(inputs[0])
        return ready

    def _follow_routers(self) -> None:
        """Acts on what the routers have said of this worker."""
        for each in [each for each in self._joined if each.handler.is_drained]:
            self._part_from(each)
            self._is_told_to_stop = True
        ailment = max([each.handler.ailment for each in self._joined], default="")
        if not ailment:
            self._set_aside_since = None
        elif self._set_aside_since is None:
            log.warning("a router has set this worker aside, as %s", ailment)
            self._set_aside_since = time.monotonic()

    def _has_left(self) -> bool:
        """Tells the gateways that it is leaving, and says whether none of them still needs it."""
        now = time.monotonic()
        if self._leaving_at is None:
            for each in self._joined:
                each.handler.announce_leaving()
        if self._leaving_at is None or any(each.handler.is_needed for each in self._joined):
            self._leaving_at = now + _HAND_OVER_SECONDS
        return not self._joined or now >= self._leaving_at

    def _part_from(self, joined: _Joined) -> None:
        self._joined.remove(joined)
        joined.handler.close()
        joined.link.close()

    def _facts(self) -> dict[str, Any]:
        ready = self._model.ready_response()
        return {
            "max_model_len": ready.max_model_len,
            "max_num_seqs": ready.max_num_seqs,
            "malformed_frames": self._dropped.count,
        }
