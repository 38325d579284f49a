"""A request that is one chat, whatever its API calls the messages and the tools."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple, cast

from tokenloom import (
    ChatEnd,
    ChatProgress,
    ChatReply,
    ChatStart,
    Chunk,
    ModelInfo,
    ReasoningDelta,
    TextDelta,
    Tokenized,
    ToolCallDelta,
    ToolCallStart,
)
from tokenloom.frontend.api.bodies import Body, Json
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.images import fetch_images
from tokenloom.frontend.api.request import ApiRequest
from tokenloom.protocol.client_wire import Chat
from tokenloom.router.client.options import make_chat_call

Content = ReasoningDelta | TextDelta | ToolCallStart | ToolCallDelta

_PROMPT_OPTIONS = (
    *("tools", "tool_choice", "reasoning_effort", "template_args", "continue_final_message"),
)


class Step(NamedTuple):
    """One chunk of an answer, with the content that was read from it."""

    chunk: Chunk
    contents: list[Content]
    finish_reason: str | None  # stop, length or tool_calls


def function_tool(name: str, **fields: Any) -> Json:
    """Makes a tool as chat templates take it, without its empty fields, or a choice of one."""
    given = {key: value for key, value in fields.items() if value}
    return {"type": "function", "function": {"name": name, **given}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Makes an entry of an assistant's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatRequest(ApiRequest):
    """It is one call to the router, with the messages and the options of `RouterClient.chat`."""

    def __init__(self, caller: Caller, body: Body, messages: list[Json], **options: Any) -> None:
        super().__init__(caller, body)
        self._messages = messages
        self._options |= options
        self._model: ModelInfo  # from the first step on

    async def tokenize(self) -> Tokenized:
        """Returns the prompt that the request would give the model."""
        await self._fetch_images()
        options = {name: self._options.get(name) for name in _PROMPT_OPTIONS}
        prompt = cast(Chat, make_chat_call(self._messages, None, options, False).prompt).prompt
        return await self._client.tokenize(
            self._messages,
            model=self._model_name,
            tenant=self.caller.tenant,
            tools=prompt.tools,
            template_args=prompt.template_args,
            continue_final_message=prompt.continues,
        )

    async def _fetch_images(self) -> None:
        if hosts := self.caller.image_hosts:
            self._messages = await fetch_images(self._messages, hosts, self._grow)

    async def _replies(self) -> list[ChatReply[Any]]:
        """Returns all the answers at once."""
        await self._fetch_images()
        await self._settle_options()
        self.usage.sent_at = time.time()
        first: ChatReply[Any] = await self._client.chat(self._messages, **self._options)
        self._model = first.model
        for number, reply in enumerate(first.choices):
            self.usage.note(number, reply.completion)
        return first.choices

    async def _steps(self) -> AsyncGenerator[Step, None]:
        """Yields the answers chunk by chunk."""
        await self._fetch_images()
        await self._settle_options()
        self.usage.sent_at = time.time()
        contents: list[Content] = []
        async with aclosing(self._client.stream_chat(self._messages, **self._options)) as events:
            async for event in events:
                if isinstance(event, ChatProgress | ChatEnd):
                    self.usage.note(event.index, event.chunk)
                    reason = event.finish_reason if isinstance(event, ChatEnd) else None
                    yield Step(event.chunk, contents, reason)
                    contents = []
                elif isinstance(event, ChatStart):
                    self._model = event.model
                else:
                    contents.append(event)
