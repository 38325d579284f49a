"""llama.cpp's vocabulary and tokenizer."""

import ctypes
import re
import tempfile
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp

from tokenloom.models.llama.library import load_without_weights, metadata, return_freed_memory
from tokenloom.models.tokenizer import FimTokens, Tokenizer
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.sampling_defaults import SAMPLING_KEYS, Defaults, usable
from tokenloom.protocol.spellings import any_of

_HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _HIDDEN | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_SPECIALS_PER_PART = 256
_WHOLE_LENGTH = 4096  # characters, which cannot hold enough special tokens to matter


class LlamaTokenizer(Tokenizer):
    """A tokenizer that uses the vocabulary of a model loaded by llama.cpp.

    `encode` can crash or stall on long, odd text. Give that only to a disposable process.
    """

    def __init__(self, model: Any) -> None:
        self._vocab: Any = llama_cpp.llama_model_get_vocab(model)
        vocab = self._vocab
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise StartupError("the model has no vocabulary; use a GGUF file of a text model")
        ids = range(llama_cpp.llama_vocab_n_tokens(vocab))
        self.pieces = _read_pieces(vocab, ids)
        special = {i: a for i in ids if (a := llama_cpp.llama_vocab_get_attr(vocab, i)) & _SPECIAL}
        self.control_ids = [i for i in special if special[i] & _HIDDEN]
        self.added_ids = [i for i in special if not special[i] & _HIDDEN]
        self.end_ids = [i for i in ids if llama_cpp.llama_vocab_is_eog(vocab, i)]
        count = ctypes.c_int32()
        suppressed: Any = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
        if suppressed:
            self.suppressed_ids = [i for i in suppressed[: count.value] if i in ids]
        bos, eos = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        self.bos_id = bos if bos in ids else None
        self.eos_id = eos if eos in ids else None
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)
        self.fim = _read_fim(vocab, ids)
        self.chat_template = _read_template(model, None) or _implied_template(model)
        self.tool_template = _read_template(model, b"tool_use")
        self.rerank_template = _read_template(model, b"rerank")
        if llama_cpp.llama_vocab_get_add_sep(vocab):
            self.pair_separator = [llama_cpp.llama_vocab_sep(vocab)]
        self.sampling_defaults = _read_sampling(model)

    @classmethod
    def from_gguf(cls, contents: bytes) -> "LlamaTokenizer":
        """Loads a tokenizer from the bytes of a GGUF file, which needs no tensors."""
        # A file without a name, so that nothing is left behind if loading kills the process.
        with tempfile.TemporaryFile() as file:
            file.write(contents)
            file.seek(0)
            model = load_without_weights(Path(f"/dev/fd/{file.fileno()}"))
        return_freed_memory()
        return cls(model)

    def encode(self, text: str, parse_control: bool) -> list[int]:
        """Tokenizes with `llama_tokenize`, in parts if the text has many special tokens.

        llama.cpp's time grows with the square of their number. Each part begins with the special
        token that the one before ends in, because that may swallow white space on either side.
        """
        ids: list[int] = []
        start, known = 0, 0  # of the part, and how many of its tokens `ids` has already
        if len(text) > _WHOLE_LENGTH:
            found = self._special.finditer(text)
            if not parse_control:
                controls = set(self.control_ids)
                found = (each for each in found if self._special_ids[each[0]] not in controls)
            for cut in islice(found, _SPECIALS_PER_PART, None, _SPECIALS_PER_PART):
                part = self._encode(text[start : cut.end()], parse_control)
                if part[-1:] != [self._special_ids[cut[0]]]:  # llama.cpp reads it otherwise
                    break
                ids += part[known:]
                start, known = cut.start(), 1
        return ids + self._encode(text[start:], parse_control)[known:]

    def encode_framed(self, text: str) -> list[int]:
        """Tokenizes a short text, with the special tokens that llama.cpp adds."""
        return self._encode(text, parse_control=False, add_special=True)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return self.controls | {self.spell(i): i for i in self.added_ids if self.pieces[i]}

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile(any_of(self._special_ids))

    def _encode(self, text: str, parse_control: bool, add_special: bool = False) -> list[int]:
        data = text.encode()
        capacity = len(data) + 1
        while True:
            ids = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), ids, capacity, add_special, parse_control
            )
            if count >= 0:
                return ids[:count]
            capacity = -count


def _read_fim(vocab: Any, ids: range) -> FimTokens | None:
    needed = [
        llama_cpp.llama_vocab_fim_pre(vocab),
        llama_cpp.llama_vocab_fim_suf(vocab),
        llama_cpp.llama_vocab_fim_mid(vocab),
    ]
    optional = llama_cpp.llama_vocab_fim_rep(vocab), llama_cpp.llama_vocab_fim_sep(vocab)
    if not all(token in ids for token in needed):
        return None
    return FimTokens._make([*needed, *(token if token in ids else None for token in optional)])


def _read_template(model: Any, name: bytes | None) -> str | None:
    template = llama_cpp.llama_model_chat_template(model, name)
    return template.decode(errors="replace") if template else None


def _implied_template(model: Any) -> str | None:
    """Names the template of Mistral Small 3.1, which llama.cpp does only if it has the weights."""
    facts = metadata(model, "tokenizer.ggml.pre"), metadata(model, "llama.block_count")
    return "mistral-v7-tekken" if facts == ("tekken", "40") else None


def _read_sampling(model: Any) -> Defaults:
    found: Defaults = {}
    for name, key in SAMPLING_KEYS.items():
        with suppress(ValueError, OverflowError):
            value = float((key and metadata(model, f"general.sampling.{key}")) or "")
            found[name] = (int(value) if value > 0 else -1) if name == "top_k" else value
    return usable(found)


def _read_pieces(vocab: Any, ids: range) -> list[bytes]:
    pieces = []
    buffer: Any = ctypes.create_string_buffer(256)
    for token in ids:
        while (
            size := llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
        ) < 0:
            buffer = ctypes.create_string_buffer(-size)
        pieces.append(buffer[:size])
    return pieces
