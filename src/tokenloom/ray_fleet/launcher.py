"""`tokenloom ray --config`: the launcher, which its workers outlive."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import ray

from tokenloom import ray_workers
from tokenloom.launch.cluster_file.contents import ClusterFile
from tokenloom.launch.fleet.fleet import Fleet
from tokenloom.launch.fleet.links import Links
from tokenloom.protocol.errors import StartupError
from tokenloom.ray_fleet.actors import ANSWER_SECONDS, labelled
from tokenloom.ray_fleet.site import RaySite
from tokenloom.runtime.lifecycle import reload_on_hangup, stop_on_signals

log = logging.getLogger(__name__)


def run_launcher(
    file: ClusterFile,
    read: Callable[[], ClusterFile],
    routers: Sequence[str],
    handshakes: Sequence[str],
) -> None:
    """Keeps a file's workers on Ray for these routers, until a stop signal. The workers stay."""

    def reread() -> ClusterFile:
        changed = read()
        changed.check_reloadable(file, "launch", "logs")
        _check(changed)
        return changed

    _check(file)
    ray_workers.connect(file.launch.ray_address)
    stop_on_signals(is_server=True)  # Ray has put in its own handler
    with (
        closing(RaySite(file, handshakes)) as site,
        closing(Links(routers, file.key)) as links,
    ):
        fleet = Fleet(file, site, links, reread, left_running=site.left_running)
        reload_on_hangup(fleet.ask_for_reload)
        fleet.run_for(ANSWER_SECONDS)
        if not site.is_in_charge:
            log.warning(
                "still waiting for a router at %s; it is not running, has another key, or has "
                "another launcher",
                ", ".join(routers),
            )
        while True:
            fleet.run_for(ANSWER_SECONDS)


def remove_workers(file: ClusterFile, handshakes: Sequence[str]) -> int:
    """Stops every worker that a launcher has started for these routers, and returns how many."""

    def remove(name: str) -> None:
        with suppress(ValueError):  # it has gone by itself
            ray_workers.stop_actor(ray.get_actor(name))

    ray_workers.connect(file.launch.ray_address)
    names = [name for name, _ in labelled(handshakes)]
    with ThreadPoolExecutor(len(names) or 1) as threads:
        return len(list(threads.map(remove, names)))


def _check(file: ClusterFile) -> None:
    if not file.models:
        raise StartupError(f'{file.path} has no model; add [models.NAME], with source = "..."')
    for name, entry in file.models.items():
        ray_workers.check_gpus(entry.keys.gpus, f"{file.path}: [models.{name}]: gpus")
