"""A tokenizer process. Its first job is the source, which it answers with the vocabulary.

Each later one is a prompt and the chat template. It answers with the packed token ids in a tuple
of one. To either, a string says what was wrong.
"""

from tokenloom.models.load_tokenizer import load_tokenizer
from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.client_wire import Chat, ChatPrompt, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import MalformedFrame, TokenloomError
from tokenloom.router.tokenizer.encoder import PromptEncoder
from tokenloom.runtime.helpers import serve_parent
from tokenloom.runtime.prefix_tree import pack

_decode_source = Decoder[TokenizerSource](TokenizerSource)
_decode_prompt = Decoder[TextPrompt | ChatPrompt | Chat](TextPrompt | ChatPrompt | Chat)


class _Jobs:
    def __init__(self) -> None:
        self._encoder: PromptEncoder | None = None

    def answer(self, payload: bytes, template: bytes = b"") -> bytes:
        if self._encoder is None:
            return self._load(payload)
        try:
            given = _decode_prompt(payload)
            prompt = given.prompt if isinstance(given, Chat) else given
            return encode((pack(self._encoder.encode(prompt, template.decode())),))
        except MalformedFrame as error:
            return encode(f"the request does not decode: {error}")
        except TokenloomError as error:
            return encode(str(error))
        except RecursionError:
            return encode("the messages are nested too deeply")

    def _load(self, source: bytes) -> bytes:
        try:
            tokenizer = load_tokenizer(_decode_source(source))
        except Exception as error:  # `tokenizers` raises plain Exception
            return encode(str(error))
        self._encoder = PromptEncoder(tokenizer)
        return encode(tokenizer.vocabulary())


if __name__ == "__main__":
    serve_parent(_Jobs().answer)
