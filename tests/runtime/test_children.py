"""Child processes, and the threads that feed them jobs."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenloom.protocol.codec import encode
from tokenloom.runtime import children
from tokenloom.runtime.helpers import Helper, HelperTimedOut, JobCancelled
from tokenloom.runtime.lanes import Lane
from tokenloom.runtime.tenants import Tenant


def test_two_threads_that_stop_a_child_close_its_descriptor_once(monkeypatch):
    child, closed, close = children.Child("it", "this", stdout=-3), [], os.close

    def slow_close(descriptor):
        closed.append(descriptor)
        threading.Event().wait(0.2)
        close(descriptor)

    monkeypatch.setattr(children.os, "close", slow_close)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: child.stop(), range(2)))
    assert len(closed) == 1


@pytest.mark.parametrize(
    ("seconds", "is_wanted", "outcome"), [(0.2, True, HelperTimedOut), (60, False, JobCancelled)]
)
def test_a_helper_is_killed_with_a_job_that_is_too_long_or_unwanted(seconds, is_wanted, outcome):
    helper = Helper("it", "tokenloom.worker.grammar.child", in_background=False)
    long = encode(["ebnf", "root ::= " + '"a" ' * 2_000_000, {}])
    with pytest.raises(outcome):
        helper.ask(long, seconds=seconds, is_wanted=lambda: is_wanted)
    assert not helper.is_alive


class Gate:
    """A runner whose jobs last until they are cancelled."""

    def __init__(self, begun):
        self._begun = begun

    def run(self, job, is_wanted):
        self._begun.put(job)
        while is_wanted():
            threading.Event().wait(0.005)

    def open(self):
        pass

    close = open


def test_a_tenant_has_one_thread_and_the_one_that_has_had_least_goes_next():
    begun = queue.SimpleQueue()
    lane = Lane("test", [Gate(begun), Gate(begun)])
    for job in ("a1", "a2", "a3", "b1"):
        lane.put(job, Tenant(job[0]))
    assert {begun.get(timeout=60), begun.get(timeout=60)} == {"a1", "b1"}
    lane.put("c1", Tenant("c"))
    lane.cancel("a2")
    for ended, following in (("a1", "c1"), ("b1", "a3")):
        lane.cancel(ended)
        assert begun.get(timeout=60) == following
    lane.close()
