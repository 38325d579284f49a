"""What makes a request invalid. The router checks to fail early; the worker trusts nobody."""

import math
from collections.abc import Collection

from tokenloom.protocol import limits, request_ids
from tokenloom.protocol.client_wire import Generate
from tokenloom.protocol.engine.reports import SALT_PARAMETER
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.errors import InvalidRequest

_MAX_ID_DIGITS = 10
_MOST_TOKEN_BYTES = 5  # in msgpack


def check_size(size: int) -> None:
    if size > limits.MAX_REQUEST_BYTES:
        raise InvalidRequest(
            f"the request takes {size:,} bytes and the limit is {limits.MAX_REQUEST_BYTES:,}; "
            "shorten the prompt"
        )


def check_call(call: Generate, size: int) -> None:
    """All that can be checked before a prompt is tokenized."""
    check_size(size - _MOST_TOKEN_BYTES * sum(map(len, (call.resume or {}).values())))
    sampling, most = call.sampling, limits.MAX_PRIORITY
    check_sampling(sampling)
    _check_top_logprobs(call.top_logprobs_num, sampling)
    if not -most <= call.priority <= most:
        raise InvalidRequest(f"priority must be from {-most} to {most}, not {call.priority}")
    if call.deadline is not None and not call.deadline > 0:
        raise InvalidRequest(f"deadline must be a positive number of seconds, not {call.deadline}")
    if call.request_id and not request_ids.is_valid(call.request_id):
        raise InvalidRequest(
            f"request_id may have up to {limits.MAX_REQUEST_ID_LENGTH} letters, digits and _.:-"
        )
    longest = math.inf if sampling.max_new_tokens is None else max(sampling.max_new_tokens, 1)
    if not all(
        0 <= n < sampling.n and len(ids) < longest for n, ids in (call.resume or {}).items()
    ):
        raise InvalidRequest("resume names an answer that does not exist, or is complete")


def check_sampling(params: SamplingParams, *other_custom_params: str) -> None:
    """Check all that can be checked without knowing the model."""
    _check_custom(params.custom_params or {}, {SALT_PARAMETER, *other_custom_params})
    _check_grammar(params)
    _check_ranges(params)
    _check_stops(params)
    _check_logit_bias(params.logit_bias or {})


def check_token_ids(prompt: list[int], params: SamplingParams, vocabulary_size: int) -> None:
    if not prompt:
        raise InvalidRequest("the prompt is empty; give at least one token")
    _check_in_vocabulary("the prompt", prompt, vocabulary_size)
    _check_in_vocabulary("stop_token_ids", params.stop_token_ids or (), vocabulary_size)
    biased = [int(key) for key in params.logit_bias or ()]
    _check_in_vocabulary("logit_bias", biased, vocabulary_size)


def check_logprobs(prompt_tokens: int, start: int, top: int, params: SamplingParams) -> None:
    _check_top_logprobs(top, params)
    if not -1 <= start < prompt_tokens:
        raise InvalidRequest(
            f"logprob_start_len must be -1 or a position in the prompt's {prompt_tokens} tokens, "
            f"not {start}"
        )
    values = (prompt_tokens - start) * (1 + max(top, params.logprobs or 0))
    if start >= 0 and values > limits.MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(
            f"that is {values:,} prompt logprobs and the limit is {limits.MAX_PROMPT_LOGPROBS:,}; "
            "raise logprob_start_len or lower top_logprobs_num"
        )


def tokens_needed(prompt_tokens: int, max_new_tokens: int | None) -> int:
    """The context that a request is sure to need."""
    return prompt_tokens + (1 if max_new_tokens is None else max_new_tokens)


def check_fits(prompt_tokens: int, max_new_tokens: int | None, context: int) -> None:
    if tokens_needed(prompt_tokens, max_new_tokens) <= context:
        return
    if prompt_tokens >= context:
        raise InvalidRequest(
            f"the prompt has {prompt_tokens} tokens and the context holds {context}, answer "
            "included; shorten the prompt or raise --max-model-len"
        )
    raise InvalidRequest(
        f"{prompt_tokens} prompt tokens and max_new_tokens={max_new_tokens} exceed the context "
        f"of {context}; ask for at most {context - prompt_tokens} or leave max_new_tokens out"
    )


