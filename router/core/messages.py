"""A request, as its worker and its detokenizer need to hear of it."""

from msgspec import structs

from tokenloom.protocol.detokenizer_wire import OpenStream
from tokenloom.protocol.engine.reports import PROMPT_LENGTH_PARAMETER, SALT_PARAMETER
from tokenloom.protocol.engine.requests import (
    SamplingParams,
    TokenizedGenerateReqInput,
    seed_from,
    top_logprobs_wanted,
)
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, TokenloomError
from tokenloom.router.records import Request

_SEED_RANGE = 2**63


def plain_engine_refusal(request: Request) -> TokenloomError | None:
    """Why an engine without our extensions would get this request wrong, if it would."""
    sampling = request.call.message.sampling
    if sampling.thinking_budget is not None or sampling.custom_params:
        name = SALT_PARAMETER if sampling.custom_params else "thinking_budget"
        return InvalidRequest(f"{name} needs a tokenloom worker; other engines ignore it")
    if request.output and (
        sampling.grammars or sampling.frequency_penalty or sampling.presence_penalty
    ):
        return RequestFailed(
            "its worker was lost, and only a tokenloom worker can carry on a grammar or a "
            "penalty; send the request again"
        )
    return None


def for_worker(request: Request, is_ours: bool) -> TokenizedGenerateReqInput:
    message = request.call.message
    start = message.logprob_start_len
    top = top_logprobs_wanted(
        message.return_logprob, start, message.top_logprobs_num, message.sampling
    )
    sampling = structs.replace(
        message.sampling, n=1, seed=_seed(request), logprobs=None, stop=None, stop_strs=None
    )
    if request.output:
        _carry_on(sampling, request, is_ours)
    return TokenizedGenerateReqInput(
        rid=request.rid,
        input_ids=request.prompt.tokens,
        sampling_params=sampling,
        return_logprob=top is not None,
        logprob_start_len=-1 if request.output else start,  # they came with the first token
        top_logprobs_num=top or 0,
        # Stop strings are found in the text, so the sooner it comes the less is wasted.
        stream=message.stream or bool(message.sampling.stop_strings),
    )


def for_detokenizer(request: Request, delivered: list[int]) -> OpenStream:
    call = request.call
    sampling = call.message.sampling
    return OpenStream(
        rid=request.rid,
        client=call.client.peer,
        call_id=call.message.call_id,
        index=request.index,
        last_prompt_token=request.prompt.tokens[request.prompt_length - 1],
        stop_strings=sampling.stop_strings,
        stop_token_ids=sampling.stop_token_ids or [],
        ignore_eos=sampling.ignore_eos,
        show_stop=sampling.no_stop_trim,
        skip_special_tokens=sampling.skip_special_tokens,
        prompt_tokens=request.prompt_length,
        delivered=delivered,
        origin=request.origin,
    )


def _seed(request: Request) -> int:
    seed = request.call.message.sampling.seed
    if seed is None:  # a worker would take it from the id, which each attempt changes
        return seed_from(request.name)
    return (seed + request.index) % _SEED_RANGE


def _carry_on(sampling: SamplingParams, request: Request, is_ours: bool) -> None:
    if is_ours:
        boundary = {PROMPT_LENGTH_PARAMETER: request.prompt_length}
        sampling.custom_params = (sampling.custom_params or {}) | boundary
        return
    sampling.min_new_tokens = max(0, sampling.min_new_tokens - len(request.output))
    if sampling.max_new_tokens is not None:
        sampling.max_new_tokens = max(0, sampling.max_new_tokens - len(request.output))
