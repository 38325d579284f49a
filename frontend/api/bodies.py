"""Request bodies. A field takes effect, is refused by name, or is named as ignored."""

import functools
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.options import OPTION_FIELDS, take_options
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest, one_line

Json = dict[str, Any]

_Body = TypeVar("_Body", bound=Struct)
_Value = TypeVar("_Value")

# These ask nothing of the answer, or only what a cluster does anyway.
_WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
        *("id_slot", "n_keep", "n_discard", "n_cache_reuse", "backend_sampling"),
        *("mirostat_tau", "mirostat_eta", "sse_ping_interval"),
    }
)
# What Python's objects take, for each of the marks that begin one.
_BYTES_PER_MARK = {b"{": 400, b"[": 130, b",": 64}


class Body(Struct, kw_only=True):
    """The fields of every request that generates."""

    options: Json  # the client's, gathered from the fields that it shares with us
    model: str = ""
    stream: bool = False
    timings_per_token: bool = False
    return_progress: bool = False


def parse_json(data: bytes | str) -> Any:
    """Parses JSON, and raises `InvalidRequest` if it is not valid."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"this is not valid JSON in UTF-8: {one_line(str(error))}") from None


def memory_when_parsed(data: bytes | bytearray) -> int:
    """Returns the most that a body takes while its request waits, with the copies that are made."""
    marks = sum(size * data.count(mark) for mark, size in _BYTES_PER_MARK.items())
    return len(data) * _bytes_per_character(data) + marks


def memory_of_images(data: bytes | bytearray) -> int:
    """Returns the part of `memory_when_parsed` that is for what only images may add to a body."""
    excess = len(data) - limits.MAX_HTTP_BODY_BYTES
    return excess * _bytes_per_character(data) if excess > 0 else 0


def _bytes_per_character(data: bytes | bytearray) -> int:
    # One wide character makes every character of its string take four bytes, and Python then
    # keeps its UTF-8 beside it.
    return 3 if data.isascii() and b"\\u" not in data else 7


@functools.cache
def fields_of(kind: type[Struct]) -> frozenset[str]:
    """Returns the fields that a body of this kind may have."""
    shared = OPTION_FIELDS if issubclass(kind, Body) else frozenset()
    return (_WITHOUT_EFFECT | shared).union(kind.__struct_fields__) - {"options"}


def read_body(given: Any, kind: type[_Body], caller: Caller) -> _Body:
    """Checks parsed JSON as a body of this kind. Null means the default, as it does for OpenAI."""
    if not isinstance(given, dict):
        raise InvalidRequest("the request must be a JSON object")
    fields, known = {}, fields_of(kind)
    for name, value in given.items():
        if value is None:
            continue
        if name in known:
            fields[name] = _without_point(value)
        elif len(caller.ignored) < limits.MAX_IGNORED_FIELDS:
            caller.ignore(name)
    if issubclass(kind, Body):
        fields["options"] = take_options(fields)
    return convert(fields, kind, "the request")


def convert(given: Any, kind: type[_Value], what: str) -> _Value:
    """Checks a value against a type, and raises `InvalidRequest` with `what` as its name."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{what} is not valid: {one_line(str(error))}") from None


def _without_point(value: Any) -> Any:
    """Makes a whole number an int. JSON has one kind of number, and pandas writes 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
