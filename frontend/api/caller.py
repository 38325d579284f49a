"""Who makes a request, and what of it has been ignored."""

import secrets
from dataclasses import dataclass, field
from urllib.parse import quote

from tokenloom import InvalidRequest, RouterClient
from tokenloom.frontend.api.store import Store
from tokenloom.protocol import limits


def new_request_id() -> str:
    """Makes an id for a request that came without one."""
    return secrets.token_hex(8)


@dataclass(slots=True)
class Caller:
    """One request's way to the cluster, its id and its tenant, and the rules that it is read by."""

    client: RouterClient
    request_id: str
    tenant: str = ""
    store: Store | None = None  # None where nothing is kept between requests
    image_hosts: frozenset[str] = frozenset()  # from which its images may be fetched
    is_strict: bool = False
    is_llama_servers: bool = False  # where llama-server and OpenAI differ, it expects the former
    ignored: dict[str, None] = field(default_factory=dict)  # each fit for a header and a log

    def ignore(self, name: object, what: str = "unknown field") -> None:
        """Notes a part of the request that has no effect, or refuses it if the server is strict."""
        name = quote(str(name)[: limits.MAX_IGNORED_LENGTH], safe="", errors="replace")
        if self.is_strict:
            raise InvalidRequest(f"the request is not valid: {what} `{name}`; leave it out")
        if len(self.ignored) < limits.MAX_IGNORED_FIELDS:
            self.ignored[name] = None
