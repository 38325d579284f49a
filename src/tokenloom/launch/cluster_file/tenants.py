"""The tenants of a cluster file. No message here quotes a key."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from tokenloom.launch.cluster_file.tables import Mistake, nearest, read_table, spelled_out, types_of
from tokenloom.protocol import limits
from tokenloom.protocol.rules import (
    ANONYMOUS,
    TENANT_NAME_PATTERN,
    TenantRule,
    credential,
    credential_of_hash,
)
from tokenloom.protocol.transport.keys import PUBLIC_KEY_PATTERN
from tokenloom.runtime.tenants import LEAST_WEIGHT, MOST_WEIGHT

_HASH_PREFIX = "sha256:"
_Limit = Annotated[int, Meta(ge=1, le=10**15)] | None


@dataclass(frozen=True)
class TenantKeys:
    """The keys of a tenant's table."""

    keys: tuple[str, ...]
    client_keys: tuple[str, ...]
    weight: Annotated[float, Meta(ge=LEAST_WEIGHT, le=MOST_WEIGHT)]
    tokens_per_minute: _Limit
    max_open_requests: _Limit
    models: tuple[str, ...]
    operator: bool
    share_cache: bool


def read_tenants(
    tables: Mapping[str, Any], models: Collection[str], api_keys: Collection[str]
) -> dict[str, TenantRule]:
    """Returns each tenant's rule. `api_keys` are the credentials that are taken already."""
    if len(tables) > limits.MAX_TENANTS:
        raise Mistake("", f"there may be at most {limits.MAX_TENANTS:,} tenants")
    tenants = {name: _read_tenant(name, table, models) for name, table in tables.items()}
    owners = dict.fromkeys(api_keys, "api_key")
    for name, rule in tenants.items():
        for key in {*rule.keys, *rule.client_keys}:
            if key in owners:
                raise Mistake(f"[tenants.{name}]", f"{owners[key]} has one of its keys too")
            owners[key] = f"[tenants.{name}]"
    return tenants


def credentials(keys: Collection[str], where: str) -> tuple[str, ...]:
    """Returns the credentials of API keys, each given as it is or as sha256:HASH."""
    return tuple(_credential(key.strip(), where) for key in keys)


def _credential(key: str, where: str) -> str:
    digest = key[len(_HASH_PREFIX) :].strip()
    is_hash = key.lower().startswith(_HASH_PREFIX)
    if is_hash and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise Mistake(where, f"a key after {_HASH_PREFIX} must be 64 hexadecimal digits")
    made = credential_of_hash(digest) if is_hash else credential(key.encode(errors="replace"))
    if made == credential(b"") or not key.isprintable():
        raise Mistake(where, "a key is empty or has a control character; make another")
    return made


def _read_tenant(name: str, table: dict[str, Any], models: Collection[str]) -> TenantRule:
    where, types = f"[tenants.{name[:80]}]", types_of(TenantKeys)
    if name == ANONYMOUS or not re.match(TENANT_NAME_PATTERN, name):
        raise Mistake(where, f"a name has up to 64 letters, digits and _.-, and is not {ANONYMOUS}")
    values = read_table(spelled_out(table, where, types), where, types, {})
    values["keys"] = credentials(values.get("keys", ()), where)
    if not all(re.match(PUBLIC_KEY_PATTERN, key) for key in values.get("client_keys", ())):
        raise Mistake(where, 'client_keys takes the 40 characters of "public" in each key file')
    for model in values.get("models", ()):
        if models and model not in models:
            problem = f"models has {model[:80]!r}, which is no model's own name"
            raise Mistake(where, f"{problem}; {nearest(model, models)}")
    return TenantRule(**values)
