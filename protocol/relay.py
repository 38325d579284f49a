"""Frames as the router and the detokenizer read them, which only pass a prompt's scores on."""

from msgspec import Raw, field

from tokenloom.protocol.codec import Decoder
from tokenloom.protocol.engine.control import ControlReply
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import WorkerReport


class RelayedFrame(BatchTokenIDOutSlim, tag=BatchTokenIDOutSlim.__name__):
    """A frame in which the likeliest tokens at each position of a prompt stay encoded.

    They may be a million numbers, and every stream would wait while those became objects.
    """

    input_top_logprobs_val: list[list[Raw]] = field(default_factory=list)  # type: ignore[assignment]
    input_top_logprobs_idx: list[list[Raw]] = field(default_factory=list)  # type: ignore[assignment]


_Output = RelayedFrame | WorkerReport | ControlReply
_decode = Decoder[_Output](_Output)


def skim_output(payload: bytes) -> _Output:
    """Decodes as `decode_output` does, but does not look inside a prompt's likeliest tokens."""
    message = _decode(payload)
    if isinstance(message, RelayedFrame):
        message.check_columns()
    return message
