"""A client's open calls, each with the tokens from which another router can resume it. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable

from tokenloom.protocol.client_wire import (
    Cancel,
    Chunk,
    Chunks,
    Describe,
    Description,
    Drain,
    Failure,
    Generate,
    GetStatus,
    Ping,
    Pong,
    Status,
    ToClient,
    Tokenize,
    Tokens,
)
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import DeadlineExceeded, RequestFailed, TokenloomError

_MOST_FRUITLESS_TRIES = 16

Question = Generate | GetStatus | Drain | Tokenize | Describe
Reply = Chunk | Status | Tokens | Description | TokenloomError

_decode = Decoder[Question](Question)


class Inbox:
    """One call's replies. A slow reader holds up nobody: at most its own answer piles up here."""

    __slots__ = (
        "answers",
        "call_id",
        "deadline",
        "model",
        "on_reply",
        "payload",
        "replies",
        "tries",
    )

    def __init__(self, question: Question, payload: bytes, now: float) -> None:
        self.call_id = question.call_id
        self.payload = payload  # not the question, whose lists the caller may go on to change
        self.answers: dict[int, list[int]] = {}  # the unfinished ones, with their tokens
        self.deadline: float | None = None
        if isinstance(question, Generate):
            self.answers = question.answers
            self.deadline = None if question.deadline is None else now + question.deadline
        self.model = ""  # that began the answer, and so must carry it on
        self.tries = 0  # since its last chunk
        self.replies: deque[Reply] = deque()
        self.on_reply: Callable[[], object] | None = None

    def put(self, reply: Reply) -> None:
        self.replies.append(reply)
        if self.on_reply:
            on_reply, self.on_reply = self.on_reply, None
            on_reply()


class Calls:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.open: dict[int, Inbox] = {}
        self._clock = clock
        self._ids = itertools.count()
        self._send: Callable[[bytes], object] | None = None

    def next_id(self) -> int:
        return next(self._ids)

    def start(self, question: Question, payload: bytes) -> Inbox:
        inbox = self.open[question.call_id] = Inbox(question, payload, self._clock())
        if self._send:
            inbox.tries += 1
            self._send(payload)
        return inbox

    def cancel(self, inbox: Inbox) -> None:
        """Abort a call, unless it has ended."""
        if self.open.pop(inbox.call_id, None) and self._send:
            self._send(encode(Cancel(inbox.call_id)))

    def connected(self, send: Callable[[bytes], object]) -> None:
        """To a router that knows none of these calls."""
        self._send = send
        for inbox in list(self.open.values()):
            self._send_again(inbox, send)

    def disconnected(self) -> None:
        self._send = None

    def ping(self) -> None:
        if self._send:
            self._send(encode(Ping(list(self.open))))
        else:  # otherwise the router sees to it
            for inbox in list(self.open.values()):
                self._end_if_late(inbox)

    def handle(self, message: ToClient) -> None:
        match message:
            case Chunks():
                for call_id, chunk in message.rows:
                    inbox = self.open.get(call_id)
                    if inbox and (tokens := inbox.answers.get(chunk.index)) is not None:
                        tokens += chunk.token_ids
                        inbox.tries = 1
                        if chunk.origin:
                            inbox.model = chunk.origin.model
                        if chunk.finish_reason:
                            del inbox.answers[chunk.index]
                            if not inbox.answers:
                                del self.open[call_id]
                        inbox.put(chunk)
            case Failure():
                self.end(message.call_id, message.exception())
            case Status() | Tokens() | Description():
                self.end(message.call_id, message)
            case Pong():
                for call_id in message.unknown_calls:
                    if self._send and (inbox := self.open.get(call_id)):
                        self._send_again(inbox, self._send)

    def end(self, call_id: int, reply: Reply) -> None:
        if inbox := self.open.pop(call_id, None):
            inbox.answers = {}
            inbox.put(reply)

    def _end_if_late(self, inbox: Inbox) -> bool:
        is_late = inbox.deadline is not None and self._clock() >= inbox.deadline
        if is_late:
            self.end(
                inbox.call_id, DeadlineExceeded("the deadline passed while no router answered")
            )
        return is_late

    def _send_again(self, inbox: Inbox, send: Callable[[bytes], object]) -> None:
        inbox.tries += 1
        if inbox.tries == 1:
            send(inbox.payload)
            return
        if inbox.tries > _MOST_FRUITLESS_TRIES:
            self.end(
                inbox.call_id, RequestFailed("routers keep losing this request; see their logs")
            )
        elif not self._end_if_late(inbox):
            question = _decode(inbox.payload)
            if isinstance(question, Generate):
                question.resume, question.model = inbox.answers, inbox.model or question.model
                if inbox.deadline is not None:
                    question.deadline = max(inbox.deadline - self._clock(), 1e-3)
            # Under a new id, so that nothing of the last try can be taken for this one's.
            del self.open[inbox.call_id]
            inbox.call_id = question.call_id = self.next_id()
            self.open[inbox.call_id] = inbox
            send(encode(question))
