"""A client's call, and the task that it asks for. Neither changes once it has arrived."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.protocol import validation
from tokenloom.protocol.client_wire import Describe, Embed, Generate, Tokenize
from tokenloom.protocol.options import CallOptions, EmbeddingOptions, GenerationOptions
from tokenloom.protocol.sampling_defaults import SAMPLING_KEYS
from tokenloom.protocol.tasks import ModelTask
from tokenloom.router.records.accounts import Account
from tokenloom.router.records.prompts import EncodedPrompt, read_inputs, read_prompt
from tokenloom.router.records.receipts import Receipt
from tokenloom.runtime.tenants import Tenant


class GenerateTask(NamedTuple):
    """Answers to a prompt. Once the prompt is tokenized, each answer becomes a request."""

    prompt: EncodedPrompt | bytes  # the latter is packed token ids
    options: GenerationOptions
    stream: bool = True
    resume: dict[int, list[int]] | None = None
    vocabulary: str = ""  # the fingerprint of the one that its token ids are of, if known
    revision: str = ""  # that began its answers, if known
    wants_acceptance: bool = False
    left_to_model: tuple[str, ...] = ()  # the options that take the model's defaults
    fit_to_context: bool = False
    return_progress: bool = False
    images: tuple[bytes, ...] = ()

    @property
    def answers(self) -> dict[int, list[int]]:
        """The answers that are to be made, by index, each with its tokens so far."""
        return self.resume or {index: [] for index in range(self.options.n)}


class TokenizeTask(NamedTuple):
    """A prompt's token ids."""

    prompt: EncodedPrompt | bytes
    images: tuple[bytes, ...] = ()


class EmbedTask(NamedTuple):
    """A vector or a score for each input. Once they are tokenized, they are cut into parts."""

    prompt: EncodedPrompt
    name: ModelTask
    options: EmbeddingOptions
    images: tuple[()] = ()


# The router answers the last two by itself, with one message.
Task = GenerateTask | EmbedTask | TokenizeTask | Describe
CallMessage = Generate | Embed | Tokenize | Describe


class Sender(NamedTuple):
    """The connection that a call comes on, and who is known to be at its other end."""

    peer: bytes
    connection: str  # a name for it that no other router's connection has
    client_key: str = ""  # a digest; empty with the cluster's own key, or with none

    def tenant(self, name: str) -> Tenant:
        """Returns whose share a call takes, given the tenant that it names."""
        if self.client_key:
            return Tenant(f"key {self.client_key}", name)
        return Tenant(name or f"connection {self.connection}")


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A task, the connection that gets its replies, and the tenant whose share it takes."""

    peer: bytes
    call_id: int
    options: CallOptions
    task: Task
    tenant: Tenant
    arrived: float
    account: Account = field(default_factory=Account)
    receipt: Receipt = field(default_factory=Receipt)

    @property
    def is_for_workers(self) -> bool:
        """Whether it makes requests, which the router cannot answer by itself."""
        return isinstance(self.task, GenerateTask | EmbedTask)

    @property
    def answer_count(self) -> int:
        """How many requests it counts as."""
        task = self.task
        return len(task.resume or ()) or task.options.n if isinstance(task, GenerateTask) else 1

    @property
    def may_be_shortened(self) -> bool:
        """Whether its answers may end where the context does, short of `max_new_tokens`."""
        return isinstance(self.task, GenerateTask) and self.task.fit_to_context

    @property
    def wants_progress(self) -> bool:
        """Whether its client is to be told how much of the prompt has been read."""
        return isinstance(self.task, GenerateTask) and self.task.return_progress

    @property
    def is_resumed(self) -> bool:
        """Whether its answers were begun on another router."""
        return isinstance(self.task, GenerateTask) and bool(self.task.resume)


Identify = Callable[[Sender, str], tuple[Account, Tenant]]


def read_call(
    sender: Sender, message: CallMessage, size: int, identify: Identify, now: float
) -> Call:
    """Checks all that can be checked of a call without its model. Raises `InvalidRequest`."""
    task: Task
    if isinstance(message, Generate):
        message.check_size(size)
        options, generation = message.read_options()
        rest = message.stream, message.resume, message.vocabulary, message.revision
        left = tuple(name for name in SAMPLING_KEYS if name in message.left_to_model)
        wishes = message.version >= 2, left, message.fit_to_context, message.return_progress
        task = GenerateTask(read_prompt(message.prompt), generation, *rest, *wishes, message.images)
    elif isinstance(message, Embed):  # decoding it has checked its options
        validation.check_size(size)
        options = message.call
        task = EmbedTask(read_inputs(message.prompt), message.task, message.options)
    elif isinstance(message, Tokenize):
        validation.check_size(size, message.images)
        options = CallOptions.read({"model": message.model, "tenant": message.tenant})
        task = TokenizeTask(read_prompt(message.prompt), message.images)
    else:
        validation.check_size(size)
        options, task = (
            CallOptions.read({"model": message.model, "tenant": message.tenant}),
            message,
        )
    account, tenant = identify(sender, options.tenant)
    return Call(sender.peer, message.call_id, options, task, tenant, now, account)
