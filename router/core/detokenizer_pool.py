"""The router's side of the detokenizers: their streams, and rebuilding those when one is lost.

A frame is kept until its text has come back. So the journal, less the rows of those frames, is
exactly what each client has been sent.
"""

import itertools
import logging

from tokenloom.protocol import limits
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import (
    CloseStream,
    Decoded,
    MoveStream,
    StartOver,
    Vocabulary,
)
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.router.core import messages
from tokenloom.router.core.effects import Effects
from tokenloom.router.records import Detokenizer, Request, Worker

log = logging.getLogger(__name__)


class DetokenizerPool:
    def __init__(self, effects: Effects) -> None:
        self.members: dict[bytes, Detokenizer] = {}
        self.orphans: dict[Request, None] = {}
        self._effects = effects
        self._epochs = itertools.count(1)

    def add(self, peer: bytes, vocabularies: list[Vocabulary], now: float) -> None:
        detokenizer = self.members[peer] = Detokenizer(peer, next(self._epochs))
        for message in (StartOver(detokenizer.epoch), *vocabularies):
            self._effects.send_peer(peer, encode(message))
        self._reassign(now)

    def remove(self, peer: bytes, now: float) -> None:
        detokenizer = self.members.pop(peer, None)
        if detokenizer is None:
            return
        log.warning("a detokenizer was lost, with %d streams", len(detokenizer.streams))
        first = detokenizer.sent - len(detokenizer.unanswered)
        for number, (frame, requests) in enumerate(detokenizer.unanswered, first):
            for row, request in enumerate(requests):
                if request and request.detokenizer is detokenizer and number >= request.opened_at:
                    request.backlog.append(frame.single_row(row))
        for request in detokenizer.streams:
            request.detokenizer = None
            self.orphans[request] = None
        detokenizer.streams.clear()
        detokenizer.unanswered.clear()
        self._reassign(now)

    def overdue(self, now: float) -> list[bytes]:
        return [
            peer
            for peer, each in self.members.items()
            if each.unanswered and now - each.last_heard > limits.FROZEN_SECONDS
        ]

    def announce(self, vocabulary: Vocabulary) -> None:
        payload = encode(vocabulary)
        for peer in self.members:
            self._effects.send_peer(peer, payload)

    def open(self, request: Request, worker: Worker, now: float) -> None:
        """With workers enough to share out, each keeps to one, so its frames are read once."""
        usual, workers = worker.detokenizer, len(worker.pool.workers)
        is_there = usual is not None and self.members.get(usual.peer) is usual
        if not (usual and is_there and worker.requests and workers >= len(self.members)):
            usual = worker.detokenizer = self._least_busy()
        request.has_stream = True
        self._open_on(usual, request, now)

    def move(self, request: Request, old_rid: str) -> None:
        """Once when it loses its worker and gets a new id, and again when it has the next."""
        if request.detokenizer:
            origin = request.origin if old_rid == request.rid else None
            message = MoveStream(old_rid, request.rid, origin)
            self._effects.send_peer(request.detokenizer.peer, encode(message))

    def close(self, request: Request, has_ended: bool) -> None:
        """`has_ended` if the detokenizer ended it, and so needs no telling."""
        self.orphans.pop(request, None)
        if detokenizer := request.detokenizer:
            del detokenizer.streams[request]
            request.detokenizer = None
            if not has_ended:
                self._effects.send_peer(detokenizer.peer, encode(CloseStream(request.rid)))

    def forward(
        self, frame: BatchTokenIDOutSlim, payload: bytes, requests: list[Request | None], now: float
    ) -> None:
        """`requests` has None for each row that does not count."""
        for detokenizer in dict.fromkeys([each.detokenizer for each in requests if each]):
            if detokenizer:
                self._send_frame(detokenizer, frame, payload, requests, now)
                continue
            for row, request in enumerate(requests):
                if request and not request.detokenizer:
                    request.backlog.append(frame.single_row(row))

    def accepts(self, peer: bytes, decoded: Decoded, now: float) -> bool:
        """False for text from before a `StartOver`, which is being made again."""
        detokenizer = self.members[peer]
        detokenizer.last_heard = now
        if decoded.epoch != detokenizer.epoch:
            return False
        while len(detokenizer.unanswered) > max(0, detokenizer.sent - decoded.frames):
            detokenizer.unanswered.popleft()
        return True

    def _least_busy(self) -> Detokenizer:
        return min(self.members.values(), key=lambda each: len(each.streams))

    def _reassign(self, now: float) -> None:
        if self.members:
            orphans, self.orphans = self.orphans, {}
            for request in orphans:
                self._open_on(self._least_busy(), request, now)

    def _open_on(self, detokenizer: Detokenizer, request: Request, now: float) -> None:
        backlog, request.backlog = request.backlog, []
        request.detokenizer, request.opened_at = detokenizer, detokenizer.sent
        detokenizer.streams[request] = None
        delivered = len(request.output) - sum([len(frame.output_ids[0]) for frame in backlog])
        opening = messages.for_detokenizer(request, request.output[:delivered])
        self._effects.send_peer(detokenizer.peer, encode(opening))
        for frame in backlog:
            frame.rids = [request.rid]
            self._send_frame(detokenizer, frame, encode(frame), [request], now)

    def _send_frame(
        self,
        detokenizer: Detokenizer,
        frame: BatchTokenIDOutSlim,
        payload: bytes,
        requests: list[Request | None],
        now: float,
    ) -> None:
        if not detokenizer.unanswered:
            detokenizer.last_heard = now
        detokenizer.sent += 1
        detokenizer.unanswered.append((frame, requests))
        self._effects.send_peer(detokenizer.peer, payload)
