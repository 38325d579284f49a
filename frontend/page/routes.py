"""The page's routes: its files, and the Markdown that it has read for it."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from msgspec import Struct
from starlette.responses import Response

from tokenloom.frontend.api.bodies import Json, convert
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.page.markdown import read_markdown
from tokenloom.frontend.routes import Handler

# Not from `mimetypes`, which on some systems has a type for scripts that browsers refuse.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never leaves old and new modules mixed
}


class _MarkdownBody(Struct):
    text: str


@cache
def _contents() -> dict[str, bytes]:
    found = files(__package__).joinpath("static").iterdir()
    return {each.name: each.read_bytes() for each in found if PurePath(each.name).suffix in _TYPES}


async def _file(_: Caller, parameters: Json) -> Response:
    name = parameters["name"]
    if name not in _contents():
        raise ApiError(404, None, "the page has no such file")
    return Response(_contents()[name], headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])


async def _page(caller: Caller, _: Any) -> Response:
    return await _file(caller, {"name": "index.html"})


async def _markdown(caller: Caller, body: Any) -> Json:
    text = convert(body, _MarkdownBody, "the request").text
    return {"blocks": await read_markdown(text, caller.owner)}


# The method, the path, the handler, and whether it is open to those without a key.
PAGE: list[tuple[str, str, Handler, bool]] = [
    ("GET", "/", _page, True),
    ("GET", "/page/static/{name}", _file, True),
    ("POST", "/page/markdown", _markdown, False),
]
