"""Splitting an answer, as it arrives, into reasoning, content and tool calls.

The reader is a generator that yields whenever it needs more text, so it reads like a parser of the
whole answer, and gives the same result wherever the text was cut.
"""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

from tokenloom.protocol.model_info import THINKING_MARKERS, ToolFormat
from tokenloom.router.chat.tool_formats import PYTHON_TAG, SYNTAXES

Kind = Literal["reasoning", "content", "call", "arguments"]

_Result = TypeVar("_Result")
_Reading = Generator[None, None, _Result]

_JSON_HEAD = re.compile(
    r"""\s*\{ \s*(?:"type"\s*:\s*"function"\s*,\s*)? "name"\s*:\s*"([\w.-]+)"\s*,
    \s*"(?:arguments|parameters)"\s*:\s*(?=\{)""",
    re.VERBOSE,
)
_BARE_HEAD = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")
_LONGEST_HEAD = 512


class Part(NamedTuple):
    """A stretch of an answer, and what kind of text it is."""

    kind: Kind
    text: str  # of a call: the function's name


class _Nesting:
    """Follows JSON just enough to find where an object closes."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = self._is_escaped = False

    def find_end(self, text: str) -> int | None:
        """Reads on in `text`, and returns where the object closes, if it does."""
        for position, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return position
        return None


class AnswerReader:
    """Splits one answer into its parts, for the tool format of one family of models."""

    def __init__(
        self,
        style: ToolFormat | None = None,
        functions: Collection[str] = (),
        open_reasoning: str | None = None,
        may_reason: bool = True,
    ) -> None:
        """Starts to read. `open_reasoning` closes a block that the prompt has begun."""
        self._style = style
        self._functions = functions
        self._text, self._has_ended = "", False
        self._parts: list[Part] = []
        self._steps = self._read(open_reasoning, may_reason)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """Takes more text, and returns the parts that no later text can change."""
        self._text, self._has_ended = self._text + text, is_last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, closing: str | None, may_reason: bool) -> _Reading[None]:
        if may_reason and not closing:
            opening = yield from self._take(*dict(THINKING_MARKERS))
            closing = dict(THINKING_MARKERS).get(opening.lstrip())
        if closing:
            yield from self._skip_space()
            yield from self._pass_until(closing, "reasoning")
            yield from self._skip_space()
        if self._style == "llama3":  # its calls have no marker, and are the whole answer
            yield from self._take(PYTHON_TAG)
            yield from self._calls()
        elif self._style:
            marker = SYNTAXES[self._style].opening
            while found := (yield from self._pass_until(marker, "content")):
                if not (yield from self._calls()):
                    self._parts.append(Part("content", found))
        while True:
            self._emit("content", len(self._text))
            yield

    def _calls(self) -> _Reading[bool]:
        """Reads one call or a list of them. If there is none, it reads nothing."""
        bracket = yield from self._take("[")
        if not (yield from self._call()):
            self._text = bracket + self._text
            return False
        while (yield from self._take(",", ";")) and (yield from self._call()):
            pass
        yield from self._take("]")
        yield from self._take("</tool_call>")
        yield from self._skip_space()
        return True

    def _call(self) -> _Reading[bool]:
        is_bare = self._style == "mistral-args"
        pattern, nesting, seen = _BARE_HEAD if is_bare else _JSON_HEAD, _Nesting(), 0
        while not (head := pattern.match(self._text, 0, _LONGEST_HEAD)):
            cannot_be = (
                "{" in self._text or len(self._text) > _LONGEST_HEAD
                if is_bare
                else self._text.lstrip()[:1] not in ("", "{")
            )
            if cannot_be:
                return False
            if (end := nesting.find_end(self._text[seen:])) is not None:
                return self._unusual_call(seen + end)
            if self._has_ended:
                return False
            seen = len(self._text)
            yield
        if not self._is_callable(head[1]):
            return False
        self._parts.append(Part("call", head[1]))
        self._text = self._text[head.end() :]
        yield from self._pass_object(_Nesting(), "arguments")
        if not is_bare:
            yield from self._pass_object(_Nesting(depth=1), None)
        return True

    def _unusual_call(self, end: int) -> bool:
        """Reads a whole object, with its keys in another order or its arguments as a string."""
        try:
            call = json.loads(self._text[:end])
            name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            (name + arguments).encode()  # JSON can spell half a character
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if not self._is_callable(name):
            return False
        self._parts += [Part("call", name), Part("arguments", arguments)]
        self._text = self._text[end:]
        return True

    def _is_callable(self, name: str) -> bool:
        """Says whether this is a call.

        After a marker it is, whatever it names, and the app can tell the model so.
        """
        return self._style != "llama3" or name in self._functions

    def _pass_object(self, nesting: _Nesting, kind: Kind | None) -> _Reading[None]:
        while (end := nesting.find_end(self._text)) is None:
            self._emit(kind, len(self._text))
            if self._has_ended:
                return
            yield
        self._emit(kind, end)

    def _pass_until(self, marker: str, kind: Kind) -> _Reading[str]:
        """Emits text up to a marker.

        Returns the marker with the white space before it, or nothing if the answer ends first.
        """
        while (start := self._text.find(marker)) < 0:
            if self._has_ended:
                self._emit(kind, len(self._text))
                return ""
            sizes = range(len(marker) - 1, -1, -1)
            held = next(size for size in sizes if self._text.endswith(marker[:size]))
            self._emit(kind, len(self._text[: len(self._text) - held].rstrip()))
            yield
        before = len(self._text[:start].rstrip())
        self._emit(kind, before)
        return self._emit(None, start - before + len(marker))

    def _take(self, *literals: str) -> _Reading[str]:
        """Takes whichever comes next, with the white space before it, or else nothing."""
        while True:
            rest = self._text.lstrip()
            for literal in literals:
                if rest.startswith(literal):
                    return self._emit(None, len(self._text) - len(rest) + len(literal))
            if self._has_ended or not any(literal.startswith(rest) for literal in literals):
                return ""
            yield

    def _skip_space(self) -> _Reading[None]:
        while not (self._text.lstrip() or self._has_ended):
            yield
        self._text = self._text.lstrip()

    def _emit(self, kind: Kind | None, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        if kind and taken:
            self._parts.append(Part(kind, taken))
        return taken
