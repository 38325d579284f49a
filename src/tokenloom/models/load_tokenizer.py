"""From a tokenizer's source to the back end that reads it."""

from pathlib import Path

from tokenloom.models.tokenizer import GgufVocabulary, Tokenizer, TokenizerSource


def load_tokenizer(source: TokenizerSource) -> Tokenizer:
    """Loads a GGUF vocabulary with llama.cpp, or a folder's tokenizer.json with `tokenizers`."""
    # Each back end is slow to import, and only one is needed.
    if isinstance(source, GgufVocabulary):
        from tokenloom.models.llama.vocabulary import LlamaTokenizer

        return LlamaTokenizer.from_gguf(source.contents)
    from tokenloom.models.hf_tokenizer import HfTokenizer

    return HfTokenizer(Path(source.path))
