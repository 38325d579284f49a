"""The server's reading of Markdown."""

import asyncio

import pytest

from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.page import markdown
from tokenloom.frontend.page.markdown import Node, read_markdown

SLOW = ("![" * 4000 + "\n\n") * 12


async def test_blocks_become_a_tree():
    assert await read_markdown("- a\n  `b`\n\n```py x\n<c>\n```\n~~d~~ &lt; <i>") == [
        Node("ul", [Node("li", ["a", Node("br"), Node("code", ["b"])])]),
        Node("pre", ["<c>\n"], language="py"),
        Node("p", [Node("s", ["d"]), " < <i>"]),
    ]


@pytest.mark.parametrize("mark", ["", "!"])
@pytest.mark.parametrize(
    "address",
    ["javascript:f()", "JaVa&#115;cript:f()", "data:image/png;base64,AA", "//a.test", "/status"],
)
async def test_an_address_without_a_safe_scheme_is_no_link(mark, address):
    (paragraph,) = await read_markdown(f"{mark}[a]({address})")
    assert all(isinstance(child, str) for child in paragraph.children)


async def test_an_image_is_only_a_link():
    link = Node("a", ["Image: ", "cat"], href="https://a.test/cat.png")
    assert await read_markdown("![cat](https://a.test/cat.png)") == [Node("p", [link])]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param("a\n" * 50_001, "over 100,000 characters", id="long"),
        pytest.param("a" * 10_001, "characters in a line", id="wide"),
        pytest.param("a\n" * 4001, "4,000 lines", id="tall"),
        pytest.param("*a*_b_\n" * 2501, "of the marks", id="marks"),
        pytest.param(">" * 99 + "a", "levels of nesting", id="quotes"),
        pytest.param("- " * 99 + "a", "levels of nesting", id="lists"),
        pytest.param("*" * 200 + "a" + "*" * 200, "levels of nesting", id="emphasis"),
        pytest.param("|a" * 999 + "\n" + "|-" * 999 + "\nb" * 999, "20,000 parts", id="table"),
    ],
)
async def test_a_text_over_a_limit_is_refused(text, reason, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SECONDS", 60)  # however slow this machine is
    with pytest.raises(ApiError, match=reason):
        await read_markdown(text)


async def test_a_slow_text_is_given_up(monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SECONDS", 0)
    with pytest.raises(ApiError, match="takes too long"):
        await read_markdown(SLOW)


async def test_a_slow_text_holds_up_only_its_own_tenant_and_only_until_it_is_abandoned():
    slow, queued = (asyncio.create_task(read_markdown(text, "one")) for text in (SLOW, "a"))
    assert await asyncio.create_task(read_markdown("b", "other")) == [Node("p", ["b"])]
    assert not slow.done() and not queued.done()
    slow.cancel()
    assert await queued == [Node("p", ["a"])]
