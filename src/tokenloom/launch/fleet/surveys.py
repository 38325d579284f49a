"""Having children look at a cluster file's models, while the launcher goes on."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenloom.launch.cluster_file.contents import ModelEntry
from tokenloom.models.parts import stamp_of
from tokenloom.protocol.survey import Survey
from tokenloom.runtime.children import Child
from tokenloom.worker.config import WorkerConfig

_AT_ONCE = 4  # each may be a download


class _Subject(NamedTuple):
    source: str
    config: WorkerConfig
    workers: int


class _Job:
    def __init__(self, subject: _Subject, will_serve: bool) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        request = msgspec.json.encode((*subject, will_serve), enc_hook=str).decode()
        module = "tokenloom.worker.startup.survey"
        self._child = Child("the look at its file", module, [request], stdout=self._output)

    def result(self) -> Survey | str | None:
        if (status := self._child.process.poll()) != 0:
            return None if status is None else self._child.describe_exit()
        self._output.seek(0)
        return msgspec.json.Decoder[Survey | str](Survey | str).decode(list(self._output)[-1])

    def close(self) -> None:
        self._child.stop()
        self._output.close()


class Surveys:
    """The latest survey of each model, or else what is wrong with it."""

    def __init__(self, will_serve: bool) -> None:
        self._will_serve = will_serve
        self._results: dict[_Subject, Survey | str] = {}
        self._due: dict[_Subject, None] = {}  # in order, the running ones among them
        self._jobs: dict[_Subject, _Job] = {}

    @property
    def is_busy(self) -> bool:
        """Whether any model is yet to be looked at."""
        return bool(self._due)

    def latest(self, entry: ModelEntry) -> Survey | str | None:
        """Returns what is known of a model, and has it looked at if nothing is."""
        subject = _subject_of(entry)
        if subject not in self._results:
            self._due[subject] = None
        return self._results.get(subject)

    def renew(self, entry: ModelEntry) -> None:
        """Has a model looked at again if it had a problem, or its files have changed.

        Until then, the last result stands.
        """
        last = self._results.get(subject := _subject_of(entry))
        stamps = last.stamps.items() if isinstance(last, Survey) else ()
        if not stamps or any(stamp_of(Path(file)) != stamp for file, stamp in stamps):
            self._due[subject] = None

    def is_due(self, entry: ModelEntry) -> bool:
        """Says whether a model is yet to be looked at."""
        return _subject_of(entry) in self._due

    def poll(self) -> None:
        """Takes the results that have come, and starts more children."""
        for subject, job in list(self._jobs.items()):
            if (result := job.result()) is not None:
                self._results[subject] = result
                del self._due[subject]
                self._jobs.pop(subject).close()
        for subject in list(self._due)[:_AT_ONCE]:
            if subject not in self._jobs:
                self._jobs[subject] = _Job(subject, self._will_serve)

    def keep_only(self, entries: Collection[ModelEntry]) -> None:
        """Forgets every other model, and stops any look at it."""
        kept = set(map(_subject_of, entries))
        for subject in self._jobs.keys() - kept:
            self._jobs.pop(subject).close()
        self._results = {each: result for each, result in self._results.items() if each in kept}
        self._due = {each: None for each in self._due if each in kept}


def _subject_of(entry: ModelEntry) -> _Subject:
    return _Subject(entry.keys.source, entry.worker, entry.keys.workers)
