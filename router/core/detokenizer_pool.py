"""The router's side of the detokenizers: their streams, and rebuilding those when one is lost.

A frame is kept until its text has come back. So the journal, less the rows of those frames, is
exactly what each client has been sent.
"""

import itertools
import logging
from collections import deque
from dataclasses import dataclass, field

from msgspec import structs

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Origin
from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import (
    CloseStream,
    Decoded,
    MoveStream,
    OpenStream,
    StartOver,
    Vocabulary,
)
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.router.core.effects import Effects
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Worker

log = logging.getLogger(__name__)

Rows = list[Request | None]  # the request of each row of a frame, or None if it does not count


@dataclass(eq=False, slots=True)
class _Detokenizer:
    peer: bytes
    epoch: int
    version: int
    vocabularies: dict[tuple[str, int], Vocabulary] = field(default_factory=dict)
    streams: dict[Request, int] = field(default_factory=dict)  # to `sent` when each was opened
    sent: int = 0  # frames
    unanswered: deque[tuple[BatchTokenIDOutSlim, Rows]] = field(default_factory=deque)
    last_heard: float = 0.0

    def place_of(self, vocabulary: Vocabulary) -> tuple[str, int]:
        # One of the first release has only the latest vocabulary of each name.
        return vocabulary.model, vocabulary.revision * (self.version >= 2)


