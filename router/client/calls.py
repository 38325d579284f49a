"""A client's open calls, each with the tokens from which another router can resume it. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from tokenloom.protocol.client_wire import (
    Accepted,
    Cancel,
    Chunk,
    Chunks,
    Describe,
    Description,
    Drain,
    Embed,
    Failure,
    Generate,
    GetStatus,
    Ping,
    Pong,
    Reload,
    Status,
    ToClient,
    Tokenize,
    Tokens,
    Vectors,
)
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    RequestFailed,
    TokenloomError,
)
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.protocol.validation import check_size
from tokenloom.router.client.old_router import (
    READS_EVERY_PROMPT,
    TAKES_EVERY_TASK,
    misreading,
    too_new,
)
from tokenloom.router.client.options import encode_call

_MOST_FRUITLESS_TRIES = 16

CallMessage = Generate | Embed | GetStatus | Drain | Reload | Tokenize | Describe


class OldRouterRefusal(NamedTuple):
    """A refusal by a router of wire version 1, and the call as it would have to be sent again."""

    error: InvalidRequest
    call: Generate


_Whole = Status | Tokens | Description | list[Vectors]
Reply = Chunk | Accepted | _Whole | OldRouterRefusal | TokenloomError

_decode = Decoder[CallMessage](CallMessage)


class Inbox:
    """One call's replies. A slow reader holds up nobody: at most its own answer piles up here."""

    __slots__ = (
        "accepted",
        "answers",
        "call_id",
        "deadline",
        "first_token_at",
        "misreading",
        "model",
        "on_reply",
        "parts",
        "payload",
        "replies",
        "too_new",
        "tries",
    )

    def __init__(self, message: CallMessage, payload: bytes, now: float) -> None:
        self.call_id = message.call_id
        self.payload = payload  # not the message, whose lists the caller may go on to change
        self.answers: dict[int, list[int]] = {}  # the unfinished ones, with their tokens
        self.deadline: float | None = None
        if isinstance(message, Generate):
            self.answers = message.resume or {index: [] for index in range(message.sampling.n)}
            self.deadline = None if message.deadline is None else now + message.deadline
        elif isinstance(message, Embed):
            self.answers, seconds = {0: []}, message.call.deadline
            self.deadline = None if seconds is None else now + seconds
        self.parts: list[Vectors] = []  # of an `Embed`, so far
        self.too_new = too_new(message)  # why a router of an older version would refuse it
        self.misreading: InvalidRequest | None = None  # what ends it on an older router
        if isinstance(message, Generate | Tokenize):
            self.misreading = misreading(message.prompt)
        self.first_token_at: dict[int, float] = {}  # by answer
        self.accepted: Accepted | None = None
        self.model = ""  # that began the answer, and so must carry it on
        self.tries = 0  # since its last chunk
        self.replies: deque[Reply] = deque()
        self.on_reply: Callable[[], object] | None = None

    def put(self, reply: Reply) -> None:
        """Adds a reply, and wakes whoever waits for one."""
        self.replies.append(reply)
        if self.on_reply:
            on_reply, self.on_reply = self.on_reply, None
            on_reply()

    def remaining_call(self, now: float) -> CallMessage:
        """Returns the call that asks for all that has not come yet, in the time that is left."""
        message = _decode(self.payload)
        if isinstance(message, Generate):
            if self.model:
                message.resume, message.model = self.answers, self.model
                if self.accepted:
                    message.model = self.accepted.model  # an older detokenizer names no adapter
                    message.vocabulary = vocabulary_of(self.accepted.fingerprint)
                    message.revision = self.accepted.revision
            if self.deadline is not None:
                message.deadline = max(self.deadline - now, 1e-3)
        elif isinstance(message, Embed) and self.deadline is not None:
            message.call = structs.replace(message.call, deadline=max(self.deadline - now, 1e-3))
        return message


