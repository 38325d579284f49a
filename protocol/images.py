"""The images of a chat: taking them out of its messages, and the limits on their size."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # as Pillow names them

Message = dict[str, Any]


def url_of(part: object) -> str | None:
    """Returns the URL in a message's part, if that is an image as OpenAI's API spells one."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return url
    return None


def take_images(messages: Sequence[Mapping[str, Any]]) -> tuple[list[Message], list[bytes]]:
    """Returns the messages with a number in place of each image, and the images' files."""
    images: list[bytes] = []

    def numbered(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        images.append(_file_of(part, len(images)))
        check_image_bytes(images)
        return {"type": "image", "number": len(images) - 1}

    copies = list(map(dict, messages))
    for message in copies:
        if isinstance(content := message.get("content"), list | tuple):
            message["content"] = list(map(numbered, content))
    return copies, images


def check_image_bytes(images: Sequence[bytes]) -> None:
    """Refuses too many images, or too large a file among them."""
    if len(images) > limits.MAX_IMAGES:
        raise InvalidRequest(f"the chat has over {limits.MAX_IMAGES} images; leave some out")
    for number, image in enumerate(images):
        if len(image) > limits.MAX_IMAGE_BYTES:
            raise InvalidRequest(
                f"image {number} takes {len(image):,} bytes and the limit is "
                f"{limits.MAX_IMAGE_BYTES:,}; send a smaller one"
            )
    if sum(map(len, images)) > limits.MAX_CHAT_IMAGE_BYTES:
        raise InvalidRequest(
            f"the chat's images are over the limit of {limits.MAX_CHAT_IMAGE_BYTES:,} bytes; send "
            "fewer or smaller ones"
        )


def check_image_size(width: int, height: int, number: int) -> None:
    """Refuses an image with too many pixels, or with one side far longer than the other."""
    described = f"image {number} has {width} by {height} pixels"
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise InvalidRequest(
            f"{described}, and the limit is {limits.MAX_IMAGE_PIXELS:,} in all; scale it down"
        )
    if max(width, height) > limits.MAX_IMAGE_ASPECT * min(width, height):
        raise InvalidRequest(
            f"{described}, and one side may be {limits.MAX_IMAGE_ASPECT} times the other; crop it"
        )


def _file_of(part: Mapping[str, Any], number: int) -> bytes:
    if isinstance(file := part.get("image"), bytes | bytearray | memoryview):
        return bytes(file)
    if (url := url_of(part)) is None:
        raise InvalidRequest(
            f'image {number} needs an "image_url" with a "url", or the bytes of its file as "image"'
        )
    if url[:5].lower() == "data:":
        url = url.partition(",")[2]
    elif ":" in url[:16]:  # anything else is bare base64, which llama-server takes too
        raise InvalidRequest(
            f"image {number} is a URL, which is fetched only from the hosts that the server's "
            "--image-host lists; send it inline, as data:image/png;base64,..."
        )
    try:
        return binascii.a2b_base64(url.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise InvalidRequest(f"image {number} is not valid base64; encode it again") from None
