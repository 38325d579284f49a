"""What a frontend has to know of a model to read its answers."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from msgspec import Struct

from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.tasks import ModelTask

ToolFormat = Literal["hermes", "llama3", "mistral", "mistral-args"]

THINKING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)


def vocabulary_of(fingerprint: str) -> str:
    """Returns the part of a model's fingerprint that changes only when its token ids do."""
    return fingerprint.partition("-")[0]


class ModelInfo(Struct, frozen=True, dict=True):
    """A model's name, context, vocabulary and chat template."""

    name: str
    fingerprint: str  # changes when any other field does
    max_model_len: int  # 0 while it has no worker
    tool_format: ToolFormat
    pieces: list[bytes]  # by token id
    control_ids: frozenset[int]
    adds_space: bool  # the tokenizer puts a dummy space before text, as SentencePiece does
    bos_id: int | None
    eos_id: int | None
    chat_template: str | None
    end_ids: tuple[int, ...] = ()  # each of which ends an answer
    sampling_defaults: dict[str, int | float | list[str]] = {}  # for a call with `model_defaults`
    task: ModelTask = "generate"
    takes_images: bool = False

    def __repr__(self) -> str:
        return f"ModelInfo(name={self.name!r}, max_model_len={self.max_model_len})"

    @cached_property
    def control_spellings(self) -> frozenset[str]:
        """The text of each control token."""
        return frozenset(self.decode([token]) for token in self.control_ids)

    def spell(self, ids: Iterable[int], skip_special_tokens: bool = False) -> list[bytes]:
        """Returns each token's part of the text, without the tokenizer's dummy spaces."""
        parts, starts_text = [], True
        for token in ids:
            if not 0 <= token < len(self.pieces):
                raise InvalidRequest(
                    f"token id {token} is outside the vocabulary (0 to {len(self.pieces) - 1})"
                )
            piece, is_control = self.pieces[token], token in self.control_ids
            if starts_text and self.adds_space:
                piece = piece.removeprefix(b" ")
            parts.append(b"" if is_control and skip_special_tokens else piece)
            starts_text = is_control
        return parts

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of token ids. Raises `InvalidRequest` for one outside the vocabulary."""
        return b"".join(self.spell(ids, skip_special_tokens)).decode(errors="replace")
