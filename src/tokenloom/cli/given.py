"""Which flags the user gave, so that only those override a cluster file."""

import logging
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import cyclopts

from tokenloom.launch.cluster_file.contents import ClusterFile
from tokenloom.launch.cluster_file.reader import read_cluster_file

log = logging.getLogger(__name__)

_given: set[str] = set()


def note_given(_app: object, _commands: object, arguments: cyclopts.ArgumentCollection) -> None:
    """Notes the flags that have values from the command line or from variables."""
    _given.clear()
    _given.update(each.field_info.name for each in arguments if each.tokens)


def file_reader(path: Path, *groups: Any, **others: Any) -> Callable[[], ClusterFile]:
    """Returns what reads a cluster file, with those of these flags that were given on top.

    `groups` are a command's settings, each of them None if none of its flags was given.
    """
    values = {f.name: getattr(each, f.name) for each in groups if each for f in fields(each)}
    given = {name: value for name, value in (values | others).items() if name in _given}
    if "model" in given:
        given["source"] = given.pop("model")
        log.warning("MODEL or TOKENLOOM_MODEL is given, and so replaces the models of %s", path)
    return partial(read_cluster_file, path, given)
