"""Who may use the API, by key and by the web site that a request comes from."""

import hmac
import time
from collections.abc import Collection
from typing import NamedTuple

from starlette.requests import Request

from tokenloom import RouterClient, RouterUnavailable, Unauthorized
from tokenloom.frontend.api.errors import ApiError
from tokenloom.protocol import limits
from tokenloom.protocol.rules import CREDENTIAL_PREFIX, credential, unnamed_tenant

_REMEMBERED_SECONDS = 5.0


class Identity(NamedTuple):
    """Whose a request is."""

    tenant: str = ""  # as the router is told; it may stand for a key, so it is never logged
    owner: str = ""  # the tenant's name; empty without API keys


class AccessCheck:
    """Lets in the frontend's own API keys and, if it has a `router` to ask, the tenants'.

    With `insecure`, it lets in everybody for as long as that router has no tenants.
    """

    def __init__(
        self,
        api_keys: Collection[str],
        origins: Collection[str],
        router: RouterClient | None = None,
        insecure: bool = False,
    ) -> None:
        self._keys = [key.encode() for key in api_keys]
        self._origins = origins
        self._router = router
        self._may_be_open = insecure and not api_keys
        self._known: dict[str, tuple[str, float]] = {}  # by credential: its owner, and until when

    async def check(self, request: Request, is_for_router: bool) -> Identity:
        """Returns whose a request is. Raises `TokenloomError`.

        The router checks the key of each call itself, so for a request that `is_for_router`, a
        recent answer will do.
        """
        headers = request.headers
        # A page of any site can make its visitor's browser post to a server on loopback.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_allowed = "*" in self._origins or headers.get("origin") in self._origins
        if is_foreign and request.method in ("POST", "DELETE") and not is_allowed:
            raise ApiError(403, "origin_not_allowed", "this site needs the server's --allow-origin")
        if not (self._keys or self._router):
            return Identity(CREDENTIAL_PREFIX)  # which a router with tenants refuses
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        sent = given.encode("latin-1")
        label = credential(sent)  # the key itself stays out of the cluster
        if any([hmac.compare_digest(sent, key) for key in self._keys]):  # noqa: C419
            return Identity(unnamed_tenant(label), unnamed_tenant(label))
        if not self._router:
            raise Unauthorized.of_api_key()
        owner, until = self._known.get(label, ("", 0))
        if not (is_for_router and time.monotonic() < until):
            owner = await self._ask(self._router, label)
        return Identity(label, owner)

    async def _ask(self, router: RouterClient, label: str) -> str:
        try:
            status = await router.status(tenant=label, brief=True)
        except RouterUnavailable:  # so that /metrics can say so
            if label in self._known:
                return self._known[label][0]
            # Its own message has addresses, and this caller may be anybody.
            raise ApiError(503, "unavailable", "no router answers; retry later") from None
        except Unauthorized:
            self._known.pop(label, None)
            raise
        self._known.pop(label, None)
        if not (status.has_api_keys or self._may_be_open):
            raise Unauthorized.of_api_key()
        if len(self._known) >= limits.MAX_TENANTS:
            del self._known[next(iter(self._known))]
        self._known[label] = status.viewer, time.monotonic() + _REMEMBERED_SECONDS
        return status.viewer