def _check_ranges(p: SamplingParams) -> None:
    # Each test is written so that NaN fails it.
    hottest = limits.MAX_TEMPERATURE
    rules = (
        ("temperature", 0 <= p.temperature <= hottest, f"from 0 to {hottest:g}"),
        ("top_p", 0 < p.top_p <= 1, "above 0 and at most 1"),
        ("top_k", p.top_k == -1 or p.top_k >= 1, "at least 1, or -1 for off"),
        ("min_p", 0 <= p.min_p <= 1, "from 0 to 1"),
        ("frequency_penalty", -2 <= p.frequency_penalty <= 2, "from -2 to 2"),
        ("presence_penalty", -2 <= p.presence_penalty <= 2, "from -2 to 2"),
        ("repetition_penalty", 0 < p.repetition_penalty <= 2, "above 0 and at most 2"),
        ("max_new_tokens", p.max_new_tokens is None or p.max_new_tokens >= 0, "at least 0"),
        ("min_new_tokens", p.min_new_tokens >= 0, "at least 0"),
        (
            "min_new_tokens",
            p.max_new_tokens is None or p.min_new_tokens <= p.max_new_tokens,
            "at most max_new_tokens",
        ),
        ("thinking_budget", p.thinking_budget is None or p.thinking_budget >= 0, "at least 0"),
        ("n", 1 <= p.n <= limits.MAX_CHOICES, f"from 1 to {limits.MAX_CHOICES}"),
        ("stream_interval", p.stream_interval is None or p.stream_interval >= 1, "at least 1"),
    )
    for name, holds, expected in rules:
        if not holds:
            raise InvalidRequest(f"{name} must be {expected}, not {getattr(p, name)}")


def _check_top_logprobs(top: int, params: SamplingParams) -> None:
    most = limits.MAX_TOP_LOGPROBS
    for name, count in (("top_logprobs_num", top), ("logprobs", params.logprobs or 0)):
        if not 0 <= count <= most:
            raise InvalidRequest(f"{name} must be from 0 to {most}, not {count}")


def _check_custom(custom: dict[str, object], known: set[str]) -> None:
    if custom.keys() - known:
        raise InvalidRequest(f"custom_params may hold only {SALT_PARAMETER}")
    salt = custom.get(SALT_PARAMETER, "")
    if not isinstance(salt, str) or len(salt) > limits.MAX_SALT_LENGTH:
        raise InvalidRequest(
            f"{SALT_PARAMETER} must be a string of at most {limits.MAX_SALT_LENGTH} characters"
        )


def _check_grammar(params: SamplingParams) -> None:
    grammars = params.grammars
    if len(grammars) > 1:
        raise InvalidRequest(f"give one grammar, not {' and '.join(grammars)}")
    for name, text in grammars.items():
        if len(text) > limits.MAX_GRAMMAR_LENGTH:
            raise InvalidRequest(
                f"{name} has {len(text):,} characters; the limit is {limits.MAX_GRAMMAR_LENGTH:,}"
            )
        if params.stop_strings or params.thinking_budget is not None:
            other = "stop" if params.stop_strings else "thinking_budget"
            raise InvalidRequest(f"{other} could break the output of {name}; leave one of them out")


def check_stop_strings(stops: Collection[str]) -> None:
    _check_count("stop", stops, limits.MAX_STOP_STRINGS)
    for stop in stops:
        if not 0 < len(stop) <= limits.MAX_STOP_LENGTH:
            raise InvalidRequest(
                f"a stop string must have 1 to {limits.MAX_STOP_LENGTH} characters, not {len(stop)}"
            )


def _check_stops(params: SamplingParams) -> None:
    check_stop_strings(params.stop_strings)
    _check_count("stop_token_ids", params.stop_token_ids or (), limits.MAX_STOP_TOKEN_IDS)


def _check_logit_bias(biases: dict[str, float]) -> None:
    _check_count("logit_bias", biases, limits.MAX_LOGIT_BIAS_ENTRIES)
    most = limits.MAX_LOGIT_BIAS
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) <= _MAX_ID_DIGITS):
            raise InvalidRequest(f"the keys of logit_bias must be token ids, not {key[:20]!r}")
        if not -most <= bias <= most:
            raise InvalidRequest(f"logit_bias must be from {-most:g} to {most:g}, not {bias}")


def _check_count(name: str, entries: Collection[object], limit: int) -> None:
    if len(entries) > limit:
        raise InvalidRequest(f"{name} has {len(entries)} entries; the limit is {limit}")


def _check_in_vocabulary(name: str, ids: Collection[int], size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < size:
            raise InvalidRequest(
                f"{name} has token id {token}, outside the vocabulary (0 to {size - 1})"
            )