class DetokenizerPool:
    """The connected detokenizers, and which of them has each request's stream."""

    def __init__(self, effects: Effects) -> None:
        self.members: dict[bytes, _Detokenizer] = {}  # by peer
        # The streams that have no detokenizer, each with the rows that await one.
        self.backlogs: dict[Request, list[BatchTokenIDOutSlim]] = {}
        self._effects = effects
        self._epochs = itertools.count(1)
        self._holders: dict[Request | None, _Detokenizer] = {}
        self._origins: dict[Request, tuple[Origin, Vocabulary]] = {}  # of every stream
        self._usual: dict[Worker, _Detokenizer] = {}

    def add(self, peer: bytes, version: int, vocabularies: list[Vocabulary], now: float) -> None:
        """Takes on a detokenizer, and gives it the vocabularies and any streams that wait."""
        detokenizer = self.members[peer] = _Detokenizer(peer, next(self._epochs), version)
        self._effects.send_peer(peer, encode(StartOver(detokenizer.epoch)))
        for vocabulary in vocabularies:
            self._teach(detokenizer, vocabulary)
        self._reassign(now)

    def remove(self, peer: bytes, now: float) -> None:
        """Moves the streams of a lost peer to the others, if it was a detokenizer."""
        detokenizer = self.members.pop(peer, None)
        if detokenizer is None:
            return
        streams = detokenizer.streams
        log.warning("a detokenizer was lost, with %d streams", len(streams))
        for request in streams:
            del self._holders[request]
            self.backlogs[request] = []
        first = detokenizer.sent - len(detokenizer.unanswered)
        for number, (frame, requests) in enumerate(detokenizer.unanswered, first):
            for row, each in enumerate(requests):
                if each and each in streams and number >= streams[each]:
                    self.backlogs[each].append(frame.single_row(row))
        self._usual = {worker: each for worker, each in self._usual.items() if each.peer != peer}
        self._reassign(now)

    def remove_frozen(self, now: float) -> None:
        """Gives up on each detokenizer whose text is overdue."""
        for peer, each in list(self.members.items()):
            if each.unanswered and now - each.last_heard > limits.FROZEN_SECONDS:
                self.remove(peer, now)

    def forget_worker(self, worker: Worker) -> None:
        """Forgets which detokenizer a worker that has left kept to."""
        self._usual.pop(worker, None)

    def announce(self, vocabulary: Vocabulary) -> None:
        """Gives a vocabulary to every detokenizer. One without pieces has them forget it."""
        for detokenizer in self.members.values():
            self._teach(detokenizer, vocabulary)

    def open(
        self,
        request: Request,
        origin: Origin,
        vocabulary: Vocabulary,
        worker: Worker,
        stays: bool,
        now: float,
    ) -> None:
        """Opens a placed request's stream, or tells the one that it has of its new origin.

        With `stays`, it goes to the detokenizer that has the worker's other streams.
        """
        is_open, self._origins[request] = request in self._origins, (origin, vocabulary)
        if is_open:
            self.move(request, request.rid, origin)
            return
        if not (stays and worker in self._usual):
            self._usual[worker] = self._least_busy()
        self._open_on(self._usual[worker], request, [], now)

    def origin_of(self, request: Request) -> Origin:
        """Returns where a request that has been placed is being answered."""
        return self._origins[request][0]

    def move(self, request: Request, old_rid: str, origin: Origin | None = None) -> None:
        """Tells a request's detokenizer that only rows with its present id count."""
        if detokenizer := self._holders.get(request):
            message = MoveStream(old_rid, request.rid, origin)
            self._effects.send_peer(detokenizer.peer, encode(message))

    def close(self, request: Request, has_ended: bool) -> None:
        """Closes a request's stream. If its detokenizer `has_ended` it, that needs no telling."""
        self._origins.pop(request, None)
        self.backlogs.pop(request, None)
        if detokenizer := self._holders.pop(request, None):
            del detokenizer.streams[request]
            if not has_ended:
                self._effects.send_peer(detokenizer.peer, encode(CloseStream(request.rid)))

    def forward(
        self, frame: BatchTokenIDOutSlim, payload: bytes, requests: Rows, now: float
    ) -> None:
        """Sends a frame's own bytes to each detokenizer that has a stream in it."""
        for detokenizer in dict.fromkeys(map(self._holders.get, requests)):
            if detokenizer:
                self._send_frame(detokenizer, frame, payload, requests, now)
        if self.backlogs:
            for row, request in enumerate(requests):
                if request and request in self.backlogs:
                    self.backlogs[request].append(frame.single_row(row))

    def accepts(self, peer: bytes, decoded: Decoded, now: float) -> bool:
        """Lets go of the frames that a reply is for, unless it is from before a `StartOver`."""
        detokenizer = self.members[peer]
        detokenizer.last_heard = now
        if decoded.epoch != detokenizer.epoch:
            return False
        while len(detokenizer.unanswered) > max(0, detokenizer.sent - decoded.frames):
            detokenizer.unanswered.popleft()
        return True

    def _teach(self, detokenizer: _Detokenizer, vocabulary: Vocabulary) -> None:
        place = detokenizer.place_of(vocabulary)
        if detokenizer.vocabularies.pop(place, None) is not vocabulary:
            self._effects.send_peer(detokenizer.peer, encode(vocabulary))
        if vocabulary.pieces:
            detokenizer.vocabularies[place] = vocabulary

    def _least_busy(self) -> _Detokenizer:
        return min(self.members.values(), key=lambda each: len(each.streams))

    def _reassign(self, now: float) -> None:
        if self.members:
            backlogs, self.backlogs = self.backlogs, {}
            for request, backlog in backlogs.items():
                self._open_on(self._least_busy(), request, backlog, now)

    def _open_on(
        self,
        detokenizer: _Detokenizer,
        request: Request,
        backlog: list[BatchTokenIDOutSlim],
        now: float,
    ) -> None:
        self._holders[request], detokenizer.streams[request] = detokenizer, detokenizer.sent
        delivered = len(request.output) - sum([len(frame.output_ids[0]) for frame in backlog])
        origin, vocabulary = self._origins[request]
        self._teach(detokenizer, vocabulary)
        if detokenizer.version < 3:  # it finds the vocabulary by the origin, and knows no adapters
            origin = structs.replace(origin, model=vocabulary.model)
        opening = _opening(request, request.output[:delivered], origin)
        opening = structs.replace(opening, revision=vocabulary.revision, model=vocabulary.model)
        self._effects.send_peer(detokenizer.peer, encode(opening))
        for frame in backlog:
            frame.rids = [request.rid]
            self._send_frame(detokenizer, frame, encode(frame), [request], now)

    def _send_frame(
        self,
        detokenizer: _Detokenizer,
        frame: BatchTokenIDOutSlim,
        payload: bytes,
        requests: Rows,
        now: float,
    ) -> None:
        if not detokenizer.unanswered:
            detokenizer.last_heard = now
        detokenizer.sent += 1
        detokenizer.unanswered.append((frame, requests))
        self._effects.send_peer(detokenizer.peer, payload)


def _opening(request: Request, delivered: list[int], origin: Origin) -> OpenStream:
    options, prompt = request.source.options, request.source.tokens
    return OpenStream(
        rid=request.rid,
        client=request.call.peer,
        call_id=request.call.call_id,
        index=request.index,
        last_prompt_token=prompt[-1],
        stop_strings=options.stop or [],
        stop_token_ids=options.stop_token_ids or [],
        ignore_eos=options.ignore_eos,
        show_stop=options.no_stop_trim,
        skip_special_tokens=options.skip_special_tokens,
        prompt_tokens=len(prompt),
        delivered=delivered,
        origin=origin,
    )
