"""The launcher's loop: the routers' demand in, orders out, and reloads."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.launch.fleet.links import Links
from tokenloom.launch.fleet.residency import Residency
from tokenloom.launch.fleet.site import Plan, Process, Site, WorkerPlan
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.launcher_wire import Orders

log = logging.getLogger(__name__)

_LOOK_SECONDS = 10.0  # for a file's models; one that takes longer is a download, which can go on
_ORDERS_SECONDS, _BUSY_ORDERS_SECONDS = 0.5, 0.05


class _Reload(NamedTuple):
    file: ClusterFile
    tickets: set[str]
    due: float


class Fleet:
    """Keeps a cluster file's workers running on a site, for the routers behind `links`.

    `reread` returns the file as it is now, and `on_reload` is given one that is about to apply.
    Either may raise `StartupError`, and then nothing changes. `left_running` returns the workers
    of earlier launchers. It is called when a router first answers, as none does to a second one.
    """

    def __init__(
        self,
        file: ClusterFile,
        site: Site,
        links: Links,
        reread: Callable[[], ClusterFile],
        on_reload: Callable[[ClusterFile], None] = lambda _: None,
        left_running: Callable[[], Iterable[tuple[str, WorkerPlan, Process]]] = tuple,
    ) -> None:
        self._file, self._site, self._links = file, site, links
        self._reread, self._on_reload, self._left_running = reread, on_reload, left_running
        self._residency = Residency(site)
        self._plan = Plan()
        # Memory is divided once all sizes are known, or the first models would take too much.
        self._looks_until = time.monotonic() + _LOOK_SECONDS
        self._is_asked = self._has_heard = False
        self._reload: _Reload | None = None
        self._reloads, self._answered, self._problem = 0, set[str](), ""
        self._sent, self._sent_at = Orders({}, []), 0.0
        site.keep_only(file)

    @property
    def has_settled(self) -> bool:
        """Whether each model that is always loaded has all its workers, or has failed."""
        return self._has_heard and not self._looks_until and self._residency.has_settled

    @property
    def is_loading(self) -> bool:
        """Whether any worker has been started and has not joined yet."""
        return self._residency.is_loading

    @property
    def has_nothing(self) -> bool:
        """Whether every model has failed."""
        return all(each.has_failed for each in self._residency.reports(time.monotonic()).values())

    def ask_for_reload(self) -> None:
        """Has the file read again soon. A signal handler may call it."""
        self._is_asked = True

    def run_for(self, seconds: float) -> None:
        """Does what there is to do, for about so long."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            demand = self._links.receive(min(left, self._orders_seconds))
            now = time.monotonic()
            if demand is not None and not self._has_heard:
                self._has_heard = True
                for model, plan, process in self._left_running():
                    self._residency.adopt(model, plan, process, now)
            self._follow_plan(now)
            self._carry_reload_on(now)
            self._residency.step(None if self._looks_until else demand, now)
            self._send_orders(now)

    def terminate(self) -> None:
        """Tells every worker to exit."""
        for process in self._residency.processes:
            process.terminate()

    def close(self) -> None:
        """Ends every worker."""
        self.terminate()
        self._site.close()
        for process in self._residency.processes:
            process.close()
        self._links.close()

    @property
    def _orders_seconds(self) -> float:
        is_busy = self._residency.is_busy or self._site.is_looking or self._looks_until
        return _BUSY_ORDERS_SECONDS if is_busy else _ORDERS_SECONDS

    def _follow_plan(self, now: float) -> None:
        if self._reload is None:  # or else a model whose file has changed would roll too early
            self._plan = self._site.plan(self._file)
            self._residency.follow(self._file.models, self._plan)
        if now >= self._looks_until or not self._site.is_looking:
            self._looks_until = 0

    def _carry_reload_on(self, now: float) -> None:
        try:
            if self._reload is None and (self._is_asked or self._links.tickets - self._answered):
                self._is_asked, tickets = False, self._links.tickets
                self._reload = _Reload(self._file, tickets, now + _LOOK_SECONDS)
                self._reload = self._reload._replace(file=self._reread())
                for entry in self._reload.file.models.values():
                    self._site.look_again(entry)
            if self._reload:
                plan = self._site.plan(self._reload.file)
                models = self._reload.file.models
                awaited = (name for name in plan.pending if not self._was_lacking(models[name]))
                if now >= self._reload.due or not any(awaited):
                    self._apply(self._reload.file, plan)
                    self._conclude("")
        except StartupError as error:
            log.error("nothing was changed: %s", error)
            self._conclude(str(error))

    def _was_lacking(self, entry: ModelEntry) -> bool:
        """Says whether a model is unchanged and had no plan, and so is no fault of a reload's."""
        is_unchanged = entry == self._file.models.get(entry.name)
        return is_unchanged and not self._plan.models[entry.name].workers

    def _apply(self, file: ClusterFile, plan: Plan) -> None:
        for name, entry in file.models.items():
            if (problem := plan.models[name].problem) and not self._was_lacking(entry):
                raise StartupError(f"{file.path}: [models.{name}]: {problem}")
        self._on_reload(file)
        self._file, self._plan = file, plan
        self._reloads += 1
        self._residency.follow(file.models, plan)
        self._residency.forgive()
        log.info("reloaded %s", file.path)

    def _conclude(self, problem: str) -> None:
        assert self._reload
        self._answered, self._problem, self._reload = self._reload.tickets, problem, None
        self._site.keep_only(self._file)

    def _send_orders(self, now: float) -> None:
        residency = self._residency
        reload = self._reloads, tuple(sorted(self._answered)), self._problem
        orders = Orders(residency.reports(now), residency.leaving, *reload)
        if orders != self._sent or now - self._sent_at >= self._orders_seconds:
            self._links.send(orders)
            self._sent, self._sent_at = orders, now
