"""Requests that keep coming while a test breaks something."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.processes import wait_until


@contextmanager
def under_load(ask, at_once=4):
    """Gives the answers so far. Leaving waits for some more, and raises any request's failure."""
    answers, stopping = [], threading.Event()

    def keep_asking():
        while not stopping.is_set():
            answers.append(ask())

    with ThreadPoolExecutor(at_once) as threads:
        running = [threads.submit(keep_asking) for _ in range(at_once)]
        try:
            wait_until(lambda: answers or any(each.done() for each in running))
            yield answers
            enough = len(answers) + at_once
            wait_until(lambda: len(answers) >= enough or any(each.done() for each in running))
        finally:
            stopping.set()
        for each in running:
            each.result()
