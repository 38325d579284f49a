"""The worker process: join each frontend, and feed the device."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.lifecycle import Stop, collect_garbage_rarely
from tokenloom.protocol import sockets
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.keys import Key
from tokenloom.protocol.requests import MessageType
from tokenloom.worker.assembly import LoadedModel
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.link import Link, LinkLost
from tokenloom.worker.session import Session

log = logging.getLogger(__name__)

# Each frame wakes the router, the detokenizer and a client, and each of those stalls all of
# ggml's threads by taking a core from one. So steps that are quicker than this share a frame.
_CPU_FRAME_GAP_SECONDS = 0.04
_GRAMMAR_POLL_MS = 2
_REJOIN_PAUSE_SECONDS = 0.1
_HAND_OVER_MS = 500
_MESSAGES_PER_STEP = 256  # from each frontend, so that a flood cannot stall running requests


class _Joined(NamedTuple):
    address: str
    link: Link
    session: Session


class Worker:
    def __init__(
        self, path: Path, config: WorkerConfig, index: int | None, key: Key | None
    ) -> None:
        # The wire cannot hand out indexes, and equal ones collide on the frontend's sockets.
        self._index = secrets.randbelow(1 << 16) if index is None else index
        self._key = key
        self._model = LoadedModel(path, config, self._index)
        self._engine = self._model.engine
        self._dropped = DroppedFrames()
        self._joined: list[_Joined] = []
        self._arrivals = queue.SimpleQueue[tuple[str, Link | StartupError]]()
        self._wake = sockets.Wake()
        self._engine.stepper.before_long_step = self._warn_of_long_step
        self._overlaps = not self._model.uses_cpu
        if self._overlaps:  # a step's frame is sent while the GPU works on the next
            self._model.context.while_computing = self._flush

    def run(self, addresses: Sequence[str]) -> None:
        collect_garbage_rarely()
        for address in addresses:
            self._start_joining(address, delay=0)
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
                if any(each.session.is_drained for each in self._joined):
                    log.info("drained")
                    return
            engine.step()
            now = time.monotonic()
            if not self._overlaps:
                if self._flush(only_if_urgent=now < next_frame):
                    next_frame = now + _CPU_FRAME_GAP_SECONDS
            elif not engine.has_work or any(e.session.controller.has_replies for e in self._joined):
                self._flush()

    def _flush(self, only_if_urgent: bool = False) -> bool:
        now = time.monotonic()
        return sum([each.session.flush(now, only_if_urgent) for each in self._joined]) > 0

    def _warn_of_long_step(self, seconds: float) -> None:
        for each in self._joined:
            each.session.warn_of_long_step(seconds)

    def _take_messages(self) -> bool:
        """True if there were any, or a frontend came or went."""
        engine, joined = self._engine, list(self._joined)
        if not engine.has_work and not any(each.link.is_stuck for each in joined):
            sources = [source for each in joined for source in each.link.sources]
            wait_ms = _GRAMMAR_POLL_MS if engine.awaits_grammar else -1
            if self._wake.fd in sockets.Waiter(self._wake.fd, *sources).wait(wait_ms):
                self._wake.clear()
        has_news = not self._arrivals.empty()
        while not self._arrivals.empty():
            self._welcome(*self._arrivals.get())
        for each in joined:
            try:
                has_news |= self._read(each)
            except LinkLost as reason:
                log.warning("lost the router at %s: %s; joining again", each.address, reason)
                self._joined.remove(each)
                each.session.close()
                each.link.close()
                self._start_joining(each.address, _REJOIN_PAUSE_SECONDS)
                has_news = True
        return has_news

    def _read(self, joined: _Joined) -> bool:
        for taken in range(_MESSAGES_PER_STEP):
            frames = joined.link.receive(0)
            if frames is None:
                return taken > 0
            try:
                joined.session.handle(frames)
            except MalformedFrame as error:
                self._dropped.record("the frontend", error)
        return True

    def _start_joining(self, address: str, delay: float) -> None:
        """On a thread, so that a router that is away does not hold up the others' requests."""

        def join() -> None:
            time.sleep(delay)
            complaint, result = "", None
            while result is None:
                try:
                    result = self._try_joining(address)
                except LinkLost as reason:
                    if str(reason) != complaint:
                        log.warning("cannot join the router at %s: %s", address, reason)
                    complaint = str(reason)
                    time.sleep(5 * _REJOIN_PAUSE_SECONDS)
            self._arrivals.put((address, result))
            self._wake.signal()

        threading.Thread(target=join, name="join", daemon=True).start()

    def _try_joining(self, address: str) -> Link | StartupError:
        try:
            return Link(address, self._index, self._model.ready_response, self._key)
        except StartupError as error:
            return error

    def _welcome(self, address: str, link: Link | StartupError) -> None:
        if isinstance(link, StartupError):
            raise link
        session = Session(self._engine, self._index, link.send, link.is_our_router, self._facts)
        self._joined.append(_Joined(address, link, session))

    def _leave(self, was_planned: bool) -> None:
        """Wait for our routers to take the requests over, or this would look like a crash."""
        remaining = [each for each in self._joined if not each.session.is_drained]
        told = [each for each in remaining if was_planned and each.session.announce_leaving()]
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
