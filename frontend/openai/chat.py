"""`/v1/chat/completions`: its body as a chat, and the chat's answer as its choices."""

import asyncio
from collections import defaultdict
from contextlib import aclosing
from typing import Any

from msgspec import Raw

from tokenloom import (
    ChatEnd,
    ChatEvent,
    ChatProgress,
    ChatReply,
    ChatStart,
    Chunk,
    InvalidRequest,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from tokenloom.frontend.api import logprobs
from tokenloom.frontend.api.bodies import Json, read_body
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.chats import ChatRequest, Content
from tokenloom.frontend.api.tokenizing import has_added_bos
from tokenloom.frontend.openai.bodies import ChatBody
from tokenloom.frontend.openai.choices import ChoicesRequest, Deltas
from tokenloom.router.chat.contents import text_of
from tokenloom.router.client.chat_reply import join_events


class ChatCompletion(ChatRequest, ChoicesRequest):
    """A chat completion."""

    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    _body: ChatBody

    def __init__(self, caller: Caller, given: Any) -> None:
        self._body = body = read_body(given, ChatBody, caller)
        continues, arguments = _continues(body, caller), body.chat_template_kwargs
        if body.add_generation_prompt is False and not continues:
            arguments = arguments | {"add_generation_prompt": False}
        super().__init__(
            caller,
            body,
            body.messages,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            template_args=arguments,
            continue_final_message=continues,
        )
        self._set_schema(body.response_format.wanted_schema("response_format"), "response_format")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest('top_logprobs needs "logprobs": true')
        self._is_scored = body.logprobs or bool(body.n_probs)
        if self._is_scored:
            top = body.top_logprobs or body.n_probs
            self._options |= {"return_logprob": True, "top_logprobs_num": top}
        if body.reasoning_format not in ("auto", "deepseek"):
            caller.ignore("reasoning_format", "unsupported value of")
        echoed = body.messages[-1].get("content") if body.echo and continues else ""
        self._echo = text_of(echoed, len(body.messages) - 1)

    async def whole(self) -> Json:
        """Returns the reply as one object, with the prompt if it is to be `verbose`."""
        reply = await super().whole()
        if self._body.verbose:
            ids, model = await self.tokenize()
            reply["__verbose"] = {
                "prompt": model.decode(_text_ids(ids)),
                "tokens_evaluated": len(ids),
            }
        return reply

    async def prompt_text(self) -> str:
        """Returns the text of the prompt, without a BOS that tokenizing it again would add."""
        tokenized, empty = await asyncio.gather(
            self.tokenize(),
            self._client.tokenize("", model=self._model_name, tenant=self.caller.tenant),
        )
        return tokenized.model.decode(_text_ids(tokenized.ids[has_added_bos("", empty) :]))

    async def _choices(self) -> list[Json]:
        scores: defaultdict[int, list[Raw]] = defaultdict(list)
        replies = await (self._scored_replies(scores) if self._is_scored else self._replies())
        choices = []
        for number, reply in enumerate(replies):
            text = self._echo + reply.text
            content = text or None if reply.tool_calls else text
            message = reply.message | {"content": content, "refusal": None}
            choices.append(
                {"message": message, **self._beside(scores[number], reply.finish_reason)}
            )
        return choices

    async def _scored_replies(self, scores: dict[int, list[Raw]]) -> list[ChatReply[Any]]:
        """Joins a stream, so that its logprobs go to `scores` a few at a time."""
        events: list[ChatEvent] = []
        async with aclosing(self._steps()) as steps:
            async for chunk, contents, reason in steps:
                index = chunk.index
                scores[index] += self._keep(await self._scores(chunk))
                logprobs.strip(chunk)
                events += contents
                events.append(
                    ChatEnd(index, chunk, reason) if reason else ChatProgress(index, chunk)
                )
                await asyncio.sleep(0)  # many may have piled up
        first: ChatReply[Any] = join_events([ChatStart(self._model), *events], None)
        return first.choices

    async def _deltas(self) -> Deltas:
        begun = set[int]()
        async with aclosing(self._steps()) as steps:
            async for chunk, contents, reason in steps:
                deltas, delta = [], Json()
                if chunk.index not in begun:
                    begun.add(chunk.index)
                    delta = {"role": "assistant", "content": self._echo}
                    if self.caller.is_llama_servers:  # where the role comes by itself
                        deltas.append({"delta": delta | {"content": None}, **self._beside([])})
                        delta = {"content": self._echo} if self._echo else {}
                for content in contents:
                    _add_to(delta, content)
                scores = await self._scores(chunk) if self._is_scored else []
                if delta or scores or (chunk.progress and not deltas):
                    deltas.append({"delta": delta, **self._beside(scores)})
                if reason:
                    deltas.append({"delta": {}, **self._beside([], reason)})
                yield chunk.index, chunk, deltas

    async def _scores(self, chunk: Chunk) -> list[Raw]:
        rows = list(logprobs.of_answer(chunk))
        if chunk.finish_details and isinstance(chunk.finish_details.matched, int):
            rows = rows[:-1]  # the end token, which is not in the text
        if self.caller.is_llama_servers or self._options.get("post_sampling_probs"):
            as_probs = bool(self._options.get("post_sampling_probs"))
            return await logprobs.llama_layout(rows, self._model, as_probs)
        return await logprobs.chat_layout(rows, self._model)

    def _beside(self, scores: list[Raw], finish_reason: str | None = None) -> Json:
        laid_out = {"content": scores, "refusal": None} if self._is_scored else None
        return {"logprobs": laid_out, "finish_reason": finish_reason}


def _text_ids(ids: list[int]) -> list[int]:
    """Leaves out the cells of images, which have no text."""
    return [token for token in ids if token >= 0]


def _continues(body: ChatBody, caller: Caller) -> bool:
    """Says whether the last message is to be continued, as vLLM, Mistral or llama-server asks."""
    *before, last = body.messages[-2:]
    if body.continue_final_message or last.get("prefix") is True:
        if body.add_generation_prompt:
            raise InvalidRequest("give add_generation_prompt or continue_final_message, not both")
        return True
    is_asked = caller.is_llama_servers and body.continue_final_message is None
    if not (is_asked and last.get("role") == "assistant"):
        return False
    if before and before[0].get("role") == "assistant":
        raise InvalidRequest(
            "the last two messages are the assistant's; join them, or say whether to "
            "continue_final_message"
        )
    return True


def _add_to(delta: Json, content: Content) -> None:
    match content:
        case TextDelta():
            delta["content"] = delta.get("content", "") + content.text
        case ReasoningDelta():
            delta["reasoning_content"] = delta.get("reasoning_content", "") + content.text
        case ToolCallStart():
            function = {"arguments": "", "name": content.name}
            call = {"index": content.call, "id": content.id, "type": "function"}
            delta.setdefault("tool_calls", []).append(call | {"function": function})
        case ToolCallDelta():
            calls = delta.setdefault(
                "tool_calls", [{"index": content.call, "function": {"arguments": ""}}]
            )
            calls[-1]["function"]["arguments"] += content.arguments
