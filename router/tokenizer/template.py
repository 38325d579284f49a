"""Rendering messages and tools with a chat template, and making up for what it lacks."""

from functools import cached_property
from typing import Any

import jinja2

from tokenloom.models.jinja import compile_template
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.router.tokenizer.messages import Messages, without_system_role
from tokenloom.router.tokenizer.tools import as_plain_turns, tool_format, with_mistral_ids

Tools = list[dict[str, Any]] | None

_OUR_VARIABLES = {"messages", "tools", "bos_token", "eos_token"}


class ChatTemplate:
    """A model's Jinja chat template, compiled when it is first used."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = source
        self._tokens = {"bos_token": bos, "eos_token": eos}

    def render(
        self, messages: Messages, tools: Tools = None, arguments: dict[str, Any] | None = None
    ) -> str:
        """Returns the prompt's text, or raises `InvalidRequest` if it cannot be rendered.

        Tools and a system message go into ordinary turns if the template has no place for them.
        """
        if self.source is None:
            raise InvalidRequest(
                "the model has no chat template; send the prompt as a string, or start its "
                "workers with --chat-template"
            )
        if ours := _OUR_VARIABLES.intersection(arguments or ()):
            raise InvalidRequest(f"the template's arguments cannot set {min(ours)}; leave it out")
        style = tool_format(self.source)
        if style is None:
            messages, tools = as_plain_turns(messages, tools), None
        elif style.startswith("mistral"):
            messages = with_mistral_ids(messages)
        if not self._has_system_role:
            messages = without_system_role(messages)
        try:
            return self._render(messages, (arguments or {}) | ({"tools": tools} if tools else {}))
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None

    def _render(self, messages: Messages, variables: dict[str, Any]) -> str:
        usual = {"messages": messages, "add_generation_prompt": True, **self._tokens}
        return self._compiled.render(usual | variables)

    @cached_property
    def _has_system_role(self) -> bool:
        probe = [{"role": "system", "content": "SYSTEM TEXT"}, {"role": "user", "content": "Hi"}]
        try:
            return "SYSTEM TEXT" in self._render(probe, {})
        except Exception:
            return False

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return compile_template(self.source or "")
