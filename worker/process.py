"""The worker process: join a frontend, and feed the device."""

import logging
import secrets
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.lifecycle import collect_garbage_rarely
from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, decode_abort, decode_control, decode_request, encode
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.requests import MessageType
from tokenloom.worker.assembly import LoadedModel
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.control import Controller
from tokenloom.worker.link import Link, LinkLost

log = logging.getLogger(__name__)

# Each frame wakes the router, the detokenizer and a client, and each of those stalls all of
# ggml's threads by taking a core from one. So steps that are quicker than this share a frame.
_CPU_FRAME_GAP_SECONDS = 0.04
_GRAMMAR_POLL_MS = 2
_REJOIN_PAUSE_SECONDS = 0.2
_MESSAGES_PER_STEP = 256  # so that a flood cannot stall running requests

_decode_reason = Decoder[str](str)


class Worker:
    def __init__(self, path: Path, config: WorkerConfig, index: int | None) -> None:
        # The wire cannot hand out indexes, and equal ones collide on the frontend's sockets.
        self._index = secrets.randbelow(1 << 16) if index is None else index
        self._model = LoadedModel(path, config, self._index)
        self._engine = self._model.engine
        self._controller = Controller(self._engine, self._index, self._facts)
        self._dropped = DroppedFrames()
        self._frame_gap = _CPU_FRAME_GAP_SECONDS if self._model.uses_cpu else 0.0

    def run(self, address: str) -> None:
        collect_garbage_rarely()
        with closing(self._engine):
            while True:
                try:
                    self._serve(Link(address, self._index, self._model.ready_response))
                except LinkLost as reason:
                    log.warning("lost the router at %s: %s; joining again", address, reason)
                    self._engine.forget_frontend()
                    self._controller.reset()
                    time.sleep(_REJOIN_PAUSE_SECONDS)

    def _serve(self, link: Link) -> None:
        next_frame = 0.0
        overlaps = not self._model.uses_cpu
        if overlaps:  # a step's frame is sent while the GPU works on the next
            self._model.context.while_computing = partial(self._send_frame, link)
        try:
            self._send_frame(link)  # which tells a router what is cached here
            while True:
                if self._take_messages(link):
                    self._send_frame(link)  # nothing is held across a prefill, which may be long
                self._engine.step()
                now = time.monotonic()
                is_deferred = (
                    overlaps and self._engine.has_work and not self._controller.has_replies
                )
                if not is_deferred and self._send_frame(link, only_if_urgent=now < next_frame):
                    next_frame = now + self._frame_gap
                if self._controller.has_replies:
                    for reply in self._controller.replies():
                        link.send(encode(reply))
        except LinkLost:
            raise
        except BaseException:
            link.say_goodbye()
            raise
        finally:
            link.close()

    def _send_frame(self, link: Link, only_if_urgent: bool = False) -> bool:
        # First, so that the router knows where a chat is cached before its next turn can come.
        while link.is_our_router and (report := self._engine.take_report()):
            report.engine_index = self._index
            link.send(encode(report))
        frame = self._engine.take_frame(only_if_urgent)
        if frame is None:
            return False
        frame.engine_index = self._index
        payload = encode(frame)
        # Several long prompts' logprobs can together be more than a socket accepts.
        is_large = len(payload) > limits.MAX_FRAME_BYTES // 2
        for part in map(encode, frame.single_rows()) if is_large else [payload]:
            link.send(part)
        return True

    def _take_messages(self, link: Link) -> int:
        engine = self._engine
        wait_ms = 0 if engine.has_work else _GRAMMAR_POLL_MS if engine.awaits_grammar else -1
        for taken in range(_MESSAGES_PER_STEP):
            frames = link.receive(0 if taken else wait_ms)
            if frames is None:
                return taken
            try:
                self._handle(frames, link)
            except MalformedFrame as error:
                self._dropped.record("the frontend", error)
        return _MESSAGES_PER_STEP

    def _handle(self, frames: list[bytes], link: Link) -> None:
        match frames:
            case [MessageType.ADD, payload, *_]:
                request = decode_request(payload)
                if request.rid is None or len(request.rid) > limits.MAX_RID_LENGTH:
                    raise MalformedFrame("a request has no id, or too long a one")
                self._engine.add(request.rid, request)
            case [MessageType.ABORT, payload, *_]:
                self._engine.abort(decode_abort(payload))
            case [MessageType.CONTROL, payload, *_]:
                self._controller.handle(decode_control(payload))
            case [MessageType.REFUSE, payload] if link.is_our_router:
                raise StartupError(f"the router refused this worker: {_decode_reason(payload)}")
            case _:
                raise MalformedFrame("unknown message type")

    def _facts(self) -> dict[str, Any]:
        ready = self._model.ready_response()
        return {
            "max_model_len": ready.max_model_len,
            "max_num_seqs": ready.max_num_seqs,
            "malformed_frames": self._dropped.count,
        }
