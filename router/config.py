"""A router's settings."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.protocol import limits
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import check_address, is_local
from tokenloom.protocol.transport.keys import Key
from tokenloom.router.placement.placer import Policy


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """The settings of a router. Each field is a flag."""

    listen: str = limits.ROUTER_ADDRESS
    """Where clients and detokenizers connect."""
    handshake: str = limits.HANDSHAKE_ADDRESS
    """Where workers connect."""
    policy: Policy = "cache-aware"
    """How requests are shared out among workers."""
    long_prompt_tokens: int = limits.LONG_PROMPT_TOKENS
    """A prompt with so many tokens that no worker has goes to a worker with --role prefill."""
    max_requests: int = limits.MAX_OPEN_REQUESTS
    """Open requests, running or waiting, beyond which more are refused."""
    priority_scope: Literal["tenant", "cluster"] = "tenant"
    """Whether a request's priority counts only among its tenant's requests, or among all."""
    expect: tuple[str, ...] = ()
    """A model's name whose requests wait for a worker, though none has come. May be repeated."""
    insecure: bool = False
    """Listen beyond this machine without a key."""

    def check(self, key: Key | None) -> None:
        """Raises `StartupError` for a bad setting, or for a public address with no key."""
        if self.max_requests < 1:
            raise StartupError(f"--max-requests must be at least 1, not {self.max_requests}")
        if self.long_prompt_tokens < 1:
            raise StartupError(
                f"--long-prompt-tokens must be at least 1, not {self.long_prompt_tokens}"
            )
        if len(self.expect) > limits.MAX_MODELS:
            raise StartupError(f"--expect takes at most {limits.MAX_MODELS} names")
        for address in (self.listen, self.handshake):
            check_address(address)
            if not (key or self.insecure or is_local(address)):
                raise StartupError(
                    f"anybody who can reach {address} could read and serve requests; make keys "
                    "with `tokenloom keygen` and give --key, or say --insecure"
                )
