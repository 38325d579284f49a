"""The two kinds of bound, and the processes on which they are tried."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.random_model import SHAPES
from tests.support.processes import Cluster
from tokenloom.bench.random_model import write_random_model
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.models.resolve import resolve_model

CONTEXT = 8192
Attempt = Callable[[], str]  # returns its refusal, or an empty string


class Input(NamedTuple):
    """A bound on one input's size. `start` gives a function that prepares an attempt of a size."""

    limit: int
    start: Callable[[Cluster], Callable[[int], Attempt]]
    slack: int = 0  # by which an input's size may differ from the one asked for
    inside: str = ""  # part of the refusal that another bound gives an input inside this one
    past: str = ""  # part of what happens past it, if that is not an error with its number


class Holding(NamedTuple):
    """A bound on what is held at once. `start` gives a function that adds so many more."""

    limit: int
    start: Callable[[Cluster], Callable[[int], str]]
    fitting: int = 0  # how many all but reach the limit, unless it counts them
    past: str = ""


def real_model() -> Path:
    return resolve_model(DEFAULT_MODEL)


def quick_model(cluster: Cluster) -> Path:
    """A model that leaves the cost to what is made of its logits."""
    shape = SHAPES["small"]._replace(context=4 * CONTEXT)
    return write_random_model(cluster.folder / "model.gguf", shape)


def serve(cluster: Cluster, model: Path, context: int = CONTEXT) -> None:
    cluster.router()
    cluster.worker(model, f"--kv-tokens={context}", "--max-seqs=32", "--no-prefix-cache")
    cluster.frontend()
    cluster.ready()


def refusal_of(function: Callable[..., object], *arguments: Any) -> str:
    try:
        function(*arguments)
    except Exception as error:
        return repr(error)
    return ""
