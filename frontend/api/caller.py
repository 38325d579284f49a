"""Who makes a request, and what of it has been ignored."""

import secrets
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from tokenloom import ClusterStatus, InvalidRequest, ModelInfo, RouterClient
from tokenloom.frontend.api.store import Store
from tokenloom.protocol import limits
from tokenloom.protocol.rules import CREDENTIAL_PREFIX


def new_request_id() -> str:
    """Makes an id for a request that came without one."""
    return secrets.token_hex(8)


@dataclass(slots=True)
class Caller:
    """One request's way to the cluster, its id and its tenant, and the rules that it is read by."""

    client: RouterClient
    request_id: str
    tenant: str = ""  # as the router is told; it may stand for a key, so it is never logged
    store: Store | None = None  # None where nothing is kept between requests
    image_hosts: frozenset[str] = frozenset()  # from which its images may be fetched
    is_strict: bool = False
    is_llama_servers: bool = False  # where llama-server and OpenAI differ, it expects the former
    ignored: dict[str, None] = field(default_factory=dict)  # each fit for a header and a log
    owner: str = ""  # its tenant's name

    async def describe(self, model: str | None) -> ModelInfo:
        """Describes one of the models that its tenant may use."""
        return await self.client.describe(model, **self._viewer)

    async def status(self) -> ClusterStatus:
        """Returns what its tenant may see of the cluster."""
        return await self.client.status(**self._viewer)

    @property
    def _viewer(self) -> dict[str, Any]:
        """Only a tenant's key narrows the view. A host's own client may not take the argument."""
        is_tenants = self.tenant.startswith(CREDENTIAL_PREFIX) and self.tenant != CREDENTIAL_PREFIX
        return {"tenant": self.tenant} if is_tenants else {}

    def ignore(self, name: object, what: str = "unknown field") -> None:
        """Notes a part of the request that has no effect, or refuses it if the server is strict."""
        name = quote(str(name)[: limits.MAX_IGNORED_LENGTH], safe="", errors="replace")
        if self.is_strict:
            raise InvalidRequest(f"the request is not valid: {what} `{name}`; leave it out")
        if len(self.ignored) < limits.MAX_IGNORED_FIELDS:
            self.ignored[name] = None
