"""A request's options, each declared once with its type, its range and its default.

The client, the HTTP bodies, the router and the worker all take their options from here, and
`engine/adapter.py` carries any new one over the wire.
"""

import difflib
import functools
import re
from collections.abc import Mapping, Sized
from typing import Annotated, Any, Self, get_args

import msgspec
from msgspec import Meta, Struct, structs

from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest

MAX_DRY_BREAKERS = 64
MAX_DRY_BREAKER_LENGTH = 256
MAX_DRY_BREAKER_BYTES = 1024  # of them all, since the worker tokenizes the rest from each byte
GREEDY_BELOW = 1e-6  # a temperature
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_BREAKER_BYTES = 40  # llama.cpp ignores the rest of a longer one
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")

_Count = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Grammar = Annotated[str, Meta(max_length=limits.MAX_GRAMMAR_LENGTH)]
_Marker = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
_StopStrings = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]],
    Meta(
        max_length=limits.MAX_STOP_STRINGS,
        description=f"at most {limits.MAX_STOP_STRINGS} stop strings, each of 1 to "
        f"{limits.MAX_STOP_LENGTH} characters",
    ),
]
_Breakers = Annotated[
    list[Annotated[str, Meta(max_length=MAX_DRY_BREAKER_LENGTH)]],
    Meta(
        max_length=MAX_DRY_BREAKERS,
        description=f"at most {MAX_DRY_BREAKERS} strings, each of up to "
        f"{MAX_DRY_BREAKER_LENGTH} characters",
    ),
]
_LogitBias = Annotated[
    dict[
        Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")],
        Annotated[float, Meta(ge=-limits.MAX_LOGIT_BIAS, le=limits.MAX_LOGIT_BIAS)],
    ],
    Meta(
        max_length=limits.MAX_LOGIT_BIAS_ENTRIES,
        description=f"at most {limits.MAX_LOGIT_BIAS_ENTRIES:,} token ids, each with a bias from "
        f"{-limits.MAX_LOGIT_BIAS:g} to {limits.MAX_LOGIT_BIAS:g}",
    ),
]
_Adapters = Annotated[
    dict[
        Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)],
        Annotated[float, Meta(ge=-limits.MAX_ADAPTER_SCALE, le=limits.MAX_ADAPTER_SCALE)],
    ],
    Meta(
        max_length=limits.MAX_ADAPTERS,
        description=f"at most {limits.MAX_ADAPTERS} adapters, each with a scale from "
        f"{-limits.MAX_ADAPTER_SCALE:g} to {limits.MAX_ADAPTER_SCALE:g}",
    ),
]
_Label = Annotated[
    str,
    Meta(
        pattern=rf"(?a)^[\w.:-]{{0,{limits.MAX_REQUEST_ID_LENGTH}}}\Z",
        description=f"up to {limits.MAX_REQUEST_ID_LENGTH} letters, digits and _.:-",
    ),
]


