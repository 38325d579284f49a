"""From a caller's arguments to a message for the router."""

import json
import operator
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

import msgspec

from tokenloom.protocol.client_wire import (
    Chat,
    ChatPrompt,
    Generate,
    InfillPrompt,
    Prompt,
    TextPrompt,
    Tokenize,
    TokenPrompt,
)
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.fitting import shortened
from tokenloom.protocol.images import take_images
from tokenloom.protocol.model_info import ModelInfo, vocabulary_of
from tokenloom.protocol.options import OPTION_NAMES, CallOptions, GenerationOptions, check_names
from tokenloom.protocol.sampling_defaults import SAMPLING_KEYS
from tokenloom.router.chat.tools import make_chat
from tokenloom.router.client.schemas import json_schema_of

Messages = Sequence[Mapping[str, Any]]
PromptInput = str | Sequence[int] | Messages | InfillPrompt


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`, for type checkers. None is the default.

    What is accepted when the program runs is declared in `protocol/options.py`.
    """

    model: str | ModelInfo | None
    request_id: str | None
    tenant: str | None
    priority: int | None
    deadline: float | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    no_stop_trim: bool | None
    skip_special_tokens: bool | None
    stream_interval: int | None
    thinking_budget: int | None
    thinking_markers: tuple[str, str] | None
    cache_salt: str | None
    cache_prompt: bool | None
    lora: str | Mapping[str, float] | Mapping[int, float] | None
    model_defaults: bool | None
    fit_to_context: bool | None
    return_progress: bool | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    typical_p: float | None
    top_p: float | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    structural_tag: str | Mapping[str, Any] | None
    return_logprob: bool | None
    logprobs: int | None
    top_logprobs_num: int | None
    logprob_start_len: int | None
    post_sampling_probs: bool | None


class ChatOptions(Options, total=False):
    """The keyword arguments of `chat` and `stream_chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool | None


class PromptOptions(TypedDict, total=False):
    """The keyword arguments of `tokenize`."""

    model: str | None
    tenant: str | None
    tools: Sequence[Mapping[str, Any]] | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool | None
    parse_special: bool | None


_LONGEST_ANSWER = 2**31 - 1  # beyond any context, and within what the wire carries
_OWN = ("model_defaults", "fit_to_context", "return_progress")  # that no worker is sent
_NAMES = OPTION_NAMES.union(_OWN)
_CHAT_NAMES = frozenset(ChatOptions.__annotations__.keys() - Options.__annotations__.keys())


def make_generate(prompt: PromptInput, options: Mapping[str, Any], stream: bool) -> Generate:
    """Makes the message for `generate` or `stream`. It gets its call id when it is sent."""
    check_names(options, _NAMES)
    with _as_invalid_request():
        return _generate(*_prompt(prompt), options, stream)


def make_chat_call(
    messages: Messages, schema: Any, options: Mapping[str, Any], stream: bool
) -> Generate:
    """Makes the message for `chat` or `stream_chat`."""
    check_names(options, _NAMES | _CHAT_NAMES)
    own = {name: value for name in _CHAT_NAMES if (value := options.get(name)) is not None}
    others = {name: value for name, value in options.items() if name not in _CHAT_NAMES}
    if schema is not None:
        if others.get("json_schema") is not None:
            raise InvalidRequest("give schema or json_schema, not both")
        others["json_schema"] = json_schema_of(schema)
    with _as_invalid_request():
        if effort := own.get("reasoning_effort"):
            thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            own["template_args"] = {**thinking, **own.get("template_args", {})}
        prompt, images = _prompt(messages)
        if not isinstance(prompt, ChatPrompt):
            raise InvalidRequest("a chat is a list of one message or more, each with its role")
        several = msgspec.convert(own.get("parallel_tool_calls", True), bool)
        chat = make_chat(_with_tools(prompt, own), own.get("tool_choice", "auto"), several)
        return _generate(chat, images, others, stream)


