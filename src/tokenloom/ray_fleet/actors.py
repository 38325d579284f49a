"""A fleet's workers as Ray actors, whose names say all that the next launcher needs to adopt them.

Calls to Ray can wait for as long as its head is away, so they are left to threads.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from tokenloom.launch.fleet.site import Exit
from tokenloom.ray_fleet.room import describe_room

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 2.0  # a call that never ended would hold an actor's thread for a dead launcher
ANSWER_SECONDS = 10.0  # in which a router, or an actor that has a node, has answered


class Label(msgspec.Struct):
    """What an actor's name says, as JSON."""

    model: str
    room: dict[str, float]
    connect: list[str]
    identity: str
    nonce: str


def labelled(handshakes: Sequence[str]) -> Iterator[tuple[str, Label]]:
    """Yields the name and the label of each launcher's actor that joins any of these routers."""
    for name in map(str, ray.util.list_named_actors()):
        try:
            label = msgspec.json.decode(name, type=Label)
        except msgspec.DecodeError:
            continue
        if not set(label.connect).isdisjoint(handshakes):
            yield name, label


class Actor:
    """One actor, and the thread that follows it. Only its first worker process counts.

    Ray restarts the process of an actor that has no launcher. Here the actor is removed instead,
    since the launcher decides whether to try again.
    """

    def __init__(
        self,
        label: Label,
        find: Callable[[], Any],
        wait_seconds: float,
        is_overbooked: Callable[[], bool],
    ) -> None:
        """`find` returns the actor, which waits for a node for less long if `is_overbooked`."""
        self.name, self.room = "", label.room
        self._model, self._wait_seconds = label.model, wait_seconds
        self._is_overbooked = is_overbooked
        self._ending: Exit | None = None
        self._is_told = self._is_doomed = self._is_released = False
        self.thread = threading.Thread(target=self._run, args=[find], name="actor", daemon=True)
        self.thread.start()

    def poll(self) -> Exit | None:
        """Returns how the worker ended, if it has."""
        return self._ending

    def terminate(self) -> None:
        """Has the worker told to hand over its requests and exit."""
        self._is_told = True

    def kill(self) -> None:
        """Has the actor removed at once."""
        self._is_doomed = True

    def close(self) -> None:
        """Has the actor removed, if it is still there."""
        self.kill()

    def release(self) -> None:
        """Stops following the actor, and leaves it running unless it was to be killed."""
        self._is_released = True

    def _run(self, find: Callable[[], Any]) -> None:
        actor = None
        try:
            ending = self._follow(actor := find())
        except Exception as error:  # or else the launcher would count on this worker for ever
            ending = self._lost(f"was lost by Ray: {' '.join(str(error).split())[:400]}")
        try:
            if ending and actor is not None:
                with suppress(RayError):
                    ray.kill(actor, no_restart=True)
        finally:
            self._ending = ending

    def _follow(self, actor: Any) -> Exit | None:
        """Returns how the worker ended, or None once it has been released."""
        asked, report = time.monotonic(), actor.report.remote(0)
        while not self._is_doomed:
            if ray.wait([report], timeout=_POLL_SECONDS)[0]:
                name, fields = ray.get(report)
                if self.name not in ("", name):
                    return self._lost("was restarted by Ray")
                self.name = name
                if fields:
                    reason, is_explained = fields
                    reason = reason if is_explained else f"{self._model!r} on {name}: {reason}"
                    return Exit(reason, is_explained)
                report = actor.report.remote(_REPORT_SECONDS)
            elif not self.name and (ending := self._give_up(time.monotonic() - asked)):
                return ending
            if self._is_told and self.name:
                self._is_told = False
                actor.terminate.remote()
            elif self._is_told and time.monotonic() - asked > _REPORT_SECONDS:
                break  # one that is waiting for a node has nothing to hand over
            if self._is_released:
                return None
        return self._lost("was killed")

    def _give_up(self, seconds: float) -> Exit | None:
        """Returns why an actor that has had no node for so long is to wait no more, if it is."""
        if seconds <= ANSWER_SECONDS:
            return None
        if self._is_overbooked():
            return self._lost("has no room, since Ray has lost a node")
        problem = f"Ray had no node with {describe_room(self.room)} free for {seconds:.0f} seconds"
        is_late = seconds > self._wait_seconds
        return Exit(f"{problem}; see `ray status`", is_explained=True) if is_late else None

    def _lost(self, how: str) -> Exit:
        return Exit(f"a worker of {self._model!r} {how}", is_explained=False)
