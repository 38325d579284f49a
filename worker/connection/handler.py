"""One gateway's messages to and from the engine. No sockets and no clock."""

from collections.abc import Callable
from typing import Any

from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, decode_abort, decode_control, decode_request, encode
from tokenloom.protocol.engine.embeddings import EmbedRequest, PooledBatch
from tokenloom.protocol.engine.images import ImageLayout, MeasureImage
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.engine.transfers import WarmUp
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.worker.connection.control import Controller
from tokenloom.worker.engine.base import BaseEngine

_HEARTBEAT_SECONDS = 1.0

_decode_text = Decoder[str](str)
_decode_embed = Decoder[EmbedRequest](EmbedRequest)
_decode_size = Decoder[MeasureImage](MeasureImage)
_decode_warm_up = Decoder[WarmUp](WarmUp)


class MessageHandler:
    """Passes one gateway's messages to the engine, and sends it frames, reports and replies."""

    def __init__(
        self,
        engine: BaseEngine[Any],
        index: int,
        send: Callable[[bytes], None],
        is_our_router: bool,
        facts: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.is_drained = False
        self.ailment = ""  # for which its router has set this worker aside
        self.controller = Controller(engine, index, facts)
        self._engine = engine
        self._index = index
        self._send = send
        self._is_our_router = is_our_router
        self._gateway = engine.attach(takes_reports=is_our_router)
        self._is_handing_over = False
        self._last_said = 0.0
        self._liveness_checks: list[str] = []

    @property
    def is_needed(self) -> bool:
        """Whether any of the gateway's requests are here, or its other workers want our state."""
        return bool(self._gateway.requests) or self._is_handing_over

    def handle(self, frames: list[bytes]) -> None:
        """Acts on one message from the gateway.

        Raises `MalformedFrame` for a bad message, or `StartupError` if the router refuses us.
        """
        match frames:
            case [MessageType.ADD, payload, *_]:
                request = decode_request(payload)
                if request.rid is None or len(request.rid) > limits.MAX_RID_LENGTH:
                    raise MalformedFrame(
                        f"a request has no id, or one over {limits.MAX_RID_LENGTH:,} characters"
                    )
                self._engine.add(self._gateway, request.rid, request)
            case [MessageType.EMBED, payload] if self._is_our_router:
                self._engine.embed(self._gateway, _decode_embed(payload))
            case [MessageType.MEASURE_IMAGE, payload] if self._is_our_router:
                size = _decode_size(payload)
                self._send(encode(ImageLayout(self._index, size, self._engine.lay_out(size))))
            case [MessageType.ABORT, payload, *_]:
                self._engine.abort(self._gateway, decode_abort(payload))
            case [MessageType.CONTROL, payload, *_]:
                self.controller.handle(decode_control(payload))
            case [MessageType.REFUSE, payload] if self._is_our_router:
                raise StartupError(f"the router refused this worker: {_decode_text(payload)}")
            case [MessageType.DRAIN, *_] if self._is_our_router:
                self.is_drained = True
            case [MessageType.LIVENESS_CHECK, payload] if self._is_our_router:
                self._liveness_checks.append(_decode_text(payload))
            case [MessageType.SET_ASIDE, payload] if self._is_our_router:
                self.ailment = _decode_text(payload)
            case [MessageType.HAND_OVER, payload] if self._is_our_router:
                self._engine.hand_over(self._gateway, decode_abort(payload))
                self._is_handing_over = True
            case [MessageType.WARM_UP, payload] if self._is_our_router:
                self._engine.warm_up(self._gateway, _decode_warm_up(payload))
            case _:
                raise MalformedFrame("unknown message type")

    def flush(self, now: float, only_if_urgent: bool = False) -> bool:
        """Sends the reports, frame and replies that are due, and returns whether a frame went."""
        # Reports go first, so that the router knows where a chat is cached before its next turn.
        is_quiet = bool(self._gateway.requests) and now - self._last_said > _HEARTBEAT_SECONDS
        while self._report(force=is_quiet or bool(self._liveness_checks)):
            is_quiet, self._last_said = False, now
        if rows := self._engine.take_vectors(self._gateway):
            self._last_said = now
            self._send(encode(PooledBatch(self._index, rows)))
        frame = self._engine.take_frame(self._gateway, only_if_urgent)
        if frame is not None:
            frame.engine_index, self._last_said = self._index, now
            payload = encode(frame)
            # Several long prompts' logprobs can together be more than a socket accepts.
            if len(payload) <= limits.MAX_FRAME_BYTES // 2:
                self._send(payload)
            else:
                for row in range(len(frame.rids)):
                    self._send(encode(frame.single_row(row)))
        if self._engine.has_handed_over(self._gateway):  # which must follow their last tokens
            self._report(force=True)
        if self.controller.has_replies:
            for reply in self.controller.replies():
                self._send(encode(reply))
        return frame is not None

    def warn_of_long_step(self, seconds: float) -> None:
        """Tells our router that the next step may keep this worker silent for `seconds`."""
        self._report(force=True, busy_seconds=seconds)

    def announce_leaving(self) -> None:
        """Tells our router to take over what it can, or refuses another gateway's next requests."""
        self._gateway.is_closing = not self._is_our_router
        self._report(force=True, is_leaving=True)

    def close(self) -> None:
        """Aborts the gateway's requests, detaches it from the engine, and undoes its pause."""
        self._engine.detach(self._gateway)
        self.controller.reset()

    def _report(self, force: bool, busy_seconds: float = 0.0, is_leaving: bool = False) -> bool:
        report = self._engine.take_report(self._gateway, force)
        if report is not None:
            report.engine_index = self._index
            report.busy_seconds, report.is_leaving = busy_seconds, is_leaving
            report.liveness_checks, self._liveness_checks = self._liveness_checks, []
            self._send(encode(report))
        return report is not None
