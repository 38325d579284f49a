"""Plugins for tests."""

import os
import time
from pathlib import Path

from tokenloom.worker import process
from tokenloom.worker.plugins import Plugin, Veto
from tokenloom.worker.startup.loaded_model import LoadedModel
from tokenloom.worker.transfer import links, supplier

VETO_BEFORE, VETO_AFTER, BREAK, BREAK_AND_VETO = 1, 2, 3, 4


class StepLog(Plugin):
    """A line for each step, with the ids of its requests."""

    def __init__(self, path):
        self._file = Path(path).open("w", buffering=1)  # noqa: SIM115 (lives as long as the worker)

    def after_decode(self, rows):
        print(*set(rows.request_ids), file=self._file)


class Trap(Plugin):
    """Misbehaves when a marked token is at position 5."""

    tensors = ("l_out-0",)

    def before_decode(self, rows):
        if self._has(rows, VETO_BEFORE):
            raise Veto("not this prompt")

    def on_tensor(self, tensor):
        if self._has(tensor.rows, BREAK) or self._has(tensor.rows, BREAK_AND_VETO):
            raise ZeroDivisionError("my mistake")

    def after_decode(self, rows):
        if self._has(rows, VETO_AFTER) or self._has(rows, BREAK_AND_VETO):
            raise Veto("on second thoughts")

    @staticmethod
    def _has(rows, token):
        return (5, token) in zip(rows.positions, rows.tokens, strict=True)


def springing(token):
    return [9, 9, 9, 9, 9, token]


HARMLESS = springing(9)  # a shorter prompt's answer could draw a marked token at position 5


class Poison(Plugin):
    """Dies on one marked prompt, and hangs on another until `release` exists."""

    def __init__(self, release):
        self._release = Path(release)

    def before_decode(self, rows):
        if Trap._has(rows, BREAK):
            os._exit(9)
        while Trap._has(rows, VETO_BEFORE) and not self._release.exists():
            time.sleep(0.05)


def pretend_to_have_a_gpu():
    """So that frames are sent during the next decode, as they are there."""
    on_a_cpu = LoadedModel.overlap

    def overlap(loaded, work):
        on_a_cpu(loaded, work)
        loaded.engine.stepper.while_computing = work
        return True

    LoadedModel.overlap = overlap
    return Plugin()


class HangsWhileThere(Plugin):
    """Holds each step for as long as a file exists, in a worker with little patience."""

    def __init__(self, path):
        self._path = Path(path)
        process._HUNG_SECONDS = 1

    def before_decode(self, rows):
        while self._path.exists():
            time.sleep(0.05)


class Sickness(Plugin):
    """Fails each step, or slows it, while a file says `failing` or `slow`."""

    def __init__(self, path):
        self._path = Path(path)

    def before_decode(self, rows):
        sickness = self._path.read_text() if self._path.exists() else ""
        if sickness == "failing":
            raise Veto("the device is broken")
        time.sleep(0.5 * (sickness == "slow"))


class Steady(Plugin):
    """Makes each step take long enough for a test to act in the middle of an answer."""

    def before_decode(self, rows):
        time.sleep(0.01)


def faulty_source(path):
    """Does to what a peer fetches as a file says: `flip`, `silent` or `die`."""
    split = supplier.split

    def planted(*arguments):
        fault = Path(path).read_text()
        for number, message in enumerate(split(*arguments)):
            if number and fault == "die":
                os._exit(9)
            is_flipped = number and fault == "flip"
            yield message[:-1] + bytes([message[-1] ^ 1]) if is_flipped else message

    serve = supplier.Supplier._serve
    supplier.split = planted
    supplier.Supplier._serve = lambda *a: Path(path).read_text() == "silent" or serve(*a)
    return Plugin()


def forgiving_fetcher():
    """So that a test need not wait while a faulty source is avoided."""
    links._LONGEST_REST_SECONDS = 0
    return Plugin()
