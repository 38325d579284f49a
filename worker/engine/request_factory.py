"""From a message on the wire to a `Request`. Each field takes effect or is refused by name."""

from functools import cached_property

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import validation
from tokenloom.protocol.engine.reports import PROMPT_LENGTH_PARAMETER
from tokenloom.protocol.engine.requests import TokenizedGenerateReqInput
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.worker.grammar.compiler import GrammarCompiler
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.thinking import ThinkingBudget, ThinkingMarkers

_UNSUPPORTED = (
    "token_ids_logprob",
    "input_embeds",
    "session_params",
    "custom_logit_processor",
    "return_hidden_states",
    "input_multi_ids",
    "input_extra_infos",
    "multimodal_inputs",
)
_SPLIT_PREFILL = ("bootstrap_host", "bootstrap_port", "bootstrap_room")


class RequestFactory:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int, engine_index: int) -> None:
        self.tokenizer = tokenizer
        self.grammars = GrammarCompiler(tokenizer)
        self._max_model_len = max_model_len
        self._engine_index = engine_index

    def accept(self, rid: str, message: TokenizedGenerateReqInput) -> Request:
        """Raises `InvalidRequest` or `Overloaded`."""
        self._validate(message)
        params = message.sampling_params
        request = Request(rid, message, self._max_model_len, self.tokenizer)
        if params.thinking_budget is not None:
            request.thinking = ThinkingBudget(self._markers, params.thinking_budget, request.tokens)
        for kind, source in params.grammars.items():
            request.compilation = self.grammars.compile(kind, source)
        return request

    @cached_property
    def _markers(self) -> ThinkingMarkers:
        return ThinkingMarkers(self.tokenizer)

    def _validate(self, message: TokenizedGenerateReqInput) -> None:
        if message.validation_error is not None:
            raise InvalidRequest(message.validation_error[:1000] or "validation_error is set")
        refused = [name for name in _UNSUPPORTED if getattr(message, name)]
        refused += [name for name in _SPLIT_PREFILL if getattr(message, name) is not None]
        if message.input_ids_unpadded not in (None, message.input_ids):
            refused.append("input_ids_unpadded")
        if refused:
            raise InvalidRequest(f"this worker does not support {', '.join(refused)}; leave it out")
        if message.data_parallel_rank not in (None, self._engine_index):
            raise InvalidRequest(f"data_parallel_rank is not this worker's, {self._engine_index}")
        params, prompt = message.sampling_params, message.input_ids
        if params.n != 1:
            raise InvalidRequest(f"n must be 1 on a worker, not {params.n}; the gateway fans out")
        if params.stop_strings:
            raise InvalidRequest("stop and stop_strs are the gateway's work; a worker sees no text")
        validation.check_sampling(params, PROMPT_LENGTH_PARAMETER)
        length = (params.custom_params or {}).get(PROMPT_LENGTH_PARAMETER, len(prompt))
        is_scored = message.logprob_start_len >= 0
        lengths = range(len(prompt) if is_scored else min(1, len(prompt)), len(prompt) + 1)
        if type(length) is not int or length not in lengths:
            raise InvalidRequest(
                f"{PROMPT_LENGTH_PARAMETER} must be a length within input_ids, which are not scored"
            )
        validation.check_token_ids(prompt, params, len(self.tokenizer.pieces))
        validation.check_logprobs(
            len(prompt), message.logprob_start_len, message.top_logprobs_num, params
        )
        # A foreign gateway may pass a generous max_new_tokens; that ends with `length`.
        least = 0 if params.max_new_tokens == 0 else None
        validation.check_fits(len(prompt), least, self._max_model_len)
