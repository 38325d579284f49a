"""The router's side of its link with a launcher, and the reloads that go through it."""

import itertools
import logging
from collections.abc import Callable

from tokenloom.protocol.client_wire import Failure, Status
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, StartupError, TokenloomError
from tokenloom.protocol.launcher_wire import Demand, ModelDemand, Orders
from tokenloom.protocol.rules import Rules
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry

log = logging.getLogger(__name__)

_MOST_WAITING = 64  # for one reload

_Asker = tuple[bytes, int]  # a peer, and its call's id


class LauncherLink:
    """Tells the launcher what is wanted, and has it and the router reload together.

    The router works without one too, and then reloads only its own rules.
    """

    def __init__(
        self,
        effects: Effects,
        name: str,
        models: ModelRegistry,
        read_rules: Callable[[], Rules],
        follow: Callable[[Rules], None],
        status: Callable[[], ClusterStatus],
    ) -> None:
        self.reload_problem = ""
        self._effects, self._models = effects, models
        self._read_rules, self._follow, self._status = read_rules, follow, status
        self._peer: bytes | None = None
        self._last: Orders | None = None
        self._tickets = (f"{name}-{number}" for number in itertools.count())
        self._ticket = ""  # of the reload that is awaited
        self._askers: list[_Asker] = []
        self._wanted: list[str] = []  # the models that had calls and no worker, when last told

    def waiting_calls(self, peer: bytes) -> list[int]:
        """Returns the ids of a peer's `Reload` calls that have no answer yet."""
        return [call_id for each, call_id in self._askers if each == peer]

    def reload(self, asker: _Asker | None, now: float) -> None:
        """Reads the rules again, once any launcher has applied its part, and then answers."""
        if asker and len(self._askers) >= _MOST_WAITING:
            self._answer([asker], InvalidRequest("too many wait for a reload; retry later"))
            return
        self._askers += filter(None, [asker])
        try:
            rules = self._read_rules()
        except StartupError as error:
            log.error("nothing was changed: %s", error)
            self._conclude(str(error))
            return
        if self._peer is None:
            self._follow(rules)
            log.info("reloaded")
            self._conclude("")
        else:  # one that is under way may have read the file before this change
            self._ticket = next(self._tickets)
            self.tell(now)

    def take_orders(self, peer: bytes, orders: Orders) -> bool:
        """Acts on a launcher's orders, and returns True, unless another launcher came first."""
        if self._peer not in (None, peer):
            return False
        last, self._peer, self._last = self._last, peer, orders
        if not last or last.reloads != orders.reloads:
            self.reload_problem = self._reread()
        if orders.reload_problem:
            self.reload_problem = orders.reload_problem
        for name, model in self._models.by_name.items():
            was_loading = model.report and model.report.is_loading
            report = model.report = orders.models.get(name)
            is_new_load = report and report.is_loading and not was_loading
            if report and report.path and is_new_load and not model.current.vocabulary_hash:
                self._effects.foresee_tokenizer(report.path)
        if self._ticket in orders.tickets:
            self._ticket = ""
            self._conclude(self.reload_problem)
        return True

    def peer_lost(self, peer: bytes) -> None:
        """Forgets a peer that has gone, and its reports if it was the launcher."""
        self._askers = [each for each in self._askers if each[0] != peer]
        if peer == self._peer:
            self._peer, self._last, self._ticket = None, None, ""
            for model in self._models.by_name.values():
                model.report = None
            self._answer(self._askers, RequestFailed("the launcher was lost; see its log"))
            self._askers = []

    def tell_if_wanted(self, now: float) -> None:
        """Tells the launcher at once if a call has begun to wait for a model."""
        if self._peer is not None and self._find_wanted() != self._wanted:
            self.tell(now)

    def tell(self, now: float) -> None:
        """Sends the launcher, if there is one, the demand for each model."""
        if self._peer is not None:
            models = {
                name: ModelDemand(model.open_calls, model.idle_seconds(now))
                for name, model in self._models.by_name.items()
            }
            self._wanted = self._find_wanted()
            workers = {w.name: not w.is_set_aside for w in self._models.workers.values()}
            self._effects.send_peer(self._peer, encode(Demand(models, workers, self._ticket)))

    def _find_wanted(self) -> list[str]:
        models = self._models.by_name.values()
        return [each.name for each in models if each.open_calls and not each.has_staying_workers]

    def _reread(self) -> str:
        """Follows the rules as they are now, or returns what is wrong with them."""
        try:
            self._follow(self._read_rules())
        except StartupError as error:
            return str(error)
        return ""

    def _conclude(self, problem: str) -> None:
        self.reload_problem, askers, self._askers = problem, self._askers, []
        self._answer(askers, InvalidRequest(f"nothing was changed: {problem}") if problem else None)

    def _answer(self, askers: list[_Asker], error: TokenloomError | None) -> None:
        for peer, call_id in askers:
            reply = Failure.of(call_id, error) if error else Status(call_id, self._status())
            self._effects.send_peer(peer, encode(reply))
