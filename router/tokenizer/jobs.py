"""What goes to a tokenizer process beside a prompt, and what comes back beside its ids."""

from typing import Any

from msgspec import Struct

from tokenloom.protocol.chat_format import ChatFormat, FormatName
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.options import GenerationOptions


class PromptSettings(Struct, array_like=True, frozen=True):
    """What a model's flags say of its prompts, and a call's options and images."""

    template: str | None = None
    chat_format: FormatName | None = None
    options: GenerationOptions | None = None
    template_args: dict[str, Any] = {}  # for those that the chat leaves out
    images: tuple[bytes, ...] = ()
    input_limit: int = 0  # in tokens, for each input that is to be embedded
    truncate: bool | int = False


class ChatSetup(Struct, array_like=True, frozen=True):
    """A chat's options with its grammar in them, and how its answer is to be read."""

    options: GenerationOptions
    chat_format: ChatFormat
    open_reasoning: str | None


class PlacedImage(Struct, array_like=True, frozen=True):
    """One of a call's images, with the number of the prompt's tokens that come before it."""

    number: int
    position: int
    size: MeasureImage  # as it is shown
    digest: bytes  # of its file


class PromptParts(Struct, array_like=True, frozen=True):
    """Where a prompt's images go, or how long each of several inputs is."""

    images: list[PlacedImage] = []
    lengths: list[int] = []


NO_PARTS = PromptParts()
