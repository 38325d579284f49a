"""What a cluster file says, once it has been checked and flags have overridden it."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.protocol import limits
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.rules import ModelRule, Rules
from tokenloom.protocol.transport.addresses import dialable
from tokenloom.protocol.transport.keys import Key
from tokenloom.router.config import RouterConfig
from tokenloom.runtime.logs import LogConfig
from tokenloom.worker.config import MAX_MEGABYTES, WorkerConfig

_Seconds = Annotated[float, Meta(ge=0, le=1e9)]


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    """A model's keys beside those of its workers' flags."""

    source: str = ""
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    prefill_workers: Annotated[int, Meta(ge=0, le=255)] = 0  # of those
    load: Literal["always", "on-demand"] = "always"
    idle_seconds: _Seconds = 300
    load_seconds: Annotated[float, Meta(gt=0, le=1e9)] = limits.LOAD_SECONDS
    drain_seconds: _Seconds = limits.DRAIN_SECONDS
    gpus: Annotated[float, Meta(ge=0, le=1024)] = 0  # this and the next are for Ray
    cpus: Annotated[int, Meta(ge=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class LaunchKeys:
    """The keys for flags that only one or two commands have."""

    http: bool = True
    key: Path | None = None
    total_memory_mb: Annotated[int, Meta(ge=1, le=MAX_MEGABYTES)] | None = None
    probe: str | None = None
    detokenizer: bool = True
    router: str = limits.ROUTER_ADDRESS
    connect: tuple[str, ...] = ()
    ray_address: str = "auto"
    wait_seconds: _Seconds = 600


@dataclass(frozen=True)
class ModelEntry:
    """One model. Its aliases are in its rule alone, so that a new one restarts no worker."""

    name: str
    keys: ModelKeys
    worker: WorkerConfig
    rule: ModelRule


@dataclass(frozen=True, kw_only=True)
class ClusterFile:
    """Every setting of a cluster. The frontend's API keys are in `rules`, as credentials."""

    path: Path
    models: dict[str, ModelEntry]
    rules: Rules
    launch: LaunchKeys
    key: Key | None
    router: RouterConfig
    frontend: FrontendConfig
    logs: LogConfig

    @property
    def router_addresses(self) -> str:
        """Where to find the routers: as `router` says, or else where this file's router listens."""
        is_given = self.launch.router != limits.ROUTER_ADDRESS
        return self.launch.router if is_given else dialable(self.router.listen)

    def check_reloadable(self, running: "ClusterFile", *sections: str) -> None:
        """Raises `StartupError` if these sections differ from what a process was started with."""
        changed = [
            field.name
            for section in sections
            for field in fields(getattr(self, section))
            if getattr(getattr(self, section), field.name)
            != getattr(getattr(running, section), field.name)
            and field.name != "total_memory_mb"
        ]
        if changed:
            raise StartupError(
                f"{self.path}: {', '.join(changed)} cannot change while the cluster runs; "
                "undo that, or restart"
            )
        check_same_pair(self.key, running.key)


def check_same_pair(key: Key | None, running: Key | None) -> None:
    """Raises `StartupError` unless a key that has been read again differs only in its clients."""
    if (key and key.public) != (running and running.public):
        raise StartupError("the cluster's own key cannot change while it runs; restart every part")
