"""Control calls: flush, pause, resume and internal state."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.protocol import control as wire
from tokenloom.protocol import limits
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.worker.engine.base import BaseEngine

_PAUSE_MODES = ("abort", "wait", "keep")
_CALLS_BY_METHOD: dict[str, Callable[[], wire.TaggedControl]] = {
    "flush_cache": wire.FlushCacheReqInput,
    "pause_scheduler": wire.PauseSchedulerReqInput,
    "resume_scheduler": wire.ResumeSchedulerReqInput,
    "is_scheduler_paused": wire.IsSchedulerPausedReqInput,
    "get_internal_state": wire.GetInternalStateReq,
}


class Controller:
    """Carries out one gateway's control calls, and queues their replies.

    Calls take effect at once. Replies keep their order, so a pause holds up later ones.
    """

    def __init__(
        self, engine: BaseEngine[Any], index: int, facts: Callable[[], dict[str, Any]]
    ) -> None:
        self._engine = engine
        self._index = index
        self._facts = facts
        self._has_paused = False
        self._replies: deque[tuple[wire.Control, wire.ControlReply | None]] = deque()
        self._draining: list[wire.PauseSchedulerReqOutput] = []

    @property
    def has_replies(self) -> bool:
        """Whether any reply is queued, even one that a pause still holds up."""
        return bool(self._replies)

    def handle(self, call: wire.Control) -> None:
        """Carries out `call` and queues its reply. Raises `MalformedFrame` if too many wait."""
        if len(self._replies) >= limits.MAX_WORKER_REQUESTS:
            raise MalformedFrame("too many control calls are waiting behind a pause")
        tagged = _as_tagged(call)
        self._replies.append((call, self._carry_out(tagged) if tagged else None))

    def replies(self) -> Iterator[Any]:
        """Yields the queued replies in order, up to a pause that is waiting for requests to end."""
        if self._engine.is_drained:
            self._draining.clear()
        while self._replies:
            call, reply = self._replies[0]
            if any(reply is waiting for waiting in self._draining):
                return
            self._replies.popleft()
            yield self._spell(call, reply)

    def reset(self) -> None:
        """Undoes this gateway's pause, so that its leaving does not keep the others paused."""
        if self._has_paused:
            self._resume()

    def _carry_out(self, call: wire.TaggedControl) -> wire.ControlReply:
        paused = not self._engine.starts_requests
        match call:
            case wire.FlushCacheReqInput():
                self._engine.flush_caches()
                return wire.FlushCacheReqOutput(success=True)
            case wire.PauseSchedulerReqInput():
                return self._pause(call.mode)
            case wire.ResumeSchedulerReqInput():
                self._resume()
                return wire.ResumeSchedulerReqOutput(success=True)
            case wire.IsSchedulerPausedReqInput():
                return wire.IsSchedulerPausedReqOutput(is_paused=paused)
            case wire.GetInternalStateReq():
                state = {**self._facts(), **self._engine.counters(), "paused": paused}
                return wire.GetInternalStateReqOutput(internal_state=state)

    def _pause(self, mode: str) -> wire.PauseSchedulerReqOutput:
        if mode not in _PAUSE_MODES:
            return wire.PauseSchedulerReqOutput(message="mode must be abort, wait or keep")
        engine = self._engine
        self._has_paused, engine.starts_requests = True, False
        engine.decodes = mode != "keep"
        reply = wire.PauseSchedulerReqOutput(success=True)
        if mode == "keep":
            self._give_up_draining()
        else:
            self._draining.append(reply)
        if mode == "abort":
            engine.abort_all("the worker was paused")
        return reply

    def _resume(self) -> None:
        self._has_paused = False
        self._engine.starts_requests = self._engine.decodes = True
        self._give_up_draining()

    def _give_up_draining(self) -> None:
        if not self._engine.is_drained:
            for reply in self._draining:
                reply.success, reply.message = False, "a later call came before the requests ended"
        self._draining.clear()

    def _spell(self, call: wire.Control, reply: wire.ControlReply | None) -> Any:
        """Returns the reply in the wire format that the call came in."""
        if isinstance(call, wire.UnknownControl):
            tag = call.tag[:100].removesuffix("Input") + "Output"
            return [tag, None, None, False, _unsupported(call.tag)]
        if not isinstance(call, wire.ControlCall):
            return reply
        success, message = True, None
        match reply:
            case None:
                success, message = False, _unsupported(call.method)
            case wire.PauseSchedulerReqOutput():
                success, message = reply.success, reply.message or None
            case wire.IsSchedulerPausedReqOutput():
                message = json.dumps(reply.is_paused)
            case wire.GetInternalStateReqOutput():
                message = json.dumps(reply.internal_state)
        return wire.ControlReplySlim(call.call_id, success, message, self._index)


def _as_tagged(call: wire.Control) -> wire.TaggedControl | None:
    match call:
        case wire.UnknownControl():
            return None
        case wire.ControlCall(method="pause_scheduler", args=[mode, *_] | {"mode": mode}):
            return wire.PauseSchedulerReqInput(mode=mode)
        case wire.ControlCall():
            return _CALLS_BY_METHOD[call.method]() if call.method in _CALLS_BY_METHOD else None
    return call


def _unsupported(name: str) -> str:
    return f"{name[:100]!r} is not a control call that this worker supports, or is malformed"
