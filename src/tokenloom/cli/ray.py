"""`tokenloom ray`."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.flags import ConfigFlag, Model, PrefillWorkers, WorkerFlags, router_addresses
from tokenloom.cli.given import file_reader
from tokenloom.launch.cluster_file.contents import ClusterFile
from tokenloom.launch.commands import as_flags
from tokenloom.launch.roles import check_split, with_roles
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import ROUTER_ADDRESS
from tokenloom.protocol.transport.addresses import check_address
from tokenloom.runtime.logs import set_up_logging
from tokenloom.worker.config import WorkerConfig


def ray(
    model: Model = "",
    *,
    config: ConfigFlag = None,
    connect: tuple[str, ...] = (),
    router: str = ROUTER_ADDRESS,
    workers: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=4096))] = 1,
    prefill_workers: PrefillWorkers = 0,
    gpus: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0,
    cpus: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    ray_address: str = "auto",
    wait_seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 600,
    key: Path | None = None,
    settings: WorkerFlags = None,
) -> None:
    """Keep N workers for MODEL on a Ray cluster. They outlive this command.

    With --config it keeps those of the file's models, and goes on running to load and reload them.

    Parameters
    ----------
    connect
        A router's --handshake address, as Ray's nodes reach it. May be repeated.
    router
        With --config, a router's --listen address, or several with commas.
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
    if config:
        places = {"connect": connect, "router": router, "ray_address": ray_address, "key": key}
        sizes = {"workers": workers, "gpus": gpus, "cpus": cpus, "wait_seconds": wait_seconds}
        sizes["prefill_workers"] = prefill_workers
        _run_file(file_reader(config, settings, model=model, **places, **sizes), not workers)
        return
    if not model:
        raise StartupError("give a MODEL, or --config with a cluster file")
    if workers and not connect:
        raise StartupError("give --connect, with a router's --handshake address")
    from tokenloom import ray_workers

    ray_workers.check_gpus(gpus, "--gpus")
    settings, cpus = ray_workers.confine(settings or WorkerConfig(), cpus, gpus)
    check_split(settings, workers, prefill_workers)
    shared = [f"--connect={address}" for address in router_addresses(connect)]
    shared += [f"--key={key.absolute()}"] if key else []
    source = str(Path(model).absolute()) if Path(model).exists() else model
    configs = with_roles([settings] * workers, prefill_workers)
    arguments = [[*shared, *as_flags(each), "--", source] for each in configs]
    ray_workers.connect(ray_address)
    group = settings.name or source
    names = ray_workers.scale(group, cpus, gpus, arguments, wait_seconds)
    print(f"{len(names)} workers for {group}", *names, sep="\n")


def _run_file(read: Callable[[], ClusterFile], is_removal: bool) -> None:
    from tokenloom.ray_fleet import launcher

    file = read()
    set_up_logging("ray", file.logs)
    if not file.launch.connect:
        raise StartupError(
            f"give --connect, or connect in {file.path}, with a router's --handshake address"
        )
    handshakes = router_addresses(file.launch.connect)
    if is_removal:
        print(f"removed {launcher.remove_workers(file, handshakes)} workers")
        return
    routers = list(dict.fromkeys(each.strip() for each in file.router_addresses.split(",")))
    for address in routers:
        check_address(address)
    launcher.run_launcher(file, read, routers, handshakes)
