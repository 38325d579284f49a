"""`/v1/chat/completions`: its body as a chat, and the chat's answer as its choices."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import Raw

from tokenloom import (
    ChatEnd,
    ChatEvent,
    ChatProgress,
    ChatStart,
    Chunk,
    InvalidRequest,
    ModelInfo,
    ReasoningDelta,
    RouterClient,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from tokenloom.frontend.openai import logprobs
from tokenloom.frontend.openai.api_request import ApiRequest, Caller
from tokenloom.frontend.openai.bodies import ChatBody, Json, read_body
from tokenloom.router.client.chat_reply import join_events


class ChatRequest(ApiRequest):
    """A chat completion, which is one call to the router."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, client: RouterClient, given: Any, caller: Caller) -> None:
        self._body = body = read_body(given, ChatBody)
        super().__init__(client, body, caller)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest('top_logprobs needs "logprobs": true')
        if body.logprobs:
            self._options |= {"return_logprob": True, "top_logprobs_num": body.top_logprobs}
        self._options |= {
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning_effort": body.reasoning_effort,
            "template_args": body.chat_template_kwargs,
        }

    async def _choices(self) -> list[Json]:
        self.sent_at, choices = time.time(), []
        scores: defaultdict[int, list[Raw]] = defaultdict(list)
        if self._body.logprobs:
            first: Any = join_events([event async for event in self._without(scores)], None)
        else:
            first = await self._client.chat(self._body.messages, **self._options)
        for number, reply in enumerate(first.choices):
            self._note(number, reply.completion)
            message = reply.message | {"refusal": None}
            if reply.tool_calls:
                message["content"] = reply.text or None
            choices.append(
                {"message": message, **self._beside(scores[number], reply.finish_reason)}
            )
        return choices

    async def _without(self, scores: dict[int, list[Raw]]) -> AsyncGenerator[ChatEvent, None]:
        """Yields the chat's events, with their logprobs moved to `scores`."""
        events = self._client.stream_chat(self._body.messages, **self._options)
        async with aclosing(events):
            async for event in events:
                if isinstance(event, ChatStart):
                    model = event.model
                elif isinstance(event, ChatProgress | ChatEnd):
                    scores[event.index] += self._keep(await self._scores(event.chunk, model))
                    logprobs.strip(event.chunk)
                    await asyncio.sleep(0)  # many may have piled up
                yield event

    async def _deltas(self) -> AsyncGenerator[tuple[int, Chunk, Json], None]:
        self.sent_at = time.time()
        deltas: dict[int, Json] = {}
        async with aclosing(
            self._client.stream_chat(self._body.messages, **self._options)
        ) as events:
            async for event in events:
                if isinstance(event, ChatStart):
                    model = event.model
                    deltas = {
                        index: {"role": "assistant", "content": ""} for index in range(self._n)
                    }
                elif isinstance(event, ChatProgress | ChatEnd):
                    reason = event.finish_reason if isinstance(event, ChatEnd) else None
                    delta, deltas[event.index] = deltas[event.index], {}
                    beside = self._beside(await self._scores(event.chunk, model), reason)
                    yield event.index, event.chunk, {"delta": delta, **beside}
                else:
                    _add_to(deltas[event.index], event)

    async def _scores(self, chunk: Chunk, model: ModelInfo) -> list[Raw]:
        if not self._body.logprobs:
            return []
        rows = list(logprobs.of_answer(chunk))
        if chunk.finish_details and isinstance(chunk.finish_details.matched, int):
            rows = rows[:-1]  # the end token, which is not in the text
        return await logprobs.chat_layout(rows, model)

    def _beside(self, scores: list[Raw], finish_reason: str | None) -> Json:
        laid_out = {"content": scores, "refusal": None} if self._body.logprobs else None
        return {"logprobs": laid_out, "finish_reason": finish_reason}


def _add_to(delta: Json, event: ChatEvent) -> None:
    match event:
        case TextDelta():
            delta["content"] = delta.get("content", "") + event.text
        case ReasoningDelta():
            delta["reasoning_content"] = delta.get("reasoning_content", "") + event.text
        case ToolCallStart():
            function = {"arguments": "", "name": event.name}
            call = {"index": event.call, "function": function, "id": event.id, "type": "function"}
            delta.setdefault("tool_calls", []).append(call)
        case ToolCallDelta():
            calls = delta.setdefault(
                "tool_calls", [{"index": event.call, "function": {"arguments": ""}}]
            )
            calls[-1]["function"]["arguments"] += event.arguments
