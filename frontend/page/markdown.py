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
from markdown_it.token import Token
from msgspec import Struct

from tokenloom.frontend.api.errors import ApiError

MAX_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000  # the parser cannot be paused within some of its work on one line
MAX_SECONDS = 1.0  # of work on one text
MAX_NODES = 30_000
MAX_DEPTH = 40

_SLICE_SECONDS = 0.002
_REST_PER_WORK = 3  # so that a tenant's texts take at most a quarter of the event loop's time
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
    if len(text) > MAX_CHARACTERS:
        raise _refusal(f"has over {MAX_CHARACTERS:,} characters")
    if max(map(len, text.split("\n"))) > MAX_LINE_CHARACTERS:
        raise _refusal(f"has a line of over {MAX_LINE_CHARACTERS:,} characters")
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
        if depth > MAX_DEPTH:
            raise _refusal("is nested too deeply")
        children: list[Node | str] = []
        for token in tokens:
            if token.nesting < 0:
                break
            _pause_if_due()
            self._nodes += 1
            if self._nodes > MAX_NODES:
                raise _refusal(f"has over {MAX_NODES:,} parts")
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


def _pause_if_due(*_: Any) -> bool:
    """Lets the event loop run if the slice is over. As a rule of the parser, it never matches."""
    reading = getcurrent()
    if isinstance(reading, _Reading) and reading.parent and time.perf_counter() > reading.pause_at:
        reading.parent.switch()
    return False


@cache
def _parser() -> MarkdownIt:
    # The parser drops what lies beyond its own depth, so ours must be reached first.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": MAX_DEPTH + 2})
    # A reference could repeat one long address thousands of times.
    parser.enable(["table", "strikethrough"]).disable("reference")
    within = ["paragraph", "blockquote", "list"]  # whose rules ask at each line whether they end
    parser.block.ruler.before("table", "pause", _pause_if_due, {"alt": within})
    parser.inline.ruler.before("text", "pause", _pause_if_due)
    return parser


def _refusal(reason: str) -> ApiError:
    return ApiError(413, "request_too_large", f"the text {reason}")
