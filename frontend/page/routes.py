"""The page's routes."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

from starlette.responses import HTMLResponse, Response

from tokenloom.frontend.routes import Handler


async def _page(*_: Any) -> Response:
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'self'"
    )
    return HTMLResponse(page, headers={"content-security-policy": policy})


# The method, the path, the handler, and whether it is open to those without a key.
PAGE: list[tuple[str, str, Handler, bool]] = [("GET", "/", _page, True)]