class _Checked(Struct, frozen=True, kw_only=True):
    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Checks options that come from outside. Raises `InvalidRequest`, naming the option."""
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(_explain(cls, values, str(error))) from None

    def given(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        rows = zip(
            self.__struct_fields__, structs.astuple(self), _defaults(type(self)), strict=True
        )
        return {name: value for name, value, default in rows if value != default}


class CallOptions(_Checked, frozen=True, kw_only=True):
    """The options that tell the router whose call this is, for which model, and how urgent."""

    model: str = ""  # empty for the only one
    request_id: _Label = ""  # for the logs
    tenant: _Label = ""  # empty for the connection itself
    priority: Annotated[int, Meta(ge=-limits.MAX_PRIORITY, le=limits.MAX_PRIORITY)] = 0
    deadline: Annotated[float, Meta(gt=0)] | None = None  # in seconds from now


class GenerationOptions(_Checked, frozen=True, kw_only=True):
    """The options that shape an answer. docs/client.md says what each one does."""

    max_new_tokens: _Count | None = None
    min_new_tokens: _Count = 0
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    stop: _StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] | None = None
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    thinking_budget: _Count | None = None
    thinking_markers: tuple[_Marker, _Marker] | None = None
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)] | None = None
    cache_prompt: bool = True
    lora: _Adapters | None = None  # by name or number; from a router to a worker, by digest

    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=limits.MAX_TEMPERATURE)] = 1.0
    top_k: int = -1
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    repeat_last_n: _Count | None = None
    logit_bias: _LogitBias | None = None
    top_n_sigma: Annotated[float, Meta(ge=-100, le=100)] = -1.0
    xtc_probability: Annotated[float, Meta(ge=0, le=1)] = 0.0
    xtc_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.1
    dynatemp_range: Annotated[float, Meta(ge=0, le=limits.MAX_TEMPERATURE)] = 0.0
    dynatemp_exponent: Annotated[float, Meta(ge=0, le=100)] = 1.0
    dry_multiplier: Annotated[float, Meta(ge=0, le=100)] = 0.0
    dry_base: Annotated[float, Meta(ge=1, le=100)] = 1.75
    dry_allowed_length: _Count = 2
    dry_penalty_last_n: _Count = 64
    dry_sequence_breakers: _Breakers | None = None

    json_schema: _Grammar | None = None
    regex: _Grammar | None = None
    ebnf: _Grammar | None = None
    structural_tag: _Grammar | None = None

    return_logprob: bool = False
    logprobs: _TopLogprobs | None = None
    top_logprobs_num: _TopLogprobs = 0
    logprob_start_len: int = -1
    post_sampling_probs: bool = False

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Checks each option, and then that they go together. Raises `InvalidRequest`."""
        options = super().read(values)
        options._check_together()
        return options

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always taken, of those that the other samplers leave."""
        return self.temperature + self.dynatemp_range < GREEDY_BELOW or self.top_k == 1

    @property
    def dry_breakers(self) -> frozenset[bytes]:
        """DRY's sequence breakers, as far as they count."""
        given = self.dry_sequence_breakers
        texts = _DEFAULT_BREAKERS if given is None else given
        return frozenset(text.encode(errors="replace")[:_BREAKER_BYTES] for text in texts if text)

    @property
    def grammars(self) -> dict[str, str]:
        """The grammar options that are set, by name. A valid request has at most one."""
        return {name: text for name in _GRAMMARS if (text := getattr(self, name)) is not None}

    @property
    def top_logprobs(self) -> int | None:
        """How many likeliest tokens go with each logprob, or None if no option wants logprobs."""
        top = max(self.top_logprobs_num, self.logprobs or 0)
        is_wanted = self.return_logprob or self.logprob_start_len >= 0 or self.logprobs is not None
        return top if top or is_wanted else None

    def _check_together(self) -> None:
        if self.top_k != -1 and self.top_k < 1:
            raise InvalidRequest(f"top_k must be at least 1, or -1 for off, not {self.top_k}")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise InvalidRequest(
                f"min_new_tokens must be at most max_new_tokens, not {self.min_new_tokens}"
            )
        size = sum(map(len, self.dry_breakers)) if self.dry_sequence_breakers else 0
        if size > MAX_DRY_BREAKER_BYTES:
            raise InvalidRequest(
                f"dry_sequence_breakers take {size:,} bytes and the limit is "
                f"{MAX_DRY_BREAKER_BYTES:,}; give fewer or shorter ones"
            )
        names = list(self.grammars)
        if len(names) > 1:
            raise InvalidRequest(f"give one grammar, not {' and '.join(names)}")
        if names and self.thinking_budget is not None:
            raise InvalidRequest(
                f"thinking_budget could break the output of {names[0]}; leave one of them out"
            )


class EmbeddingOptions(_Checked, frozen=True, kw_only=True):
    """The options of a call that embeds or reranks. docs/embeddings.md says what each one does."""

    truncate: bool | Annotated[int, Meta(ge=1)] = False
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | Annotated[int, Meta(ge=0, le=16)] = True  # a number chooses the norm


OPTION_NAMES = frozenset(CallOptions.__struct_fields__ + GenerationOptions.__struct_fields__)


def check_names(given: Mapping[str, Any], known: frozenset[str]) -> None:
    """Refuses an option that does not exist, and suggests the nearest that does."""
    for name in given.keys() - known:
        close = difflib.get_close_matches(name, sorted(known), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InvalidRequest(f"there is no option {name}{hint}")


@functools.cache
def _defaults(kind: type[_Checked]) -> tuple[Any, ...]:
    return structs.astuple(kind())


def _explain(kind: type[_Checked], values: Mapping[str, Any], error: str) -> str:
    """Puts msgspec's error in the terms of the option's declaration."""
    name = re.findall(r"`\$\.(\w+)", error)[-1]
    value, declared = values[name], kind.__annotations__[name]
    parts = (part for each in (declared, *get_args(declared)) for part in get_args(each))
    meta = next((part for part in parts if isinstance(part, Meta)), None)
    if meta is None or not error.startswith("Expected") or ", got `" in error:
        return f"{name} has the wrong type: {error.partition(' - at ')[0]}"
    if meta.description:
        return f"{name} must be {meta.description}"
    if isinstance(value, Sized):
        unit = "characters" if isinstance(value, str) else "entries"
        return f"{name} has {len(value):,} {unit}; the limit is {meta.max_length:,}"
    if meta.gt is not None:
        bounds = f"above {meta.gt:g}" + ("" if meta.le is None else f" and at most {meta.le:g}")
    else:
        bounds = f"at least {meta.ge:g}" if meta.le is None else f"from {meta.ge:g} to {meta.le:g}"
    shown = float(value) if "`float`" in error else value
    return f"{name} must be {bounds}, not {shown}"
