"""What the rest of the system needs from a tokenizer, whichever file it came from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from tokenloom.protocol.codec import encode
from tokenloom.protocol.detokenizer_wire import Vocabulary


class GgufVocabulary(Struct, tag=True):
    """A GGUF file without its tensors."""

    contents: bytes


class TokenizerFolder(Struct, tag=True):
    """A folder with a tokenizer.json."""

    path: str


TokenizerSource = GgufVocabulary | TokenizerFolder


class FimTokens(NamedTuple):
    """The ids of the tokens that lay out a prompt for filling in the middle."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file_separator: int | None


class Tokenizer(ABC):
    """A model's vocabulary, special tokens and chat template, and a way to encode text."""

    pieces: list[bytes]
    control_ids: list[int]
    added_ids: Sequence[int] = ()  # which are matched whole, even in plain text
    end_ids: list[int]
    suppressed_ids: Sequence[int] = ()  # which the model's makers say must never be generated
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool
    fim: FimTokens | None = None
    chat_template: str | None
    tool_template: str | None = None  # for chats with tools, if it has one apart
    rerank_template: str | None = None  # with {query} and {document} in it
    pair_separator: Sequence[int] = ()  # after a reranker's framed query
    sampling_defaults: Mapping[str, int | float] = MappingProxyType({})  # that its makers advise

    @abstractmethod
    def encode(self, text: str, parse_control: bool) -> list[int]:
        """Returns the ids of `text`, without adding a BOS.

        Unless `parse_control`, a control token's spelling is plain text.
        """

    def encode_framed(self, text: str) -> list[int]:
        """Returns the ids of `text`, with the special tokens that the model has around a text."""
        has_bos = self.adds_bos and self.bos_id is not None
        return [self.bos_id or 0] * has_bos + self.encode(text, False)

    @cached_property
    def framing(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text that is to be embedded."""
        bare, framed = self.encode("a", False), self.encode_framed("a")
        start = next(n for n in range(len(framed) + 1) if framed[n : n + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of plain text that goes on from other text, so without a dummy space."""
        if not self.adds_space:
            return self.encode(text, False)
        return self.encode(f"\n{text}", False)[len(self.encode("\n", False)) :]

    def spell(self, token: int | None = None) -> str:
        """Returns the text of a token, or nothing for None."""
        return "" if token is None else self.pieces[token].decode(errors="replace")

    @cached_property
    def controls(self) -> dict[str, int]:
        """The id of each control token, by its spelling."""
        return {self.spell(token): token for token in self.control_ids if self.pieces[token]}

    @cached_property
    def adds_space(self) -> bool:
        """Whether it puts a dummy space before text, as SentencePiece does."""
        return b"".join(self.pieces[token] for token in self.encode("a", False)) == b" a"

    def vocabulary(self) -> Vocabulary:
        """Returns the message that a detokenizer needs to turn this model's ids into text."""
        return Vocabulary(
            self.pieces,
            self.control_ids,
            self.end_ids,
            adds_space=self.adds_space,
            chat_template=self.chat_template,
            bos_id=self.bos_id,
            eos_id=self.eos_id,
        )


def vocabulary_hash(pieces: list[bytes]) -> str:
    """Returns a digest of the text that each id stands for, ignoring any padding at the end."""
    size = len(pieces)
    while size and not pieces[size - 1]:
        size -= 1
    return short_hash(encode(pieces[:size]))


def short_hash(data: bytes) -> str:
    """Returns a digest that is short enough for a message or a log."""
    return hashlib.sha256(data).hexdigest()[:16]
