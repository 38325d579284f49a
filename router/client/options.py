"""From a caller's arguments to a message for the router."""

import difflib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import msgspec

from tokenloom.protocol.client_wire import (
    ChatPrompt,
    Generate,
    Prompt,
    TextPrompt,
    Tokenize,
    TokenPrompt,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.reports import SALT_PARAMETER
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.validation import check_call, check_size

PromptInput = str | Sequence[int] | Sequence[Mapping[str, Any]]

_REQUEST_FIELDS = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "priority",
    "deadline",
    "model",
    "request_id",
)
_FIELD_TYPES = {SALT_PARAMETER: str} | {
    field.name: field.type
    for struct in (SamplingParams, Generate)
    for field in msgspec.structs.fields(struct)
}


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. None means the default."""

    model: str | None
    request_id: str | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    no_stop_trim: bool | None
    skip_special_tokens: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    n: int | None
    stream_interval: int | None
    thinking_budget: int | None
    return_logprob: bool | None
    top_logprobs_num: int | None
    logprobs: int | None
    logprob_start_len: int | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    structural_tag: str | Mapping[str, Any] | None
    cache_salt: str | None
    priority: int | None
    deadline: float | None


class PromptOptions(TypedDict, total=False):
    """The keyword arguments of `tokenize`."""

    model: str | None
    tools: Sequence[Mapping[str, Any]] | None
    template_args: Mapping[str, Any] | None


def encode_generate(
    call_id: int, prompt: PromptInput, options: Mapping[str, Any], stream: bool
) -> tuple[Generate, bytes]:
    with _as_invalid_request():
        values = _checked(options)
        fields = {name: values.pop(name) for name in _REQUEST_FIELDS if name in values}
        if SALT_PARAMETER in values:
            values["custom_params"] = {SALT_PARAMETER: values.pop(SALT_PARAMETER)}
        sampling = SamplingParams(**values)
        message = Generate(call_id, _prompt(prompt), sampling, stream, **fields)
        payload = encode(message)
    check_call(message, len(payload))
    return message, payload


def encode_tokenize(
    call_id: int, prompt: PromptInput, options: Mapping[str, Any]
) -> tuple[Tokenize, bytes]:
    if unknown := options.keys() - PromptOptions.__annotations__.keys():
        raise InvalidRequest(f"tokenize has no option {min(unknown)}")
    with _as_invalid_request():
        converted = _prompt(prompt)
        extras = {name: options.get(name) for name in ("tools", "template_args")}
        if isinstance(converted, ChatPrompt):
            given = ["ChatPrompt", converted.messages, *msgspec.to_builtins(extras).values()]
            converted = msgspec.convert(given, ChatPrompt)
        elif any(extras.values()):
            raise InvalidRequest("tools and template_args go with chat messages only")
        message = Tokenize(call_id, converted, msgspec.convert(options.get("model") or "", str))
        payload = encode(message)
    check_size(len(payload))
    return message, payload


@contextmanager
def _as_invalid_request() -> Iterator[None]:
    try:
        yield
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be sent: {error}") from None


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            close = difflib.get_close_matches(name, list(Options.__annotations__), n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidRequest(f"there is no option {name}{hint}")
        if value is None:
            continue
        if name == "logit_bias" and isinstance(value, Mapping):
            value = {str(token): bias for token, bias in value.items()}
        elif name in ("json_schema", "structural_tag") and isinstance(value, Mapping):
            value = json.dumps(value)
        try:
            plain = msgspec.to_builtins(value, enc_hook=_from_numpy)
            values[name] = msgspec.convert(plain, _FIELD_TYPES[name])
        except (msgspec.ValidationError, TypeError) as error:
            raise InvalidRequest(f"{name} has the wrong type: {error}") from None
    return values


def _from_numpy(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be sent")


def _prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return TextPrompt(prompt)
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
        items = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            return ChatPrompt([dict(item) for item in items])
        if all(hasattr(item, "__index__") for item in items):
            return TokenPrompt([operator.index(item) for item in items])
    raise InvalidRequest("a prompt is a string, a list of token ids or a list of chat messages")