def make_tokenize(prompt: PromptInput, options: Mapping[str, Any]) -> Tokenize:
    """Makes the message for `tokenize`."""
    check_names(options, frozenset(PromptOptions.__annotations__))
    with _as_invalid_request():
        converted, images = _prompt(prompt)
        if isinstance(converted, ChatPrompt):
            converted = _with_tools(converted, options)
        elif options.get("tools") or options.get("template_args"):
            raise InvalidRequest("tools and template_args go with chat messages only")
        elif options.get("continue_final_message"):
            raise InvalidRequest("continue_final_message goes with chat messages only")
        if isinstance(converted, TextPrompt):
            converted.parse_special = _switch("parse_special", options.get("parse_special"), True)
        elif options.get("parse_special") is not None:
            raise InvalidRequest("parse_special goes with a text prompt only")
    call = CallOptions.read({name: options.get(name) or "" for name in ("model", "tenant")})
    return Tokenize(0, converted, call.model, call.tenant, images)


def encode_call(message: object) -> bytes:
    """Encodes a call, and raises `InvalidRequest` for a value that msgpack cannot carry."""
    with _as_invalid_request():
        return encode(message)


@contextmanager
def _as_invalid_request() -> Iterator[None]:
    try:
        yield
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be sent: {error}") from None


def _generate(
    prompt: Prompt | Chat, images: tuple[bytes, ...], options: Mapping[str, Any], stream: bool
) -> Generate:
    values = {name: value for name, value in options.items() if value is not None}
    vocabulary = ""
    if isinstance(model := values.get("model"), ModelInfo):
        values["model"], vocabulary = model.name, vocabulary_of(model.fingerprint)
    values = {name: _plain(name, value) for name, value in values.items()}
    call = {name: values.pop(name) for name in CallOptions.__struct_fields__ if name in values}
    takes_defaults, fits, wants_progress = (_switch(name, values.pop(name, None)) for name in _OWN)
    left = tuple(name for name in SAMPLING_KEYS if takes_defaults and name not in values)
    checked = GenerationOptions.read(values)
    return Generate.of(
        0,
        prompt,
        CallOptions.read(call),
        shortened(checked, _LONGEST_ANSWER) if fits else checked,
        stream=stream,
        vocabulary=vocabulary,
        left_to_model=left,
        fit_to_context=fits,
        return_progress=wants_progress and stream,
        images=images,
    )


def _switch(name: str, value: Any, default: bool = False) -> bool:
    if not isinstance(value, bool | None):
        raise InvalidRequest(f"{name} must be true or false, not of type {type(value).__name__}")
    return default if value is None else value


def _plain(name: str, value: Any) -> Any:
    """Puts the convenient forms of an option, and NumPy's values, in the form that is declared."""
    if name == "stop" and isinstance(value, str):
        return [value]
    if name in ("json_schema", "structural_tag") and isinstance(value, Mapping):
        return json.dumps(value)
    if name == "lora" and isinstance(value, str):
        return {value: 1.0}
    if name in ("logit_bias", "lora") and isinstance(value, Mapping):
        value = {str(key): number for key, number in value.items()}
    try:
        return msgspec.to_builtins(value, enc_hook=_from_numpy)
    except TypeError as error:
        raise InvalidRequest(f"{name} has the wrong type: {error}") from None


def _from_numpy(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be sent")


def _prompt(prompt: Any) -> tuple[Prompt, tuple[bytes, ...]]:
    """Returns a prompt as the wire has it, and the files of its images."""
    if isinstance(prompt, str):
        return TextPrompt(prompt), ()
    if isinstance(prompt, InfillPrompt):  # making one checks no types
        return msgspec.convert(msgspec.to_builtins(prompt), InfillPrompt), ()
    if isinstance(prompt, array) and prompt.typecode == "i":
        return TokenPrompt(prompt.tolist()), ()
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
        items = list(prompt)
        if items and all(issubclass(kind, Mapping) for kind in set(map(type, items))):
            messages, images = take_images(items)
            return ChatPrompt(messages, reads_any_format=True), tuple(images)
        if all(hasattr(item, "__index__") for item in items):
            return TokenPrompt([operator.index(item) for item in items]), ()
    raise InvalidRequest("a prompt is a string, a list of token ids or a list of chat messages")


def _with_tools(prompt: ChatPrompt, options: Mapping[str, Any]) -> ChatPrompt:
    extras = msgspec.to_builtins([options.get("tools"), options.get("template_args")])
    continues = _switch("continue_final_message", options.get("continue_final_message"))
    return msgspec.convert(["ChatPrompt", prompt.messages, *extras, True, continues], ChatPrompt)
