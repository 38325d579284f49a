"""A request, as its worker and its detokenizer need to hear of it."""

from msgspec import structs

from tokenloom.protocol.detokenizer_wire import OpenStream
from tokenloom.protocol.requests import TokenizedGenerateReqInput
from tokenloom.router.records import Request

_SEED_RANGE = 2**63


def needs_our_worker(request: Request) -> str | None:
    """The name of an option that only our own workers honour, if it has one."""
    sampling = request.call.message.sampling
    if sampling.thinking_budget is not None:
        return "thinking_budget"
    return next(iter(sampling.custom_params or ()), None)


def for_worker(request: Request) -> TokenizedGenerateReqInput:
    message = request.call.message
    sampling = message.sampling
    seed, also, start = sampling.seed, sampling.logprobs, message.logprob_start_len
    top = max(message.top_logprobs_num, also or 0)
    return TokenizedGenerateReqInput(
        rid=request.rid,
        input_ids=request.prompt.tokens,
        sampling_params=structs.replace(
            sampling,
            n=1,
            seed=None if seed is None else (seed + request.index) % _SEED_RANGE,
            logprobs=None,
            stop=None,
            stop_strs=None,
        ),
        return_logprob=message.return_logprob or top > 0 or start >= 0 or also is not None,
        logprob_start_len=start,
        top_logprobs_num=top,
        # Stop strings are found in the text, so the sooner it comes the less is wasted.
        stream=message.stream or bool(sampling.stop_strings),
    )


def for_detokenizer(request: Request) -> OpenStream:
    call = request.call
    sampling = call.message.sampling
    return OpenStream(
        rid=request.rid,
        client=call.client,
        call_id=call.message.call_id,
        index=request.index,
        last_prompt_token=request.prompt.tokens[-1],
        stop_strings=sampling.stop_strings,
        stop_token_ids=sampling.stop_token_ids or [],
        ignore_eos=sampling.ignore_eos,
        show_stop=sampling.no_stop_trim,
        skip_special_tokens=sampling.skip_special_tokens,
    )
