"""Reads an answer's Markdown into a tree, from which the page builds elements.

No HTML is made, so none has to be cleaned. The parser is Python, and in a thread it would take the
interpreter's lock from every stream. It runs in a greenlet instead, in slices with rests between.
"""

import asyncio
import time
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from greenlet import getcurrent, greenlet
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from msgspec import Struct

from tokenloom.frontend.api.errors import ApiError

# Some of the parser's passes cannot be paused, and these four limits keep those short.
MAX_CHARACTERS = 100_000
MAX_LINES = 4000
MAX_LINE_CHARACTERS = 10_000
MAX_MARKS = 10_000

MAX_SECONDS = 1.0  # of work on one text
MAX_NODES = 20_000
MAX_DEPTH = 40

_SLICE_SECONDS = 0.002
_REST_PER_WORK = 3  # so that a tenant's texts take at most a quarter of the event loop's time
_MARKS = "*_~|"
_SCHEMES = ("http://", "https://", "mailto:")

# A tenant's texts take turns. Its lock lasts while any of them holds it or waits for it.
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock]
_turns = WeakValueDictionary()


class Node(Struct, omit_defaults=True):
    """An element by its HTML name, with the few attributes that Markdown can give it."""

    tag: str
    children: list["Node | str"] = []
    href: str = ""
    language: str = ""  # of a block of code
    align: str = ""  # of a table's cell
    start: int = 1  # of a numbered list


async def read_markdown(text: str, tenant: str = "") -> list[Node | str]:
    """Returns a text's blocks. Raises `ApiError` if the text is over one of the limits."""
    _check(len(text), MAX_CHARACTERS, "characters")
    _check(text.count("\n") + text.count("\r"), MAX_LINES, "lines")
    _check(max(map(len, text.split("\n"))), MAX_LINE_CHARACTERS, "characters in a line")
    _check(sum(map(text.count, _MARKS)), MAX_MARKS, f"of the marks {_MARKS}")
    async with _turns.setdefault((asyncio.get_running_loop(), tenant), asyncio.Lock()):
        reading, spent = _Reading(text), 0.0
        try:
            while not reading.dead:
                if spent > MAX_SECONDS:
                    raise _refusal("takes too long to read")
                seconds = reading.advance()
                spent += seconds
                await asyncio.sleep(seconds * _REST_PER_WORK)
        finally:
            reading.throw()  # which frees a parser that was left halfway
        return reading.blocks


class _Reading(greenlet):
    """The work on one text, which goes on for one slice at a time."""

    def __init__(self, text: str) -> None:
        super().__init__(self._read)
        self.blocks: list[Node | str] = []
        self.pause_at = 0.0
        self._text, self._nodes = text, 0

    def advance(self) -> float:
        """Works for a slice, and returns the processor's seconds that it took."""
        started = time.thread_time()
        self.pause_at = time.perf_counter() + _SLICE_SECONDS
        self.switch()
        return time.thread_time() - started

    def _read(self) -> None:
        self.blocks = self._children(iter(_parser().parse(self._text)), 0)

    def _children(self, tokens: Iterator[Token], depth: int) -> list[Node | str]:
        """Takes tokens up to the one that closes their parent."""
        _check(depth, MAX_DEPTH, "levels of nesting")
        children: list[Node | str] = []
        for token in tokens:
            if token.nesting < 0:
                break
            self._nodes += 1
            _check(self._nodes, MAX_NODES, "parts")
            _pause_if_due()
            inner = tokens if token.nesting else iter(token.children or ())
            children += _nodes_of(token, self._children(inner, depth + 1))
        return children


def _nodes_of(token: Token, children: list[Node | str]) -> list[Node | str]:
    match token.type:
        case "inline":
            return children
        case "paragraph_open" if token.hidden:  # in a tight list
            return children
        case "fence" | "code_block":
            language = "".join(token.info.split()[:1])
            return [Node("pre", [token.content], language=language)]
        case "code_inline":
            return [Node("code", [token.content])]
        case "softbreak" | "hardbreak" | "hr":
            return [Node(token.tag)]
        case "link_open":
            return _link(str(token.attrs["href"]), children)
        case "image":
            return _link(str(token.attrs["src"]), ["Image: ", *children] if children else ["Image"])
        case _ if token.nesting:
            align = str(token.attrs.get("style", "")).removeprefix("text-align:")
            return [Node(token.tag, children, align=align, start=int(token.attrs.get("start", 1)))]
        case _:
            return [token.content] if token.content else []


def _link(address: str, children: list[Node | str]) -> list[Node | str]:
    is_safe = address.lower().startswith(_SCHEMES)
    return [Node("a", children, href=address)] if is_safe else children


def _checkpoint(state: StateBlock | StateInline, *_: Any) -> bool:
    """Gives the parser a place to pause or to give up, as a rule that never matches."""
    _check(len(state.tokens), MAX_NODES, "parts")
    _pause_if_due()
    return False


def _pause_if_due() -> None:
    reading = getcurrent()
    if isinstance(reading, _Reading) and reading.parent and time.perf_counter() > reading.pause_at:
        reading.parent.switch()


@cache
def _parser() -> MarkdownIt:
    # The parser drops what lies beyond its own depth, so ours must be reached first.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": MAX_DEPTH + 2})
    # A reference could repeat one long address thousands of times.
    parser.enable(["table", "strikethrough"]).disable("reference")
    within = ["paragraph", "blockquote", "list"]  # whose rules ask at each line whether they end
    parser.block.ruler.before("table", "checkpoint", _checkpoint, {"alt": within})
    parser.inline.ruler.before("text", "checkpoint", _checkpoint)
    return parser


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _refusal(f"has over {limit:,} {what}")


def _refusal(reason: str) -> ApiError:
    return ApiError(413, "request_too_large", f"the text {reason}")
