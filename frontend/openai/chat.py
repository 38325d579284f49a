"""`/v1/chat/completions`."""

from typing import Any

from tokenloom import InvalidRequest, ModelInfo, RouterClient
from tokenloom.frontend.openai import tool_formats
from tokenloom.frontend.openai.answer_reader import AnswerReader
from tokenloom.frontend.openai.bodies import (
    ChatBody,
    Function,
    Tool,
    convert,
    parse_json,
    read_body,
)
from tokenloom.frontend.openai.chat_choice import ChatChoice
from tokenloom.frontend.openai.exchange import Exchange
from tokenloom.protocol.model_info import THINKING_MARKERS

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

    def _new_choice(self, number: int) -> ChatChoice:
        reader = AnswerReader(
            self._model.tool_format if self._functions else None,
            {function.name for function in self._functions},
            self._open_reasoning,
            self._may_reason,
        )
        shown = self._markers if self._hides_controls else None
        return ChatChoice(self._model, reader, shown, self._may_call_several, self._body.logprobs)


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
