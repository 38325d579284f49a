"""From a gateway's message to a `Request` that is ready to start."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import structs

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import validation
from tokenloom.protocol.adapters import Adapter, choose_adapters
from tokenloom.protocol.engine.adapter import read_request
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.worker.grammar.compiler import GrammarCompiler
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.thinking import ThinkingBudget, ThinkingMarkers


class RequestFactory:
    """Checks requests against this worker's model, and starts compiling their grammars."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_model_len: int,
        engine_index: int,
        adapters: Sequence[Adapter] = (),
        takes_images: bool = False,
    ) -> None:
        self._adapters, self._takes_images = adapters, takes_images
        self.grammars = GrammarCompiler(tokenizer)
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._engine_index = engine_index

    def accept(self, rid: str, message: TokenizedGenerateReqInput) -> Request:
        """Makes the request that a message asks for. Raises `InvalidRequest` or `Overloaded`."""
        asked = read_request(message, self._engine_index)
        options = asked.options
        if self._adapters or options.lora:
            options = structs.replace(options, lora=choose_adapters(options.lora, self._adapters))
            asked = asked._replace(options=options)
        if asked.images and not self._takes_images:
            raise InvalidRequest("this worker takes no images; give it --mmproj FILE")
        size = len(self._tokenizer.pieces)
        validation.check_prompt(asked.tokens, options, size, bool(asked.images))
        validation.check_in_vocabulary("the answer", asked.tokens[asked.prompt_length :], size)
        # Another gateway may pass a generous max_new_tokens; that ends with `length`.
        least = 0 if options.max_new_tokens == 0 else None
        validation.check_fits(len(asked.tokens), least, self._max_model_len)
        request = Request(rid, asked, self._max_model_len, self._tokenizer)
        if options.thinking_budget is not None:
            given = options.thinking_markers
            markers = ThinkingMarkers(self._tokenizer, given) if given else self._markers
            request.thinking = ThinkingBudget(markers, options.thinking_budget, request.text_tokens)
        for kind, source in options.grammars.items():
            request.compilation = self.grammars.compile(kind, source, request.tenant)
        return request

    @cached_property
    def _markers(self) -> ThinkingMarkers:
        return ThinkingMarkers(self._tokenizer)
