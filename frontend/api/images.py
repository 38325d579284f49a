"""Images as parts of messages, and fetching those at URLs from the hosts that are listed."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from typing import Any

from tokenloom import InvalidRequest
from tokenloom.frontend.api.bodies import Json
from tokenloom.protocol import limits
from tokenloom.protocol.errors import one_line
from tokenloom.protocol.images import check_image_bytes, url_of

_MOST_REDIRECTS = 5
_COPIES = 3  # of a file, on its way to the router
_USUAL_PORTS = {"http": 80, "https": 443}


def image_part(url: str) -> Json:
    """Makes the part of a message that is the image at a URL, which may be a `data:` one."""
    return {"type": "image_url", "image_url": {"url": url}}


def as_content(parts: list[str | Json]) -> str | list[Json]:
    """Returns texts and images as a message's content, which is one text if it can be."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


async def fetch_images(
    messages: list[Json], hosts: Collection[str], grow: Callable[[int], None]
) -> list[Json]:
    """Returns the messages with a file in place of each image's web address.

    `grow` is told of the memory that they take. Raises `InvalidRequest`.
    """
    files: list[bytes] = []

    async def inline(part: Any) -> Any:
        url = url_of(part) or ""
        if not url[:8].lower().startswith(("http://", "https://")):
            return part
        files.append(await _fetch(url, hosts, grow))
        check_image_bytes(files)
        return {"type": "image", "image": files[-1]}

    try:
        async with asyncio.timeout(limits.IMAGE_FETCH_SECONDS):
            return [
                message | {"content": [await inline(part) for part in content]}
                if isinstance(content := message.get("content"), list)
                else message
                for message in messages
            ]
    except TimeoutError:
        raise InvalidRequest(
            f"the images were not fetched in {limits.IMAGE_FETCH_SECONDS:g} seconds; send them "
            "inline"
        ) from None


async def _fetch(url: str, hosts: Collection[str], grow: Callable[[int], None]) -> bytes:
    import httpx  # only now, since most frontends fetch nothing

    try:
        async with httpx.AsyncClient(verify=_tls_context(), timeout=None) as client:
            request = client.build_request("GET", url, headers={"accept-encoding": "identity"})
            # Redirects are followed here, because httpx would read the whole body of each.
            for _ in range(_MOST_REDIRECTS + 1):
                _check_host(request.url, hosts)
                async with aclosing(await client.send(request, stream=True)) as response:
                    if response.is_success:
                        return await _read(response.aiter_raw(), grow)
                if response.next_request is None:
                    break
                request = response.next_request
        cause = f"HTTP {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = one_line(str(error) or type(error).__name__)
    raise InvalidRequest(f"an image cannot be fetched ({cause}); send it inline")


def _check_host(url: Any, hosts: Collection[str]) -> None:
    """Refuses a URL whose host is not listed. One without a port has only the usual ports."""
    host = f"[{url.host}]" if ":" in url.host else url.host
    names = {f"{host}:{url.port or _USUAL_PORTS.get(url.scheme)}", *[host] * (url.port is None)}
    if names.isdisjoint(hosts):
        raise InvalidRequest(
            f"images are not fetched from {one_line(url.netloc.decode())}; send the image inline, "
            "or have the server's --image-host list that host"
        )


async def _read(pieces: AsyncIterator[bytes], grow: Callable[[int], None]) -> bytes:
    file = bytearray()
    async for piece in pieces:
        file += piece
        grow(_COPIES * len(piece))
        if len(file) > limits.MAX_IMAGE_BYTES:
            raise InvalidRequest(
                f"an image at a URL is over the limit of {limits.MAX_IMAGE_BYTES:,} bytes; give a "
                "smaller one"
            )
    return bytes(file)


@functools.cache
def _tls_context() -> Any:
    """Returns httpx's usual context, which is too slow to make for each image."""
    import httpx

    return httpx.create_ssl_context()
