"""Chat templates, rendered as `transformers` renders them, in Jinja's sandbox."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.protocol.errors import InvalidRequest

Messages = list[dict[str, Any]]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self._source = source
        self._tokens = {"bos_token": bos, "eos_token": eos}

    def render(self, messages: Messages) -> str:
        if self._source is None:
            raise InvalidRequest("the model has no chat template; send the prompt as a string")
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=True, **self._tokens
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._source or "")


def normalise(messages: Messages) -> Messages:
    """Check the messages, and give each its content as one string, which all templates take."""
    if not messages:
        raise InvalidRequest("the list of messages is empty; give at least one")
    normalised = []
    for number, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise InvalidRequest(f'message {number} needs a "role", such as "user"')
        if message.get("content") is None and message["role"] != "assistant":
            raise InvalidRequest(f'message {number} needs a "content"')
        normalised.append({**message, "content": _text_of(message.get("content"), number)})
    return normalised


def _text_of(content: Any, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequest(
                    f"the content of message {number} must be a string or a list of text parts"
                )
    return "\n".join(texts)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
