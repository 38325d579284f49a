"""A call's prompt as the router holds it, which is never as Python's objects.

Those can take sixty times the memory of their message, and making them stops the router's loop.
"""

import struct
from typing import NamedTuple

from msgspec import Raw, Struct

from tokenloom.protocol.client_wire import (
    Cancel,
    Chat,
    Describe,
    Drain,
    Embed,
    Generate,
    GetStatus,
    Inputs,
    Ping,
    Prompt,
    Reload,
    Tokenize,
    TokenPrompt,
)
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.detokenizer_wire import FromDetokenizer
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame
from tokenloom.protocol.launcher_wire import Orders
from tokenloom.runtime.prefix_tree import pack


class LazyGenerate(Generate, tag="Generate"):
    """A `Generate` whose prompt is left encoded."""

    prompt: Raw  # type: ignore[assignment]


class LazyTokenize(Tokenize, tag="Tokenize"):
    """A `Tokenize` whose prompt is left encoded."""

    prompt: Raw  # type: ignore[assignment]


class LazyEmbed(Embed, tag="Embed"):
    """An `Embed` whose inputs are left encoded."""

    prompt: Raw  # type: ignore[assignment]


_Call = LazyGenerate | LazyTokenize | LazyEmbed | Describe
FromPeer = _Call | Cancel | GetStatus | Drain | Reload | Ping | Orders | FromDetokenizer
decode_peer = Decoder[FromPeer](FromPeer)


class _Head(Struct, array_like=True):
    kind: str


_decode_head = Decoder[_Head](_Head)
_decode_ids = Decoder[TokenPrompt](TokenPrompt)


class EncodedPrompt(NamedTuple):
    """Text or messages, for a tokenizer process to decode and check."""

    payload: bytes
    is_chat: bool


def read_inputs(inputs: Inputs | Raw) -> EncodedPrompt:
    """Returns the inputs of an `Embed` as they are kept."""
    return EncodedPrompt(bytes(inputs) if isinstance(inputs, Raw) else encode(inputs), False)


def read_prompt(prompt: Prompt | Chat | Raw) -> EncodedPrompt | bytes:
    """Returns a prompt as it is kept: token ids packed, and anything else encoded."""
    payload = bytes(prompt) if isinstance(prompt, Raw) else encode(prompt)
    try:
        kind = _decode_head(payload).kind
        if kind != TokenPrompt.__name__:
            return EncodedPrompt(payload, is_chat=kind == Chat.__name__)
        ids = _decode_ids(payload).ids
        return pack(ids)
    except MalformedFrame as error:
        raise InvalidRequest(f"the request does not decode: {error}") from None
    except struct.error:
        token = max(ids, key=abs)
        raise InvalidRequest(f"the prompt has token id {token}, outside the vocabulary") from None
