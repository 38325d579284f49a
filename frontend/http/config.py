"""A frontend's settings."""

import math
from dataclasses import dataclass
from pathlib import Path

from tokenloom.frontend.http.tls import load_context
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import DRAIN_SECONDS
from tokenloom.protocol.transport.addresses import is_host_and_port, is_local
from tokenloom.runtime.flags import comma_separated


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    """The settings of the HTTP server. Each field is a flag."""

    host: str = "127.0.0.1"
    """The address that serves HTTP."""
    port: int = 8000
    """The port that serves HTTP."""
    api_key: tuple[str, ...] = ()
    """A key that HTTP clients must send. May be repeated, or list several with commas."""
    tenant_keys: bool = False
    """Take the API keys of the router's tenants too. With `serve --config`, this is always so."""
    tls_cert: Path | None = None
    """A certificate, and any chain, in PEM. With it the server speaks HTTPS alone."""
    tls_key: Path | None = None
    """The certificate's private key, in PEM."""
    allow_origin: tuple[str, ...] = ()
    """A web site whose pages may call the API, such as https://app.example. May be repeated."""
    image_host: tuple[str, ...] = ()
    """A HOST or HOST:PORT from which images may be fetched by URL. May be repeated."""
    strict: bool = False
    """Refuse a request with a field that is not known, instead of ignoring that field."""
    like_llama_server: bool = False
    """Have the /v1 routes follow llama-server where it differs from OpenAI, as in its defaults."""
    drain_seconds: float = DRAIN_SECONDS
    """How long open requests get to finish after a stop signal."""

    @property
    def api_keys(self) -> list[str]:
        """The keys one by one, from repeated flags and from lists with commas."""
        return comma_separated(*self.api_key)

    @property
    def image_hosts(self) -> list[str]:
        """The hosts of images one by one, from repeated flags and from lists with commas."""
        return comma_separated(*self.image_host)

    @property
    def address(self) -> str:
        """The host and the port, with brackets around an IPv6 host."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        """The server's base URL."""
        return f"http{'s' * bool(self.tls_cert)}://{self.address}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the server."""
        return is_local(f"tcp://{self.address}")

    def check(self, insecure: bool) -> None:
        """Raises `StartupError` for a bad setting, or for a public server with no key."""
        if not is_host_and_port(self.address):
            raise StartupError(f"give a --host, and a --port from 1 to 65535, not {self.address}")
        if not 0 <= self.drain_seconds < math.inf:
            raise StartupError(f"--drain-seconds must be at least 0, not {self.drain_seconds}")
        for host in self.image_hosts:
            if "/" in host or "*" in host:
                raise StartupError(f"--image-host takes a name such as img.example.com, not {host}")
        if self.api_key and not self.api_keys:
            raise StartupError("--api-key is empty; give a key, or leave the flag out")
        if self.tls_cert and self.tls_key:
            load_context(self.tls_cert, self.tls_key)
        elif self.tls_cert or self.tls_key:
            raise StartupError("--tls-cert and --tls-key go together; give both")
        if not (self.api_keys or self.tenant_keys or insecure or self.is_local):
            raise StartupError(
                f"anybody who can reach {self.url} could use the models; give --api-key, or say "
                "--insecure"
            )
