"""One table of a cluster file, read into the fields of settings. Errors name the key."""

import difflib
import functools
import json
import re
import typing
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenloom.protocol.errors import StartupError

_SYNONYMS = {"aliases": "alias", "model": "source", "api_keys": "api_key"}
_SECRETS = ("api_key", "keys")
_LISTS_WITH_COMMAS = ("device", "rpc", "tensor_split", "router")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


class Mistake(StartupError):
    """Something is wrong with a table. The message begins with where that is."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}" if where else problem)


@functools.cache
def types_of(*settings: type) -> dict[str, Any]:
    """Returns the type of each field of these classes."""
    hints = (typing.get_type_hints(each, include_extras=True) for each in settings)
    return {name: hint for each in hints for name, hint in each.items()}


def spelled_out(table: Mapping[str, Any], where: str, known: Collection[str]) -> dict[str, Any]:
    """Returns a table with its keys as fields spell them, whatever their case and dashes."""
    values: dict[str, Any] = {}
    for written, value in table.items():
        name = written.lower().lstrip("-").replace("-", "_")
        name = _SYNONYMS[name] if name not in known and _SYNONYMS.get(name) in known else name
        if name in values:
            raise Mistake(where, f"{name} is given twice; keep one")
        values[name] = value
    return values


def read_table(
    table: Mapping[str, Any], where: str, types: Mapping[str, Any], elsewhere: Mapping[str, str]
) -> dict[str, Any]:
    """Converts each value of a table that has been `spelled_out`. Raises `Mistake`.

    `elsewhere` says where each key belongs that is right in another table.
    """
    for name in table.keys() - types.keys():
        if name in elsewhere:
            raise Mistake(where, f"{name} does not belong here; put it {elsewhere[name]}")
        synonyms = (each for each, own in _SYNONYMS.items() if own in types)
        raise Mistake(where, f"there is no key {name[:80]!r}; {nearest(name, [*types, *synonyms])}")
    return {name: _convert(where, name, value, types[name]) for name, value in table.items()}


def nearest(word: str, choices: Collection[str]) -> str:
    """Returns the advice for a misspelled word."""
    return f"the nearest is {difflib.get_close_matches(word[:80], choices, 1, cutoff=0)[0]}"


def in_keys(error: StartupError) -> str:
    """Returns a message about flags with the keys' spelling."""
    return re.sub(r"(?<!\S)--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), str(error))


def _convert(where: str, name: str, value: Any, hint: Any) -> Any:
    kinds = _kinds_in(hint)
    choices = [choice for each in kinds if _is(each, Literal) for choice in typing.get_args(each)]
    meant = _as_a_flag_has_it(name, value, kinds, choices)
    try:
        return msgspec.convert(meant, hint, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        wanted = _WORDS.get(kinds[0], "a path in quotes" if kinds[0] is Path else "a list of texts")
        if bound := re.search(r"([<>]=?) (\S+)", str(error)):
            words = {">": "above", ">=": "of at least", "<": "below", "<=": "of at most"}
            wanted += f" {words[bound[1]]} {float(bound[2]):g}"
        wanted = " or ".join(map(json.dumps, choices)) or wanted
        given = "" if name in _SECRETS else f", not {json.dumps(value, default=str)[:80]}"
        raise Mistake(where, f"{name} must be {wanted}{given}") from None


def _as_a_flag_has_it(name: str, value: Any, kinds: list[Any], choices: list[str]) -> Any:
    """Allows for the other ways in which people write a value."""
    if choices and isinstance(value, bool):
        return "on" if value else "off"
    if choices and isinstance(value, str):
        spellings = {each.replace("_", "-"): each for each in choices}
        return spellings.get(re.sub("[_ ]", "-", value.strip().lower()), value)
    if name == "chat_template_kwargs" and isinstance(value, dict):
        with suppress(TypeError):
            return json.dumps(value)
    if name == "lora" and isinstance(value, dict):
        return [f"{adapter}={file}" for adapter, file in value.items()]
    if name in _LISTS_WITH_COMMAS and isinstance(value, list):
        return ",".join(map(str, value))
    return [value] if isinstance(value, str) and _is(kinds[0], tuple) else value


def _kinds_in(hint: Any) -> list[Any]:
    """Returns the members of a union, without None and without their constraints."""
    if _is(hint, typing.Annotated):
        return _kinds_in(typing.get_args(hint)[0])
    if type(None) in typing.get_args(hint):
        members = (each for each in typing.get_args(hint) if each is not type(None))
        return [kind for each in members for kind in _kinds_in(each)]
    return [hint]


def _is(hint: Any, origin: object) -> bool:
    return typing.get_origin(hint) is origin


def _path(kind: type, value: object) -> object:
    if not isinstance(value, str) or "\0" in value:
        raise TypeError
    return kind(value)
