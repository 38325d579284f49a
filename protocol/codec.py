"""msgpack in and out. Whatever is wrong with the bytes, decoding raises `MalformedFrame`."""

from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from tokenloom.protocol.engine.control import (
    Control,
    ControlCall,
    ControlReply,
    TaggedControl,
    UnknownControl,
)
from tokenloom.protocol.engine.embeddings import PooledBatch
from tokenloom.protocol.engine.images import ImageLayout
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, RelayedFrame
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.errors import MalformedFrame, one_line

_Message = TypeVar("_Message")

# Besides its own error, msgspec lets through those of bad UTF-8, deep nesting, absurd lengths,
# unhashable keys and out-of-range timestamps.
_DECODE_ERRORS = (
    msgspec.DecodeError,
    ValueError,
    RecursionError,
    MemoryError,
    TypeError,
    OverflowError,
)

encode = msgspec.msgpack.encode


class Decoder(Generic[_Message]):
    """Decodes msgpack as one type of message, or as one of a union."""

    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode

    def __call__(self, payload: bytes) -> _Message:
        """Returns the message. Raises `MalformedFrame`."""
        try:
            message: _Message = self._decode(payload)
        except _DECODE_ERRORS as error:
            raise MalformedFrame(one_line(str(error)) or type(error).__name__) from error
        return message


decode_request = Decoder[TokenizedGenerateReqInput](TokenizedGenerateReqInput)
decode_abort = Decoder[list[str]](list[str])

_Ours = WorkerReport | PooledBatch | ImageLayout
_Output = BatchTokenIDOutSlim | _Ours | ControlReply
_decode_output = Decoder[_Output](_Output)
_skim_output = Decoder[_Output](RelayedFrame | _Ours | ControlReply)
_decode_call = Decoder[ControlCall](ControlCall)
_decode_tagged = Decoder[TaggedControl](TaggedControl)
_decode_unknown = Decoder[UnknownControl](UnknownControl)


def decode_output(payload: bytes) -> _Output:
    """Decodes whatever an engine sends on its output socket, and checks a frame's columns."""
    return _checked(_decode_output(payload))


def skim_output(payload: bytes) -> _Output:
    """Decodes as `decode_output` does, but does not look inside a prompt's likeliest tokens."""
    return _checked(_skim_output(payload))


def _checked(message: _Output) -> _Output:
    if isinstance(message, BatchTokenIDOutSlim):
        message.check_columns()
    return message


def decode_control(payload: bytes) -> Control:
    """Decodes a control message in either of its forms, or else as one that is unknown."""
    with suppress(MalformedFrame):
        return _decode_call(payload)
    with suppress(MalformedFrame):
        return _decode_tagged(payload)
    return _decode_unknown(payload)
