"""How one chat's answer is to be held to a grammar and read, on one model."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.protocol.client_wire import Chat
from tokenloom.protocol.errors import InvalidRequest, one_line
from tokenloom.protocol.model_info import THINKING_MARKERS, ModelInfo
from tokenloom.protocol.options import GenerationOptions
from tokenloom.router.chat import tool_formats
from tokenloom.router.chat.reader import AnswerReader
from tokenloom.router.chat.tools import callable_functions

_THINKING = frozenset(marker for pair in THINKING_MARKERS for marker in pair)
_WHOLE_ANSWER_GRAMMARS = {"ebnf", "structural_tag"}  # they cannot be made part of another
_PROMPT_TAIL_TOKENS = 16


def find_open_reasoning(model: ModelInfo, prompt: Sequence[int]) -> str | None:
    """Returns the closing marker of the reasoning block that a prompt ends by opening, if any."""
    ending = model.decode(prompt[-_PROMPT_TAIL_TOKENS:]).rstrip()
    return next((closing for start, closing in THINKING_MARKERS if ending.endswith(start)), None)


class ChatPlan:
    """A chat's grammar and its reader. The router and the client each make the same plan."""

    def __init__(
        self, chat: Chat, options: GenerationOptions, model: ModelInfo, open_reasoning: str | None
    ) -> None:
        self.model = model
        self.may_call_several = chat.may_call_several
        self._must_call = chat.must_call
        self._options = options
        self._functions = callable_functions(chat)
        if own := _WHOLE_ANSWER_GRAMMARS & options.grammars.keys():
            if self._functions:
                raise InvalidRequest(f"tools cannot go with {min(own)}; leave one of them out")
            open_reasoning = None
        self._open_reasoning = open_reasoning
        markers = _THINKING | (tool_formats.MARKERS if self._functions else set())
        # The reader has to see markers that are control tokens, and so gets all control tokens.
        self._needs_controls = not markers.isdisjoint(model.control_spellings)
        hides = self._needs_controls and options.skip_special_tokens
        self.shown_controls = markers if hides else None  # None if nothing is to be taken out

    def final_options(self) -> GenerationOptions:
        """Returns the options to generate with. Raises `InvalidRequest`."""
        values = self._options.given()
        if self._needs_controls:
            values["skip_special_tokens"] = False
        try:
            if grammar := self._grammar():
                values |= {"json_schema": None, "regex": None}
                values["structural_tag"] = json.dumps({"format": grammar})
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"a schema is not valid JSON: {one_line(str(error))}") from None
        return GenerationOptions.read(values)

    def new_reader(self) -> AnswerReader:
        """Returns a reader for one of the chat's answers."""
        style = self.model.tool_format if self._functions else None
        names = {function.name for function in self._functions}
        return AnswerReader(style, names, self._open_reasoning, not self._options.grammars)

    def _grammar(self) -> dict[str, Any] | None:
        """Returns a grammar with calls or reasoning in it, if the caller's is not enough."""
        options, functions, closing = self._options, self._functions, self._open_reasoning
        is_enforced = self._must_call or any(function.strict for function in functions)
        if not (is_enforced or (options.grammars and (functions or closing))):
            return None
        calling = self.model.tool_format, functions, self.may_call_several
        answers = [tool_formats.only_calls(*calling)] if functions else []
        if options.regex is not None:
            answers.append({"type": "regex", "pattern": options.regex})
        elif options.json_schema is not None:
            answers.append(tool_formats.json_format(json.loads(options.json_schema)))
        elif not self._must_call:
            answers = [tool_formats.text_with_calls(*calling)]
        answer = answers[0] if self._must_call else {"type": "or", "elements": answers}
        return tool_formats.after_reasoning(closing, answer) if closing else answer
