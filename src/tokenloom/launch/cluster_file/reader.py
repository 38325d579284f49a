"""Reading a cluster file. A flag beats a model's table, and that beats the top of the file."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.launch.cluster_file.contents import ClusterFile, LaunchKeys, ModelEntry, ModelKeys
from tokenloom.launch.cluster_file.paths import anchored
from tokenloom.launch.cluster_file.tables import (
    Mistake,
    in_keys,
    read_table,
    spelled_out,
    types_of,
)
from tokenloom.launch.cluster_file.tenants import TenantKeys, credentials, read_tenants
from tokenloom.launch.roles import check_split
from tokenloom.protocol import limits
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.rules import ModelRule, Rules
from tokenloom.protocol.transport.keys import load_cluster_key
from tokenloom.router.config import RouterConfig
from tokenloom.runtime.flags import comma_separated
from tokenloom.runtime.logs import LogConfig
from tokenloom.worker.config import WorkerConfig

VERSION = 1

_OF_A_MODEL = types_of(ModelKeys, WorkerConfig)
_OF_THE_CLUSTER = types_of(LaunchKeys, RouterConfig, FrontendConfig, LogConfig)
_SECTIONS = {"version": int, "models": dict, "tenants": dict}
_AT_THE_TOP = _OF_THE_CLUSTER | _OF_A_MODEL | _SECTIONS
_ELSEWHERE = dict.fromkeys(types_of(TenantKeys), "under [tenants.NAME]") | dict.fromkeys(
    _AT_THE_TOP, "at the top of the file, above every [table]"
)
_OF_ONE_MODEL = ("name", "alias")

_Settings = TypeVar("_Settings")


def read_cluster_file(path: Path, given: Mapping[str, Any] | None = None) -> ClusterFile:
    """Reads and checks a cluster file, without opening any model. Raises `StartupError`.

    `given` has the values of the flags and variables that override it, by their keys.
    """
    try:
        return _read(path.absolute(), given or {})
    except Mistake as mistake:
        raise StartupError(f"{path}: {mistake}") from None


def _read(path: Path, given: Mapping[str, Any]) -> ClusterFile:
    top = spelled_out(_parse(path), "", _AT_THE_TOP)
    if (version := top.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        problem = f"it has version {str(version)[:20]}, and this release reads version {VERSION}"
        raise Mistake("", f"{problem}; upgrade tokenloom")
    tables, tenants = (_named_tables(top.pop(name, {}), name) for name in ("models", "tenants"))
    if isinstance(top.get("source"), dict | list):
        raise Mistake("", "there is no table [model]; the nearest is [models.NAME]")
    top = anchored(read_table(top, "", _AT_THE_TOP, _ELSEWHERE), path.parent)
    models = _read_models(tables, top, given, path.parent)
    values = top | dict(given)
    api_keys = credentials(comma_separated(*values.get("api_key", ())), "api_key")
    if values.pop("api_key", ()) and not api_keys:
        raise Mistake("", "api_key is empty; give a key, or leave it out")
    launch = _make(LaunchKeys, values)
    key = load_cluster_key(launch.key)
    rules = Rules(
        {name: entry.rule for name, entry in models.items()},
        read_tenants(tenants, [*tables, *models] if tables else (), api_keys),
        key.clients if key else None,
        api_keys,
    )
    return ClusterFile(
        path=path,
        models=models,
        rules=rules,
        launch=launch,
        key=key,
        router=_make(RouterConfig, values),
        frontend=_make(FrontendConfig, values),
        logs=_make(LogConfig, values),
    )


def _parse(path: Path) -> dict[str, Any]:
    text = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.MAX_CLUSTER_FILE_BYTES + 1)
        if len(text) > limits.MAX_CLUSTER_FILE_BYTES:
            raise Mistake("", f"it is over the limit of {limits.MAX_CLUSTER_FILE_BYTES:,} bytes")
        return tomllib.loads(text)
    except OSError as error:
        raise Mistake("", f"cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise Mistake("", "it is not in UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise Mistake("", f"it is not TOML: {error}; {_advice(text, str(error))}") from None


def _advice(text: str, error: str) -> str:
    """Names the character at an error if it comes of pasting. The line itself may hold a key."""
    place = re.search(r"line (\d+), column (\d+)", error)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found == "`" or not found.isascii():
        return f"remove the {unicodedata.name(found, 'character').lower()} there, or retype it"
    return "text goes in double quotes, and a path with backslashes in single ones"


def _named_tables(section: object, name: str) -> dict[str, Any]:
    if not (isinstance(section, dict) and all(isinstance(e, dict) for e in section.values())):
        raise Mistake("", f"each of the {name} needs a table of its own, such as [{name}.NAME]")
    return section


def _read_models(
    tables: Mapping[str, Any], top: Mapping[str, Any], given: Mapping[str, Any], folder: Path
) -> dict[str, ModelEntry]:
    if len(tables) > limits.MAX_MODELS:
        raise Mistake("", f"there may be at most {limits.MAX_MODELS} models")
    own = {name: _read_model_table(name, table, folder) for name, table in tables.items()}
    shared = {**top, **given}
    if "source" in given or ("source" in top and not own):  # one model, as without a file
        aliases = [each for each in comma_separated(*shared.get("alias", ())) if each != "*"]
        plain = Path(shared["source"]).name.removesuffix(".gguf")
        own = {shared.get("name") or min(aliases, default=plain): {}}
    elif len(own) > 1 and (names := [each for each in _OF_ONE_MODEL if each in shared]):
        fix = "give it under one, and not at the top, as a flag or as a variable"
        raise Mistake("", f"{names[0]} cannot be the same for all models; {fix}")
    entries = [_entry(name, {"name": name, **top, **table, **given}) for name, table in own.items()]
    _check_names(entries)
    return {entry.name: entry for entry in entries}


def _read_model_table(name: str, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    where = f"[models.{name[:80]}]"
    values = spelled_out(table, where, _OF_A_MODEL)
    for key in values.keys() - _AT_THE_TOP.keys():
        if isinstance(values[key], dict):
            raise Mistake(where, f'a name with a dot needs quotes, as in [models."{name}.{key}"]')
    return anchored(read_table(values, where, _OF_A_MODEL, _ELSEWHERE), folder)


def _entry(title: str, values: dict[str, Any]) -> ModelEntry:
    where, keys = f"[models.{title[:80]}]", _make(ModelKeys, values)
    if not (keys.source and values["name"]):
        raise Mistake(where, "it needs a name, and a source: a GGUF file, a folder or a repo")
    try:
        worker = _make(WorkerConfig, values)
        check_split(worker, keys.workers, keys.prefill_workers)
    except StartupError as error:
        raise Mistake(where, in_keys(error)) from None
    adapters = tuple(each.name for each in worker.adapters)
    rule = ModelRule(worker.aliases, adapters, keys.load == "on-demand", keys.load_seconds)
    return ModelEntry(values["name"], keys, replace(worker, alias=()), rule)


def _check_names(entries: list[ModelEntry]) -> None:
    owners: dict[str, ModelEntry] = {}
    for entry in entries:
        for name in (entry.name, *entry.rule.aliases, *entry.rule.adapters):
            if (other := owners.setdefault(name, entry)) is not entry:
                problem = f"[models.{other.name}] answers to {name!r} too; rename one"
                raise Mistake(f"[models.{entry.name}]", problem)


def _make(settings: type[_Settings], values: Mapping[str, Any]) -> _Settings:
    names = (field.name for field in fields(settings))  # type: ignore[arg-type]
    return settings(**{name: values[name] for name in names if name in values})
