"""A tokenizer for models that come with a tokenizer.json and no GGUF file."""

import json
from pathlib import Path

import tokenizers
from gguf import TokenType

from tokenloom.models.hf_folder import TokenizerFiles
from tokenloom.models.tokenizer import FimTokens, Tokenizer

# A tokenizer.json does not say what its tokens are for, so they are known by their spellings.
_FIM_SPELLINGS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
]
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<REPO>", "<reponame>")
_FILE_SEPARATOR = ("<|file_sep|>", "<|plamo:file_separator|>")
_FIM_PADDING = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>")


class HfTokenizer(Tokenizer):
    """A tokenizer that runs a folder's tokenizer.json with the `tokenizers` library."""

    def __init__(self, folder: Path) -> None:
        files = TokenizerFiles(folder)
        self.pieces = [files.piece(text, kind) for text, kind in files.tokens]
        self.control_ids, self.added_ids = (
            [token for token, (_, kind) in enumerate(files.tokens) if kind == wanted]
            for wanted in (TokenType.CONTROL, TokenType.USER_DEFINED)
        )
        self.end_ids = files.end_ids
        added = {files.tokens[token][0]: token for token in (*self.control_ids, *self.added_ids)}
        self.fim = _find_fim(added)
        if self.fim:  # a model may end the middle by beginning another file
            ends = map(added.get, (*_REPOSITORY, *_FILE_SEPARATOR, *_FIM_PADDING))
            self.end_ids += [end for end in ends if end is not None and end not in self.end_ids]
        self.bos_id = files.special.special_token_ids.get("bos")
        self.eos_id = files.special.special_token_ids.get("eos")
        self.adds_bos = files.adds_bos
        self.chat_template = files.chat_templates.get("default")
        self.tool_template = files.chat_templates.get("tool_use")
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(files.definition))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, parse_control: bool) -> list[int]:
        """Tokenizes with the `tokenizers` library, without truncation or padding."""
        self._tokenizer.encode_special_tokens = not parse_control
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_framed(self, text: str) -> list[int]:
        """Tokenizes with the tokens that the tokenizer's post-processor adds."""
        return list(self._tokenizer.encode(text).ids)


def _find_fim(added: dict[str, int]) -> FimTokens | None:
    optional = [
        next((added[text] for text in spellings if text in added), None)
        for spellings in (_REPOSITORY, _FILE_SEPARATOR)
    ]
    needed = next((each for each in _FIM_SPELLINGS if added.keys() >= set(each)), None)
    return FimTokens._make([*map(added.get, needed), *optional]) if needed else None
