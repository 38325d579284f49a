"""A client's call, and the task that it asks for. Neither changes once it has arrived."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.protocol import validation
from tokenloom.protocol.client_wire import (
    Chat,
    ChatPrompt,
    Describe,
    Generate,
    TextPrompt,
    Tokenize,
    TokenPrompt,
)
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.runtime.prefix_tree import pack


class GenerateTask(NamedTuple):
    """Answers to a prompt. Once the prompt is tokenized, each answer becomes a request."""

    prompt: TextPrompt | ChatPrompt | Chat | bytes  # the last is packed token ids
    options: GenerationOptions
    stream: bool = True
    resume: dict[int, list[int]] | None = None
    vocabulary: str = ""  # the fingerprint of the one that its token ids are of, if known
    wants_acceptance: bool = False

    @property
    def answers(self) -> dict[int, list[int]]:
        """The answers that are to be made, by index, each with its tokens so far."""
        return self.resume or {index: [] for index in range(self.options.n)}


# The router answers the last two by itself, with one message.
Task = GenerateTask | Tokenize | Describe
# A call that names no tenant has its connection as one.
Tenant = str | bytes


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A task, the connection that gets its replies, and the tenant whose share it takes."""

    peer: bytes
    call_id: int
    options: CallOptions
    task: Task
    tenant: Tenant
    size: int  # as it was sent, in bytes
    arrived: float

    @property
    def answer_count(self) -> int:
        """How many requests it counts as."""
        task = self.task
        return len(task.resume or ()) or task.options.n if isinstance(task, GenerateTask) else 1


def read_call(peer: bytes, message: Generate | Tokenize | Describe, size: int, now: float) -> Call:
    """Checks all that can be checked of a call without its model. Raises `InvalidRequest`."""
    task: Task
    if isinstance(message, Generate):
        message.check_size(size)
        options, generation = message.read_options()
        given, rest = message.prompt, (message.stream, message.resume, message.vocabulary)
        prompt = _packed(given.ids) if isinstance(given, TokenPrompt) else given
        task = GenerateTask(prompt, generation, *rest, wants_acceptance=message.version >= 2)
    else:
        validation.check_size(size)
        tenant = message.tenant if isinstance(message, Tokenize) else ""
        options, task = CallOptions.read({"model": message.model, "tenant": tenant}), message
    return Call(peer, message.call_id, options, task, options.tenant or peer, size, now)


def _packed(ids: list[int]) -> bytes:
    try:
        return pack(ids)
    except struct.error:
        token = max(ids, key=abs)
        raise InvalidRequest(f"the prompt has token id {token}, outside the vocabulary") from None
