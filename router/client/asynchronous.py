"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Self, TypeVar, Unpack, cast

from tokenloom.protocol.client_wire import (
    Accepted,
    Chat,
    Chunk,
    Describe,
    Description,
    Drain,
    Generate,
    GetStatus,
    Reload,
    Status,
    Tokenize,
    TokenPrompt,
    Tokens,
)
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, TokenloomError
from tokenloom.protocol.limits import MAX_MODELS, ROUTER_ADDRESS
from tokenloom.protocol.model_info import ModelInfo, vocabulary_of
from tokenloom.protocol.status import ClusterStatus
from tokenloom.protocol.transport.keys import KEY_VARIABLE, load_key
from tokenloom.router.chat.decoder import ChatDecoder
from tokenloom.router.chat.events import ChatEvent, ChatProgress, ChatStart
from tokenloom.router.chat.formats import NAMED
from tokenloom.router.chat.plan import ChatPlan
from tokenloom.router.client import old_router
from tokenloom.router.client.calls import CallMessage, Inbox, OldRouterRefusal, Reply
from tokenloom.router.client.chat_reply import ChatReply, join_events
from tokenloom.router.client.completion import Completion, join_chunks
from tokenloom.router.client.connection import Connection
from tokenloom.router.client.embeddings import (
    Embeddings,
    EmbedInput,
    EmbedOptions,
    Ranking,
    RerankOptions,
    join_vectors,
    make_embed,
    make_rerank,
    rank,
)
from tokenloom.router.client.options import (
    ChatOptions,
    Messages,
    Options,
    PromptInput,
    PromptOptions,
    make_chat_call,
    make_generate,
    make_tokenize,
)
from tokenloom.router.client.progress import ProgressFilter
from tokenloom.router.client.schemas import Value

DEFAULT_TIMEOUT = 4.0
_KEPT_PER_NAME = 2  # descriptions, since two revisions answer during a rollout

Addresses = str | Sequence[str]
KeyFile = str | os.PathLike[str] | None

_Reply = TypeVar("_Reply")
_Replies = AsyncGenerator[Accepted | Chunk, None]


class Tokenized(NamedTuple):
    """A prompt's token ids, and the model whose vocabulary they are of."""

    ids: list[int]
    model: ModelInfo


