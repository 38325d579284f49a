"""The worker process: it joins each gateway, and runs the engine's steps between messages."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import Key
from tokenloom.runtime.lifecycle import Stop, collect_garbage_rarely
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.connection.connector import Connector
from tokenloom.worker.connection.handler import MessageHandler
from tokenloom.worker.connection.link import Link, LinkLost
from tokenloom.worker.startup.loaded_model import LoadedModel

log = logging.getLogger(__name__)

# Each frame wakes the router, the detokenizer and a client, and each of those stalls all of
# ggml's threads by taking a core from one. So steps that are quicker than this share a frame.
_CPU_FRAME_GAP_SECONDS = 0.04
_GRAMMAR_POLL_MS = 2
_DEVICE_POLL_MS = 1000
_HUNG_SECONDS = 30.0  # beyond what a step should take; far longer than a router waits
_HAND_OVER_MS = 500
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
        self._model = LoadedModel(path, config, self._index)
        self._engine = self._model.engine
        self._dropped = DroppedFrames()
        self._joined: list[_Joined] = []
        self._connector = Connector(self._dial)
        self._due_back = math.inf  # when the loop should have come round again
        self._engine.stepper.before_long_step = self._warn_of_long_step
        self._overlaps = not self._model.uses_cpu
        if self._overlaps:  # a step's frame is sent while the GPU works on the next
            self._engine.stepper.while_computing = self._flush

    @property
    def is_alive(self) -> bool:
        """Whether the loop is idle or making progress. Another thread may read it."""
        return time.monotonic() < self._due_back

    @property
    def is_serving(self) -> bool:
        """Whether the loop is alive and has joined at least one gateway."""
        return self.is_alive and bool(self._joined)

    def run(self, addresses: Sequence[str]) -> None:
        """Joins the gateways at `addresses` and serves them until drained or stopped."""
        collect_garbage_rarely()
        self._connector.start(addresses)
        with closing(self._engine):
            was_planned = True
            try:
                self._serve()
            except Stop:
                raise
            except BaseException:
                was_planned = False
                raise
            finally:
                self._leave(was_planned)

    def _serve(self) -> None:
        engine, next_frame = self._engine, 0.0
        while True:
            if self._take_messages():
                self._flush()  # nothing is held across a prefill, which may be long
                if any(each.handler.is_drained for each in self._joined):
                    log.info("drained")
                    return
            self._due_back = time.monotonic() + _HUNG_SECONDS
            engine.step()
            now = time.monotonic()
            if not self._overlaps:
                if self._flush(only_if_urgent=now < next_frame):
                    next_frame = now + _CPU_FRAME_GAP_SECONDS
            elif not engine.has_work or any(e.handler.controller.has_replies for e in self._joined):
                self._flush()

    def _flush(self, only_if_urgent: bool = False) -> bool:
        now = time.monotonic()
        return sum([each.handler.flush(now, only_if_urgent) for each in self._joined]) > 0

    def _warn_of_long_step(self, seconds: float) -> None:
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
            wait_ms = _GRAMMAR_POLL_MS if engine.awaits_grammar else idle_ms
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
            has_input = True
        for each in joined:
            try:
                has_input |= self._read(each)
            except LinkLost as reason:
                log.warning("lost the router at %s: %s; joining again", each.address, reason)
                self._joined.remove(each)
                each.handler.close()
                each.link.close()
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
        model = self._model
        return Link(address, self._index, model.ready_response, self._key, model.names, is_wanted)

    def _leave(self, was_planned: bool) -> None:
        """Closes every link, after a planned stop first letting our routers take the requests over.

        Without that wait, the stop would look like a crash.
        """
        remaining = [each for each in self._joined if not each.handler.is_drained]
        told = [each for each in remaining if was_planned and each.handler.announce_leaving()]
        for each in told:
            _await_drain(each.link)
        for each in self._joined:
            if not each.link.is_our_router:
                each.link.say_goodbye()
            each.link.close()

    def _facts(self) -> dict[str, Any]:
        ready = self._model.ready_response()
        return {
            "max_model_len": ready.max_model_len,
            "max_num_seqs": ready.max_num_seqs,
            "malformed_frames": self._dropped.count,
        }


def _await_drain(link: Link) -> None:
    with suppress(LinkLost):
        while (frames := link.receive(_HAND_OVER_MS)) and frames[0] != MessageType.DRAIN:
            pass
