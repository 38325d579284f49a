"""A request on the worker: what it asked for and how far it has come."""

from dataclasses import dataclass

from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.outputs import FinishDetails
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.protocol.validation import check_fits, check_sampling, check_token_ids
from tokenloom.worker.sampling.adjustments import Adjustments
from tokenloom.worker.sampling.noise import seed_from
from tokenloom.worker.scheduler import Sequence

# Nobody is watching an unstreamed answer, but a frontend still has stop strings to look for.
_UNSTREAMED_INTERVAL = 16

_UNSUPPORTED = (
    "return_logprob",
    "top_logprobs_num",
    "token_ids_logprob",
    "input_embeds",
    "session_params",
    "custom_logit_processor",
    "return_hidden_states",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "input_multi_ids",
    "input_extra_infos",
    "multimodal_inputs",
)


@dataclass(frozen=True)
class ModelFacts:
    vocabulary_size: int
    max_model_len: int
    end_ids: frozenset[int]
    suppressed_ids: tuple[int, ...] = ()


class Request(Sequence):
    def __init__(self, rid: str, message: TokenizedGenerateReqInput, model: ModelFacts) -> None:
        _validate(message, model)
        super().__init__(message.input_ids)
        params = message.sampling_params
        self.rid = rid
        self.params = params
        self.seed = seed_from(rid) if params.seed is None else params.seed
        self.prompt_length = self.sent = len(self.tokens)
        self.send_interval = params.stream_interval or (
            1 if message.stream else _UNSTREAMED_INTERVAL
        )
        room = model.max_model_len - self.prompt_length
        asked = params.max_new_tokens
        self.max_new_tokens = room if asked is None else min(asked, room)
        self.stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            self.stop_ids |= model.end_ids
        self.adjustments = (
            Adjustments(params, self.tokens, self.stop_ids)
            if Adjustments.needed_for(params)
            else None
        )

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def append(self, token: int) -> FinishDetails | None:
        """Add a generated token, and say why if that ends the request."""
        self.tokens.append(token)
        if self.adjustments:
            self.adjustments.record(token)
        if token in self.stop_ids:
            return FinishDetails("stop", matched=token)
        return self.length_reached()

    def length_reached(self) -> FinishDetails | None:
        if self.generated < self.max_new_tokens:
            return None
        return FinishDetails("length", length=self.generated)

    def take_unsent(self) -> list[int]:
        unsent = self.tokens[self.sent :]
        self.sent = len(self.tokens)
        return unsent


def _validate(message: TokenizedGenerateReqInput, model: ModelFacts) -> None:
    for name in _UNSUPPORTED:
        value = getattr(message, name)
        if value or (value == 0 and name.startswith("bootstrap")):
            raise InvalidRequest(f"{name} is not supported by this worker; leave it out")
    params = message.sampling_params
    if params.n != 1:
        raise InvalidRequest(f"n must be 1 on a worker, not {params.n}; the frontend fans out")
    check_sampling(params)
    check_token_ids(message.input_ids, params, model.vocabulary_size)
    # A foreign gateway may pass a generous max_new_tokens; that ends with `length`.
    least = 0 if params.max_new_tokens == 0 else None
    check_fits(len(message.input_ids), least, model.max_model_len)