class RouterClient:
    """Makes any number of concurrent calls to a cluster, on one event loop and one connection.

    Of several addresses, given as a list or with commas, it uses one at a time. `timeout` is how
    long a router may stay silent, not how long a request may take. `key` is a file from
    `tokenloom keygen`, by default the one that TOKENLOOM_KEY names.
    """

    def __init__(
        self,
        address: Addresses = ROUTER_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        key: KeyFile = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self.address = address if isinstance(address, str) else ",".join(address)
        self._timeout = timeout
        key = key or os.environ.get(KEY_VARIABLE)
        self._key = load_key(key) if key else None
        self._connection: Connection | None = None
        self._models: dict[tuple[str, str], ModelInfo] = {}  # by name and fingerprint

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompt: PromptInput, **options: Unpack[Options]) -> Completion:
        """Returns the whole answer to a prompt: a text, token ids, or the messages of a chat.

        The answer is the model's own text, with any reasoning and tool calls left in it.
        Cancelling the task aborts the request.
        """
        return join_chunks([chunk async for chunk in self._chunks(prompt, options, stream=False)])

    def stream(
        self, prompt: PromptInput, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the answer that `generate` would return, in chunks, as it is made.

        Leaving the loop aborts the request.
        """
        return self._chunks(prompt, options, stream=True)

    async def chat(
        self,
        messages: Messages,
        *,
        schema: type[Value] | None = None,
        **options: Unpack[ChatOptions],
    ) -> ChatReply[Value]:
        """Returns the answer to a conversation, with its reasoning, text and tool calls apart.

        With a `schema`, which is a pydantic model or a type that msgspec decodes, the text is JSON
        and the reply's `parsed` is its value. Cancelling the task aborts the request.
        """
        events = [event async for event in self._events(messages, schema, options, stream=False)]
        return join_events(events, schema)

    def stream_chat(
        self, messages: Messages, *, schema: type[Any] | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatEvent, None]:
        """Yields the answer that `chat` would return, as events, as it is made.

        Leaving the loop aborts the request.
        """
        return self._events(messages, schema, options, stream=True)

    async def embed(self, inputs: EmbedInput, **options: Unpack[EmbedOptions]) -> Embeddings:
        """Returns a vector for a text or a list of token ids, or for each in a list of those."""
        return join_vectors(await self._ask(make_embed(inputs, options), list))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """Scores each document against a query, and returns the best `top_n` first."""
        if not (top_n is None or (isinstance(top_n, int) and top_n >= 0)):
            raise InvalidRequest("top_n must be a whole number, of at least 0")
        parts = await self._ask(make_rerank(query, documents, options), list)
        return rank(join_vectors(parts), top_n)

    async def tokenize(self, prompt: PromptInput, **options: Unpack[PromptOptions]) -> Tokenized:
        """Returns the token ids that `generate` would give the model, and that model.

        To generate from the ids, pass the model on as `model`. The call is then refused if the
        name has come to mean another vocabulary.
        """
        return await self._tokenize(make_tokenize(prompt, options))

    async def describe(self, model: str | None = None, *, tenant: str = "") -> ModelInfo:
        """Returns a model's name, context and vocabulary. Its `decode` turns ids into text."""
        return (await self.tokenize([], model=model, tenant=tenant)).model

    async def status(self, *, tenant: str = "", brief: bool = False) -> ClusterStatus:
        """Returns the cluster's models, workers, tenants, queues and counters as they are now.

        With a `tenant`, it has only what that may see. If `brief`, it only says who the caller is.
        """
        return (await self._ask(GetStatus(0, tenant, brief), Status)).cluster

    async def reload(self) -> ClusterStatus:
        """Has the cluster file and the key read again, and returns the status once they apply.

        Raises `InvalidRequest` if they are bad, and then nothing has changed.
        """
        return (await self._ask(Reload(0), Status)).cluster

    async def drain(self, worker: str) -> ClusterStatus:
        """Moves a worker's requests to the others, has it exit, and returns the new status."""
        return (await self._ask(Drain(0, worker), Status)).cluster

    async def close(self) -> None:
        """Aborts all open calls. A later call connects again."""
        if self._connection:
            self._connection.close(RequestFailed, "the client was closed")

    async def _chunks(
        self, prompt: PromptInput, options: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._answer(make_generate(prompt, options, stream))) as replies:
            async for reply in replies:
                if isinstance(reply, Chunk):
                    yield reply

    async def _events(
        self, messages: Messages, schema: Any, options: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[ChatEvent, None]:
        call = make_chat_call(messages, schema, options, stream)
        decoders: list[ChatDecoder] = []
        has_started = False
        async with aclosing(self._answer(call)) as replies:
            async for reply in replies:
                if isinstance(reply, Accepted):  # a vocabulary is fetched while the prompt is read
                    accepted = reply
                    model = await self._model_info(reply.model, reply.fingerprint, call.tenant)
                    continue
                if not (decoders or reply.progress):  # until now, the call could change revision
                    decoders = _make_decoders(call, accepted, model)
                if not has_started:
                    has_started = True
                    yield ChatStart(model)
                if reply.progress:
                    yield ChatProgress(reply.index, reply)
                    continue
                for event in decoders[reply.index].feed(reply):
                    yield event

    def _answer(self, call: Generate) -> _Replies:
        replies = self._replies(call, first_token_at={})
        return _with_progress(replies) if call.return_progress else replies

    async def _replies(self, call: Generate, first_token_at: dict[int, float]) -> _Replies:
        """Sends a call and yields its replies. A chat's first chunk follows its acceptance."""
        connection, refusal = self._connect(), None
        if not (isinstance(call.prompt, Chat) and connection.calls.router_version == 1):
            inbox = connection.start(call)
            inbox.first_token_at = first_token_at
            if isinstance(call.prompt, TokenPrompt):  # the inbox has them in a tenth of the memory
                call.prompt.ids = []
            try:
                while inbox.replies or inbox.answers:
                    reply = inbox.replies.popleft() if inbox.replies else await _next_reply(inbox)
                    if isinstance(reply, OldRouterRefusal):
                        refusal, call = reply
                    elif isinstance(reply, Chunk | Accepted):
                        yield reply
                    else:
                        raise _as_error(reply)
            finally:
                connection.calls.cancel(inbox)
            if refusal is None:
                return
        ids, model = await self._tokenize(old_router.tokenize_call(call))
        fitted, accepted = old_router.fit_to_model(call, ids, model), None
        if isinstance(call.prompt, Chat):
            fitted, accepted = old_router.plain_call(fitted, ids, model)
            yield accepted
        elif refusal and fitted.sampling == call.sampling:
            raise refusal
        async with aclosing(self._replies(fitted, first_token_at)) as replies:
            async for each in replies:
                if isinstance(each, Chunk) or not accepted:
                    yield each

    async def _tokenize(self, call: Tokenize) -> Tokenized:
        tokens = await self._ask(call, Tokens)
        model = await self._model_info(tokens.model, tokens.fingerprint, call.tenant)
        return Tokenized(tokens.ids, model)

    async def _model_info(self, name: str, fingerprint: str, tenant: str) -> ModelInfo:
        async with self._connect().describing:  # so that a burst fetches a vocabulary once
            info = self._models.pop((name, fingerprint), None)
            if info is None:
                info = (await self._ask(Describe(0, name, fingerprint, tenant), Description)).info
            same_name = [key for key in self._models if key[0] == name]
            for key in same_name[: 1 - _KEPT_PER_NAME] + list(self._models)[:-MAX_MODELS]:
                self._models.pop(key, None)
            self._models[name, info.fingerprint] = info
        return info

    async def _ask(self, call: CallMessage, kind: type[_Reply]) -> _Reply:
        connection = self._connect()
        inbox = connection.start(call)
        try:
            reply = await _next_reply(inbox)
        finally:
            connection.calls.cancel(inbox)
        if not isinstance(reply, kind):
            raise _as_error(reply)
        return reply

    def _connect(self) -> Connection:
        connection = self._connection
        if connection and not connection.closed:
            if connection.loop is asyncio.get_running_loop():
                return connection
            if connection.loop.is_running():
                raise RuntimeError("this client is in use on another event loop; make one for each")
            connection.close(RequestFailed, "the client moved to another event loop")
        addresses = [address.strip() for address in self.address.split(",")]
        self._connection = Connection(addresses, self._key, self._timeout)
        return self._connection


def _make_decoders(call: Generate, accepted: Accepted, model: ModelInfo) -> list[ChatDecoder]:
    if vocabulary_of(model.fingerprint) != vocabulary_of(accepted.fingerprint):
        raise RequestFailed("the cluster's model changed during the request")
    _, options = call.read_options()
    chat, chat_format = cast(Chat, call.prompt), accepted.chat_format or NAMED[model.tool_format]
    plan = ChatPlan(chat, options, chat_format, accepted.open_reasoning, model.control_spellings)
    return [ChatDecoder(plan, model) for _ in range(options.n)]


async def _with_progress(replies: _Replies) -> _Replies:
    progress = ProgressFilter()
    async with aclosing(replies):
        async for reply in replies:
            if isinstance(reply, Accepted):
                yield reply
                continue
            for chunk in progress.feed(reply):
                yield chunk


async def _next_reply(inbox: Inbox) -> Reply:
    arrived = asyncio.get_running_loop().create_future()
    inbox.on_reply = lambda: None if arrived.done() else arrived.set_result(None)
    await arrived
    return inbox.replies.popleft()


def _as_error(reply: object) -> TokenloomError:
    if isinstance(reply, TokenloomError):
        return reply
    return RequestFailed("the reply is of another kind")
