"""What the router has to know of a chat's images, which is all in their headers and digests."""

import hashlib
from collections.abc import Sequence

from tokenloom.models.image_files import shown_size
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.router.tokenizer.encoder import EncodedChat
from tokenloom.router.tokenizer.jobs import PlacedImage


def place_images(chat: EncodedChat, files: Sequence[bytes]) -> list[PlacedImage]:
    """Describes each image of a rendered chat. Raises `InvalidRequest`."""
    if sorted(number for number, _ in chat.images) != list(range(len(files))):
        raise InvalidRequest(
            "the chat template would leave out an image, or repeat one; put each image in a "
            "user's message"
        )
    if chat.images and chat.images[-1][1] == len(chat.ids):
        raise InvalidRequest("the prompt ends with an image; put some text after it")
    return [
        PlacedImage(
            number,
            position,
            MeasureImage(*shown_size(files[number], number)),
            hashlib.sha256(files[number]).digest(),
        )
        for number, position in chat.images
    ]
