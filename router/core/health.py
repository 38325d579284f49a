"""Which workers are sick: setting them aside, probing them, and taking them back.

A worker is stalled if it says nothing for too long, and slow if it says that it is. One that fails
a request is in doubt until it has answered a probe, which is a tiny request of the router's own.
It is failing if it fails that too, or keeps failing requests that then succeed elsewhere.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenloom.protocol import limits
from tokenloom.protocol.codec import encode
from tokenloom.protocol.engine.adapter import TENANT, EngineRequest, write_request
from tokenloom.protocol.engine.embeddings import EmbedRequest
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.options import EmbeddingOptions, GenerationOptions
from tokenloom.router.core.effects import Effects
from tokenloom.router.core.models import ModelRegistry
from tokenloom.router.records.workers import Ailment, Worker
from tokenloom.runtime.prefix_tree import pack

log = logging.getLogger(__name__)

_PROBE_PROMPT, _PROBE_ANSWER = 8, 4  # tokens
_PROBE_TENANT = ("a probe", "")  # so that it does not queue behind another router's requests
_PROBE_GAP_SECONDS = 1.0
_MOST_STRIKES = 3
_FORGIVEN_SECONDS = 120.0
_LONGEST_REST_SECONDS = 2 * limits.RESTART_SECONDS  # so that one that keeps relapsing is restarted


@dataclass(slots=True)
class _History:
    """What a worker has lately done wrong, and where its cure stands."""

    strikes: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_STRIKES))
    rest_seconds: float = 0.0  # before it may come back, doubled at each relapse
    recovered_at: float = -math.inf
    due: float = 0.0  # when it may next be probed or taken back
    probe: str = ""  # the id of the one that it has not answered yet
    is_slow: bool = False  # by its own account


class Health:
    """Keeps each worker's ailment. The placer gives a sick one only what no other can run."""

    def __init__(self, effects: Effects, name: str, models: ModelRegistry) -> None:
        self.unwell: dict[Worker, None] = {}  # sick or in doubt
        self._effects = effects
        self._probe_ids = (f"{name}-probe-{number}.0" for number in itertools.count())
        self._models = models
        self._histories: dict[Worker, _History] = {}

    def forget(self, worker: Worker) -> None:
        """Forgets a worker that has left."""
        self.unwell.pop(worker, None)
        self._histories.pop(worker, None)

    def stalled(self, worker: Worker, now: float) -> None:
        """Sets aside a worker that has been silent for too long."""
        self._fall_ill(worker, "stalled", now)

    def take_pace(self, worker: Worker, is_slow: bool, now: float) -> None:
        """Takes a worker's word on whether it is far below its own pace."""
        if is_slow or worker in self._histories:
            self._history(worker).is_slow = is_slow
        if is_slow and not worker.ailment:
            self._fall_ill(worker, "slow", now)

    def doubt(self, worker: Worker, now: float) -> None:
        """Holds new work back from a worker that has failed a request, and probes it."""
        if worker.is_sound:
            self._set(worker, "", is_in_doubt=True)
            self._probe(worker, now)

    def strike(self, worker: Worker, now: float) -> None:
        """Counts a failure that has proved to be the worker's own."""
        if self._models.workers.get(worker.key) is worker:
            strikes = self._history(worker).strikes
            strikes.append(now)
            is_habit = len(strikes) == _MOST_STRIKES and now - strikes[0] < _FORGIVEN_SECONDS
            if is_habit and not worker.ailment:
                self._fall_ill(worker, "failing", now)

    def take_endings(self, worker: Worker, reasons: Iterable[tuple[str, str]], now: float) -> None:
        """Reads the outcome of an unwell worker's probe, or of a request that nobody else took.

        `reasons` has request ids, each with its finish reason if it has ended.
        """
        history = self._histories[worker]
        for rid, reason in reasons:
            if reason and rid == history.probe:
                history.probe, history.due = "", now + _PROBE_GAP_SECONDS
                if reason == "abort":
                    self._fall_ill(worker, "failing", now)
                elif worker.ailment != "slow":
                    self._recover(worker, now)
            elif reason not in ("", "abort") and worker.ailment == "failing" and now >= history.due:
                self._recover(worker, now)

    def tick(self, now: float) -> None:
        """Probes the sick workers whose turn has come, and tells each whether it is set aside."""
        for worker in list(self.unwell):
            history = self._histories[worker]
            if now < history.due:
                pass
            elif worker.is_in_doubt:  # it has sat on its probe
                self._fall_ill(worker, "failing", now)
            elif worker.ailment == "slow" and not history.is_slow:
                self._recover(worker, now)
            elif not history.probe:
                self._probe(worker, now)
            self._tell(worker)

    def _history(self, worker: Worker) -> _History:
        return self._histories.setdefault(worker, _History())

    def _fall_ill(self, worker: Worker, ailment: Ailment, now: float) -> None:
        history = self._history(worker)
        if not worker.ailment:
            has_stand_in = len(self._models.pool_of(worker).workers) > 1
            is_relapse = has_stand_in and now - history.recovered_at < _FORGIVEN_SECONDS
            rest = min(max(2 * history.rest_seconds, 1.0), _LONGEST_REST_SECONDS)
            history.rest_seconds = rest if is_relapse else 0.0
            history.due = now + history.rest_seconds + _PROBE_GAP_SECONDS * (ailment == "failing")
        if worker.ailment != ailment:
            log.warning("worker %r is %s", worker.name[:80], ailment)
            self._set(worker, ailment)

    def _recover(self, worker: Worker, now: float) -> None:
        history = self._histories[worker]
        if history.is_slow:
            self._fall_ill(worker, "slow", now)
            return
        if worker.ailment:
            log.info("worker %r is back", worker.name[:80])
            history.recovered_at = now
        history.probe = ""
        self._set(worker, "")

    def _set(self, worker: Worker, ailment: Ailment, is_in_doubt: bool = False) -> None:
        worker.ailment, worker.is_in_doubt = ailment, is_in_doubt
        if worker.is_sound:
            self.unwell.pop(worker, None)
        else:
            self.unwell[worker] = None
        self._models.pool_of(worker).placer.reclassify(worker)
        self._tell(worker)

    def _tell(self, worker: Worker) -> None:
        """Lets a worker know that it is set aside, so that its own health check can fail."""
        is_needed = worker.ailment == "slow" and not self._models.pool_of(worker).placer.has_well
        is_set_aside = bool(worker.ailment) and not is_needed
        if is_set_aside != worker.is_set_aside:
            worker.is_set_aside, facts = is_set_aside, worker.ready.tokenloom
            if facts and facts.version >= 2:
                ailment = worker.ailment if is_set_aside else ""
                self._effects.send_worker(worker.key, MessageType.SET_ASIDE, encode(ailment))

    def _probe(self, worker: Worker, now: float) -> None:
        history, (context, features) = self._history(worker), worker.capabilities
        history.probe = next(self._probe_ids)
        if worker.is_in_doubt:
            history.due = now + limits.PROBE_SECONDS
        tokens = [0] * min(_PROBE_PROMPT, context // 2)
        if worker.task != "generate":
            inputs = pack(tokens), [len(tokens)]
            message = EmbedRequest(history.probe, *inputs, EmbeddingOptions(), _PROBE_TENANT)
            self._effects.send_worker(worker.key, MessageType.EMBED, encode(message))
            return
        most = min(_PROBE_ANSWER, context - len(tokens))
        options = GenerationOptions(max_new_tokens=most, temperature=0, ignore_eos=True)
        probe = EngineRequest(tokens, len(tokens), options, stream=False)
        if TENANT in features:
            probe = probe._replace(tenant=_PROBE_TENANT)
        payload = encode(write_request(history.probe, probe))
        self._effects.send_worker(worker.key, MessageType.ADD, payload)
