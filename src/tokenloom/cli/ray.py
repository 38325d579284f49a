"""`tokenloom ray`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.flags import Model, WorkerFlags, router_addresses
from tokenloom.launch.commands import as_flags
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig


def ray(
    model: Model,
    *,
    connect: tuple[str, ...] = (),
    workers: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=4096))] = 1,
    gpus: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0,
    cpus: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    ray_address: str = "auto",
    wait_seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 600,
    key: Path | None = None,
    config: WorkerFlags = None,
) -> None:
    """Keep N workers for MODEL on a Ray cluster. They outlive this command.

    Parameters
    ----------
    connect
        A router's --handshake address, as Ray's nodes reach it. May be repeated.
    workers
        How many there are to be. Those that run already stay as they are, and 0 removes all.
    gpus
        GPUs for each worker, or its part of one, such as 0.5. With 0 it uses none of its node's.
    cpus
        Cores for each worker, and so its threads. Default: --threads, else 1.
    ray_address
        The Ray cluster.
    wait_seconds
        How long to wait for the workers to load.
    key
        The cluster.key, at a path that every node has.
    """
    if not find_spec("ray"):
        raise StartupError('it needs the ray extra; in a clone, run `pip install ".[ray]"`')
    if workers and not connect:
        raise StartupError("give --connect, with a router's --handshake address")
    if gpus % 1 and not 0.001 <= gpus < 1:
        raise StartupError(f"--gpus must be whole, or a share of one from 0.001, not {gpus:g}")
    from tokenloom import ray_workers

    config = config or WorkerConfig()
    cpus = cpus or config.threads or 1
    config = replace(config, threads=config.threads or cpus)
    if not gpus and not config.rpc:
        config = replace(config, gpu_layers=0)
    elif 0 < gpus < 1:  # Ray does not divide a GPU's memory
        config = replace(config, gpu_share=min(config.gpu_share, gpus))
    arguments = [f"--connect={address}" for address in router_addresses(connect)]
    arguments += [*as_flags(config), *([f"--key={key.absolute()}"] if key else [])]
    source = str(Path(model).absolute()) if Path(model).exists() else model
    ray_workers.connect(ray_address)
    group = config.name or source
    names = ray_workers.scale(group, workers, cpus, gpus, [*arguments, "--", source], wait_seconds)
    print(f"{len(names)} workers for {group}", *names, sep="\n")
