"""`/v1/chat/completions`."""

import secrets
from typing import Any

from tokenloom import InvalidRequest, ModelInfo, RouterClient
from tokenloom.protocol.model_info import THINKING_MARKERS
from tokenloom.router.openai import logprobs, tool_formats
from tokenloom.router.openai.answer_reader import AnswerReader
from tokenloom.router.openai.bodies import (
    ChatBody,
    Function,
    Json,
    Tool,
    convert,
    parse_json,
    read_body,
)
from tokenloom.router.openai.exchange import Exchange, Part

_THINKING = {marker for pair in THINKING_MARKERS for marker in pair}
_GRAMMARS = {"json_schema", "regex", "ebnf", "structural_tag"}
_PROMPT_TAIL_TOKENS = 16


class ChatExchange(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, client: RouterClient, given: Any, request_id: str) -> None:
        self._body = body = read_body(given, ChatBody)
        super().__init__(client, body, request_id)
        self._functions = _callable_functions(body)
        self._must_call = body.tool_choice not in ("auto", "none")
        self._may_call_several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest('top_logprobs needs "logprobs": true')
        if body.logprobs:
            self._options |= {"return_logprob": True, "top_logprobs_num": body.top_logprobs}

    async def _prepare(self) -> ModelInfo:
        body, arguments = self._body, {}
        if effort := body.reasoning_effort:
            arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        ids, model = await self._client.tokenize(
            body.messages,
            model=body.model,
            tools=body.tools if self._functions else None,
            template_args=arguments | body.chat_template_kwargs,
        )
        self._prompts, self._model = [ids], model
        ending = model.decode(ids[-_PROMPT_TAIL_TOKENS:]).rstrip()
        self._open_reasoning = next((b for a, b in THINKING_MARKERS if ending.endswith(a)), None)
        self._may_reason = not _GRAMMARS & self._options.keys()
        self._settle_grammar(model)
        self._markers = _THINKING | (tool_formats.MARKERS if self._functions else set())
        self._hides_controls = False
        if self._markers & model.control_spellings:  # then the reader has to see those
            self._hides_controls = self._options.get("skip_special_tokens") is not False
            self._options["skip_special_tokens"] = False
        return model

    def _settle_grammar(self, model: ModelInfo) -> None:
        """Calls, or an answer after reasoning, need more than the grammar that was asked for."""
        options, given = self._options, _GRAMMARS & self._options.keys()
        is_strict = any(function.strict for function in self._functions)
        if not (
            self._must_call or is_strict or (given and (self._functions or self._open_reasoning))
        ):
            return
        if len(given) > 1 or given & {"ebnf", "structural_tag"}:
            if self._functions:
                raise InvalidRequest(f"tools cannot go with {min(given)}; leave one of them out")
            self._open_reasoning = None  # the caller's grammar is for the whole answer
            return
        calling = model.tool_format, self._functions, self._may_call_several
        answers = [tool_formats.only_calls(*calling)] if self._functions else []
        if "regex" in given:
            answers.append({"type": "regex", "pattern": options.pop("regex")})
        elif given:
            schema = options.pop("json_schema")
            answers.append(
                tool_formats.json_format(parse_json(schema) if isinstance(schema, str) else schema)
            )
        elif not self._must_call:
            answers = [tool_formats.text_with_calls(*calling)]
        answer = answers[0] if self._must_call else {"type": "or", "elements": answers}
        if self._open_reasoning:
            answer = tool_formats.after_reasoning(self._open_reasoning, answer)
        options["structural_tag"] = {"format": answer}

    def _new_choice(self, number: int) -> "_ChatChoice":
        reader = AnswerReader(
            self._model.tool_format if self._functions else None,
            {function.name for function in self._functions},
            self._open_reasoning,
            self._may_reason,
        )
        shown = self._markers if self._hides_controls else None
        return _ChatChoice(self._model, reader, shown, self._may_call_several, self._body.logprobs)


class _ChatChoice:
    def __init__(
        self,
        model: ModelInfo,
        reader: AnswerReader,
        only_controls: set[str] | None,
        may_call_several: bool,
        wants_logprobs: bool,
    ) -> None:
        self._model = model
        self._reader = reader
        self._only_controls = only_controls
        self._may_call_several = may_call_several
        self._wants_logprobs = wants_logprobs
        self._calls = 0
        self._opening: Json = {"role": "assistant", "content": ""}

    def whole(self, answer: Part) -> Json:
        message = self._read(answer)
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": {**message, "refusal": None}, **self._beside(answer)}

    def delta(self, part: Part) -> Json | None:
        choice = {"delta": self._read(part), **self._beside(part)}
        return choice if any(choice.values()) else None

    def _read(self, part: Part) -> Json:
        message, self._opening = self._opening, {}
        for kind, text in self._reader.feed(self._text_of(part), bool(part.finish_reason)):
            if kind in ("content", "reasoning"):
                field = "content" if kind == "content" else "reasoning_content"
                message[field] = message.get(field, "") + text
                continue
            self._calls += kind == "call"
            if self._calls > 1 and not self._may_call_several:
                continue
            calls = message.setdefault("tool_calls", [])
            if kind == "call" or not calls:
                calls.append({"index": self._calls - 1, "function": {"arguments": ""}})
            if kind == "call":
                calls[-1] |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls[-1]["function"]["name"] = text
            else:
                calls[-1]["function"]["arguments"] += text
        return message

    def _text_of(self, part: Part) -> str:
        text = part.text
        if self._only_controls is not None:
            for token in self._model.control_ids.intersection(part.token_ids):
                if (spelling := self._model.decode([token])) not in self._only_controls:
                    text = text.replace(spelling, "")
        return text

    def _beside(self, part: Part) -> Json:
        reason, scores = part.finish_reason, None
        if self._wants_logprobs:
            rows = logprobs.of_answer(part)
            if part.finish_details and isinstance(part.finish_details.matched, int):
                rows = rows[:-1]  # the end token, which is not in the text
            scores = logprobs.chat_layout(rows, self._model)
        reason = "tool_calls" if reason == "stop" and self._calls else reason
        return {"logprobs": scores, "finish_reason": reason}


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in convert(body.tools, list[Tool], "tools")]
    names = [function.name for function in functions]
    if len(set(names)) < len(names):
        raise InvalidRequest("two tools have the same name; rename one")
    if isinstance(choice := body.tool_choice, Tool):
        if choice.function.name not in names:
            raise InvalidRequest(f"tool_choice names {choice.function.name}, which is not in tools")
        return [functions[names.index(choice.function.name)]]
    if choice == "required" and not functions:
        raise InvalidRequest('tool_choice is "required", so give some tools')
    return [] if choice == "none" else functions