class Calls:
    """Matches replies to calls, and sends the open calls again to each new router."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.open: dict[int, Inbox] = {}
        self.router_version: int | None = None  # known once it has accepted or refused a call
        self._clock = clock
        self._ids = itertools.count()
        self._send: Callable[[bytes], object] | None = None

    def start(self, message: CallMessage) -> Inbox:
        """Gives a call its id, and sends it once there is a router. Raises `InvalidRequest`."""
        message.call_id = next(self._ids)
        payload = encode_call(message)
        if isinstance(message, Generate):
            message.check_size(len(payload))
        else:
            check_size(len(payload), message.images if isinstance(message, Tokenize) else ())
        inbox = self.open[message.call_id] = Inbox(message, payload, self._clock())
        if self._send:
            inbox.tries += 1
            _send_call(inbox, payload, self._send)
        return inbox

    def cancel(self, inbox: Inbox) -> None:
        """Aborts a call, unless it has ended."""
        if self.open.pop(inbox.call_id, None) and self._send:
            self._send(encode(Cancel(inbox.call_id)))

    def connected(self, send: Callable[[bytes], object]) -> None:
        """Sends all open calls to a router that knows none of them."""
        self._send, self.router_version = send, None
        for inbox in list(self.open.values()):
            self._send_again(inbox, send)

    def disconnected(self) -> None:
        """Holds calls back until there is a router again."""
        self._send = None

    def ping(self) -> None:
        """Asks the router which calls it has lost. Without a router, ends those that are late."""
        if self._send:
            self._send(encode(Ping(list(self.open))))
        else:
            for inbox in list(self.open.values()):
                self._end_if_late(inbox)

    def handle(self, message: ToClient) -> None:
        """Passes a message from the router to the calls that it is for."""
        match message:
            case Chunks():
                now = self._clock()
                for call_id, chunk in message.rows:
                    inbox = self.open.get(call_id)
                    if inbox and (tokens := inbox.answers.get(chunk.index)) is not None:
                        if chunk.progress:  # which does not begin the answer
                            inbox.put(chunk)
                            continue
                        if not tokens:
                            inbox.first_token_at[chunk.index] = now
                        tokens += chunk.token_ids
                        inbox.tries = 1
                        if chunk.origin:
                            inbox.model = chunk.origin.model
                        if chunk.finish_reason:
                            chunk.decode_seconds = now - inbox.first_token_at.get(chunk.index, now)
                            del inbox.answers[chunk.index]
                            if not inbox.answers:
                                del self.open[call_id]
                        inbox.put(chunk)
            case Accepted():
                self.router_version = 2
                if (inbox := self.open.get(message.call_id)) and not inbox.model:
                    inbox.accepted = message
                    inbox.put(message)
            case Vectors():
                self._gather(message)
            case Failure():
                self._fail(message)
            case Status() | Tokens() | Description():
                self.end(message.call_id, message)
            case Pong():
                if message.version < READS_EVERY_PROMPT:
                    self._end_misread_calls()
                for call_id in message.unknown_calls:
                    if self._send and (inbox := self.open.get(call_id)):
                        self._send_again(inbox, self._send)

    def end(self, call_id: int, reply: Reply) -> None:
        """Gives a call its last reply, unless it has ended already."""
        if inbox := self.open.pop(call_id, None):
            inbox.answers = {}
            inbox.put(reply)

    def _gather(self, part: Vectors) -> None:
        if inbox := self.open.get(part.call_id):
            inbox.parts = [*(each for each in inbox.parts if each.run == part.run), part]
            if sum([each.count for each in inbox.parts]) >= part.total:
                self.end(part.call_id, inbox.parts)

    def _fail(self, failure: Failure) -> None:
        error, inbox = failure.exception(), self.open.get(failure.call_id)
        is_old_refusal = failure.version < TAKES_EVERY_TASK and type(error) is InvalidRequest
        if inbox and inbox.too_new and is_old_refusal and not inbox.accepted:
            self.end(failure.call_id, InvalidRequest(inbox.too_new))
        # A detokenizer may be of another version, but a newer router's acceptance comes first.
        if failure.version == 1:
            self.router_version = self.router_version or 1
        if inbox and self.router_version == 1 and type(error) is InvalidRequest:
            call = inbox.remaining_call(self._clock())
            if isinstance(call, Generate):
                self.end(failure.call_id, OldRouterRefusal(error, call))
        self.end(failure.call_id, error)

    def _end_misread_calls(self) -> None:
        """Ends the calls whose prompts are too new for the router, which may have taken them."""
        for inbox in list(self.open.values()):
            if inbox.misreading:
                self.cancel(inbox)
                inbox.answers = {}
                inbox.put(inbox.misreading)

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
            _send_call(inbox, inbox.payload, send)
            return
        if inbox.tries > _MOST_FRUITLESS_TRIES:
            self.end(
                inbox.call_id, RequestFailed("routers keep losing this request; see their logs")
            )
        elif not self._end_if_late(inbox):
            message, inbox.parts = inbox.remaining_call(self._clock()), []
            # Under a new id, so that nothing of the last try can be taken for this one's.
            del self.open[inbox.call_id]
            inbox.call_id = message.call_id = next(self._ids)
            self.open[inbox.call_id] = inbox
            _send_call(inbox, encode(message), send)


def _send_call(inbox: Inbox, payload: bytes, send: Callable[[bytes], object]) -> None:
    if inbox.misreading:  # so that the router's version comes before any reply to the call
        send(encode(Ping([])))
    send(payload)
