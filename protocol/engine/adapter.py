"""Our options to and from TokenSpeed's structs, at the edges of each process.

An option that `SamplingParams` has no field for goes in its `custom_params`, by name. A release
of ours that does not know the name refuses the request, so no option is silently ignored.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from tokenloom.protocol.engine.images import AttachedImage
from tokenloom.protocol.engine.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.protocol.engine.transfers import TransferPlan
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.limits import MAX_RID_LENGTH
from tokenloom.protocol.options import GenerationOptions

# In `custom_params`: `input_ids` goes on beyond the prompt, into an answer that is under way.
PROMPT_LENGTH = "prompt_length"
# In `custom_params`: the group and the name of the tenant whose share of the worker it takes.
TENANT = "tenant"
# In `custom_params`: the worker's reports are to say how much of the prompt it has read.
PROGRESS = "return_progress"
# In `custom_params`: the images whose cells are in `input_ids`, for a worker with a projector.
_IMAGES = "images"
# In `custom_params`: a `TransferPlan`, for a worker with a `kv_address`.
TRANSFER = "transfer"

_BESIDE = ("return_logprob", "logprob_start_len", "top_logprobs_num")  # not in `SamplingParams`
_OURS = GenerationOptions.__struct_fields__
_SHARED = [name for name in _OURS if name in SamplingParams.__struct_fields__]
_CUSTOM = frozenset(_OURS).difference(_SHARED, _BESIDE)

# What our worker does and a plain engine does not. The latter ignores `thinking_budget`.
FEATURES = _CUSTOM | {"thinking_budget", PROMPT_LENGTH, TENANT, PROGRESS}

_UNSUPPORTED = (
    *("token_ids_logprob", "input_embeds", "session_params", "custom_logit_processor"),
    *("return_hidden_states", "input_multi_ids", "input_extra_infos", "multimodal_inputs"),
)
_SPLIT_PREFILL = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
_NOBODY = ("", "")
_Value = TypeVar("_Value")


class EngineRequest(NamedTuple):
    """One answer for a worker to make. `tokens` is the prompt, then any of the answer so far."""

    tokens: list[int]
    prompt_length: int
    options: GenerationOptions
    stream: bool
    tenant: tuple[str, str] = _NOBODY
    images: Sequence[AttachedImage] = ()
    transfer: TransferPlan | None = None


class _WithLogprobFields(Protocol):
    return_logprob: bool
    logprob_start_len: int
    top_logprobs_num: int


def to_wire(options: GenerationOptions) -> tuple[SamplingParams, dict[str, Any]]:
    """Returns the options as `SamplingParams`, and those that go in the message around it."""
    values = options.given()
    beside = {name: values.pop(name) for name in _BESIDE if name in values}
    custom = {name: values.pop(name) for name in sorted(_CUSTOM & values.keys())}
    return SamplingParams(**values, custom_params=custom or None), beside


def from_wire(
    params: SamplingParams, message: _WithLogprobFields, *other_keys: str
) -> GenerationOptions:
    """Reads and checks a message's options. `other_keys` of `custom_params` are the caller's."""
    custom = params.custom_params or {}
    if custom.keys() - _CUSTOM.union(other_keys):
        raise InvalidRequest(f"custom_params may hold only {', '.join(sorted(_CUSTOM))}")
    values = {name: getattr(params, name) for name in _SHARED}
    values |= {name: getattr(message, name) for name in _BESIDE}
    values |= {name: custom[name] for name in _CUSTOM & custom.keys()}
    values["stop"] = params.stop_strings or None
    return GenerationOptions.read(values)


def write_request(rid: str, request: EngineRequest) -> TokenizedGenerateReqInput:
    """Makes the message that gives a request to an engine."""
    params, beside = to_wire(request.options)
    if request.prompt_length < len(request.tokens):
        params.custom_params = (params.custom_params or {}) | {PROMPT_LENGTH: request.prompt_length}
    if request.tenant != _NOBODY:
        params.custom_params = (params.custom_params or {}) | {TENANT: request.tenant}
    if request.images:
        params.custom_params = (params.custom_params or {}) | {_IMAGES: request.images}
    if request.transfer:
        params.custom_params = (params.custom_params or {}) | {TRANSFER: request.transfer}
    return TokenizedGenerateReqInput(
        rid=rid, input_ids=request.tokens, sampling_params=params, stream=request.stream, **beside
    )


def ask_for_progress(message: TokenizedGenerateReqInput) -> None:
    """Has a request's progress reported. Only a worker with `PROGRESS` may be sent it then."""
    params = message.sampling_params
    params.custom_params = (params.custom_params or {}) | {PROGRESS: True}


def asks_for_progress(message: TokenizedGenerateReqInput) -> bool:
    """Says whether a request's progress is to be reported."""
    return bool((message.sampling_params.custom_params or {}).get(PROGRESS))


def names_a_peer(message: TokenizedGenerateReqInput) -> bool:
    """Says whether a request has a `TransferPlan`, which would have the worker dial an address."""
    return TRANSFER in (message.sampling_params.custom_params or {})


def read_request(message: TokenizedGenerateReqInput, engine_index: int) -> EngineRequest:
    """Reads a gateway's request. Each field takes effect, or raises `InvalidRequest` by name."""
    if message.validation_error is not None:
        raise InvalidRequest(message.validation_error[:1000] or "validation_error is set")
    refused = [name for name in _UNSUPPORTED if getattr(message, name)]
    refused += [name for name in _SPLIT_PREFILL if getattr(message, name) is not None]
    if message.input_ids_unpadded not in (None, message.input_ids):
        refused.append("input_ids_unpadded")
    if refused:
        raise InvalidRequest(f"this worker does not support {', '.join(refused)}; leave it out")
    if message.data_parallel_rank not in (None, engine_index):
        raise InvalidRequest(f"data_parallel_rank is not this worker's, {engine_index}")
    params, tokens = message.sampling_params, message.input_ids
    if params.n != 1:
        raise InvalidRequest(f"n must be 1 on a worker, not {params.n}; the gateway fans out")
    if params.stop_strings:
        raise InvalidRequest("stop and stop_strs are the gateway's work; a worker sees no text")
    options = from_wire(params, message, PROMPT_LENGTH, TENANT, PROGRESS, _IMAGES, TRANSFER)
    length = (params.custom_params or {}).get(PROMPT_LENGTH, len(tokens))
    least = len(tokens) if options.logprob_start_len >= 0 else min(1, len(tokens))
    if type(length) is not int or not least <= length <= len(tokens):
        raise InvalidRequest(
            f"{PROMPT_LENGTH} must be a length within input_ids, which are not scored"
        )
    match (params.custom_params or {}).get(TENANT, _NOBODY):
        case [str(group), str(name)] if len(group + name) <= MAX_RID_LENGTH:
            images = _read_attached(params, _IMAGES, list[AttachedImage]) or ()
            plan = _read_attached(params, TRANSFER, TransferPlan)
            tenant = group, name
            return EngineRequest(tokens, length, options, message.stream, tenant, images, plan)
    raise InvalidRequest(f"{TENANT} must be two short strings, a group and a name")


def _read_attached(params: SamplingParams, name: str, kind: type[_Value]) -> _Value | None:
    given = (params.custom_params or {}).get(name)
    try:
        return None if given is None else msgspec.convert(given, kind)
    except msgspec.ValidationError:
        raise InvalidRequest(f"only a tokenloom router attaches {name}; leave it out") from None
