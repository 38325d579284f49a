"""What a router takes from a cluster file: the models' names, the tenants and the keys."""

import hashlib

from msgspec import Struct

from tokenloom.protocol import limits

CREDENTIAL_PREFIX = "auth:"
ANONYMOUS = "anonymous"  # the tenant of the cluster's own calls, unless they name another
TENANT_NAME_PATTERN = rf"(?a)^[\w.-]{{1,{limits.MAX_REQUEST_ID_LENGTH}}}\Z"


class ModelRule(Struct, frozen=True):
    """A model that is served whether or not it has a worker now."""

    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # their names
    is_on_demand: bool = False
    load_seconds: float = limits.LOAD_SECONDS


class TenantRule(Struct, frozen=True):
    """Who a tenant is, and what it may do. None is no limit."""

    keys: tuple[str, ...] = ()  # as credentials
    client_keys: tuple[str, ...] = ()  # public
    weight: float = 1.0
    tokens_per_minute: int | None = None
    max_open_requests: int | None = None
    models: tuple[str, ...] | None = None
    operator: bool = False
    share_cache: bool = False


class Rules(Struct, frozen=True):
    """All that a reload can change in a router. It holds no secret in the clear."""

    models: dict[str, ModelRule] = {}
    tenants: dict[str, TenantRule] = {}
    clients: tuple[str, ...] | None = None  # the public keys in the cluster's key, if there is one
    api_keys: tuple[str, ...] = ()  # as credentials; each is an operator, with no limits


def credential(api_key: bytes) -> str:
    """Returns what stands for an API key inside the cluster, in the place of a tenant's name."""
    return credential_of_hash(hashlib.sha256(api_key).hexdigest())


def credential_of_hash(sha256: str) -> str:
    """Returns the credential of the API key that has this hash, in hexadecimal."""
    return (CREDENTIAL_PREFIX + sha256.lower())[: limits.MAX_REQUEST_ID_LENGTH]


def unnamed_tenant(its_credential: str) -> str:
    """Returns the name of the tenant of an --api-key, which is the same on every frontend."""
    return f"key-{its_credential.removeprefix(CREDENTIAL_PREFIX)[:16]}"
