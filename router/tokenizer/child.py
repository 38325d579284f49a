"""A tokenizer process. Its first job is the source, which it answers with the vocabulary.

Each later one is a prompt and its settings. It answers with the packed token ids, a chat's
setup, and the prompt's parts. To either, a string says what was wrong. A spare process is told what
to foresee before its first job.
"""

import os
from contextlib import suppress
from itertools import chain
from pathlib import Path

from msgspec import structs

from tokenloom.models.load_tokenizer import load_tokenizer
from tokenloom.models.tokenizer import GgufVocabulary, TokenizerSource
from tokenloom.protocol.client_wire import Chat, ChatPrompt, InfillPrompt, Inputs, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import MalformedFrame, TokenloomError
from tokenloom.router.chat.plan import ChatPlan, find_open_reasoning
from tokenloom.router.tokenizer.encoder import PromptEncoder
from tokenloom.router.tokenizer.inputs import InputEncoder
from tokenloom.router.tokenizer.jobs import NO_PARTS, ChatSetup, PromptParts, PromptSettings
from tokenloom.router.tokenizer.spare import FORESEE
from tokenloom.runtime.helpers import serve_parent
from tokenloom.runtime.prefix_tree import pack

_Given = TextPrompt | InfillPrompt | ChatPrompt | Chat | Inputs

_decode_source = Decoder[TokenizerSource](TokenizerSource)
_decode_prompt = Decoder[_Given](_Given)
_decode_settings = Decoder[PromptSettings](PromptSettings)


class _Jobs:
    def __init__(self) -> None:
        self._encoder: PromptEncoder | None = None
        self._inputs: InputEncoder  # once it has loaded
        self._controls = frozenset[str]()
        self._foreseen: tuple[bytes, bytes] | None = None  # a source, and the answer to it

    def answer(self, payload: bytes, settings: bytes = b"") -> bytes:
        if settings == FORESEE:
            return self._foresee(payload)
        foreseen, self._foreseen = self._foreseen, None
        if foreseen or self._encoder is None:
            return foreseen[1] if foreseen and foreseen[0] == payload else self._load(payload)
        try:
            ids, setup, parts = self._prepare(
                self._encoder, _decode_prompt(payload), _decode_settings(settings)
            )
            return encode((pack(ids), setup, parts))
        except MalformedFrame as error:
            return encode(f"the request does not decode: {error}")
        except TokenloomError as error:
            return encode(str(error))
        except RecursionError:
            return encode("the messages are nested too deeply")

    def _prepare(
        self, encoder: PromptEncoder, given: _Given, settings: PromptSettings
    ) -> tuple[list[int], ChatSetup | None, PromptParts]:
        if isinstance(given, Inputs):
            each = self._inputs.encode(given, settings.input_limit, settings.truncate)
            return list(chain.from_iterable(each)), None, PromptParts(lengths=list(map(len, each)))
        if isinstance(given, TextPrompt):
            return encoder.encode_text(given.text, given.parse_special), None, NO_PARTS
        if isinstance(given, InfillPrompt):
            return encoder.encode_infill(given), None, NO_PARTS
        prompt = given.prompt if isinstance(given, Chat) else given
        arguments = settings.template_args | (prompt.template_args or {})
        chat = encoder.encode_chat(
            structs.replace(prompt, template_args=arguments),
            settings.template,
            settings.chat_format,
        )
        (ids, chat_format, ending, _), parts = chat, NO_PARTS
        if chat.images or settings.images:
            from tokenloom.router.tokenizer.images import place_images  # and with it, Pillow

            parts = PromptParts(place_images(chat, settings.images))
        if not (isinstance(given, Chat) and settings.options):
            return ids, None, parts
        open_reasoning = find_open_reasoning(chat_format, ending)
        plan = ChatPlan(given, settings.options, chat_format, open_reasoning, self._controls)
        return ids, ChatSetup(plan.final_options(ending), chat_format, open_reasoning), parts

    def _foresee(self, path: bytes) -> bytes:
        """Does the imports for a GGUF vocabulary, and loads that of any file that is named."""
        import tokenloom.models.llama.vocabulary  # noqa: F401
        from tokenloom.models.llama.header import without_tensors

        if path and not self._foreseen:  # once, since a vocabulary is never freed
            with suppress(TokenloomError):  # a worker will say what is wrong
                source = encode(GgufVocabulary(without_tensors(Path(os.fsdecode(path)))))
                self._foreseen = source, self._load(source)
        return b""

    def _load(self, source: bytes) -> bytes:
        try:
            tokenizer = load_tokenizer(_decode_source(source))
        except Exception as error:  # `tokenizers` raises plain Exception
            return encode(str(error))
        self._encoder, self._controls = PromptEncoder(tokenizer), frozenset(tokenizer.controls)
        self._inputs = InputEncoder(tokenizer)
        vocabulary = tokenizer.vocabulary()
        vocabulary.template_problem = self._encoder.own_template_problem()
        return encode(vocabulary)


if __name__ == "__main__":
    serve_parent(_Jobs().answer)
