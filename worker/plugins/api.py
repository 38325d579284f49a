"""What a plugin implements and what it is given."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


class Veto(Exception):
    """The exception that a hook raises, with its reason, to abort the requests of the step."""


@dataclass(frozen=True)
class Rows:
    """Tokens that go through the model together. Entry i of each field is about row i."""

    request_ids: tuple[str, ...]
    positions: tuple[int, ...]
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A read-only copy of one node of the graph, which a plugin may keep."""

    name: str
    values: NDArray[Any]
    rows: Rows | None
    """What `values[i]` belongs to. None if the tensor has no axis of tokens."""


class Plugin:
    """The base class of plugins, whose hooks run before, during and after each decode.

    Override what you need. Everything runs on the decode loop, so be quick.
    """

    tensors: Collection[str] = ()
    """Names or glob patterns of the graph's nodes for `on_tensor`, such as `l_out-*`."""

    def before_decode(self, rows: Rows) -> None:
        """Receives the rows that are about to be decoded. Raise `Veto` to abort their requests."""

    def on_tensor(self, tensor: Tensor) -> None:
        """Receives each node that matches `tensors`, as the decode computes it.

        An exception here aborts the requests of the step.
        """

    def after_decode(self, rows: Rows) -> None:
        """Receives the rows of a decode that succeeded, before any token is sampled.

        Raise `Veto` to abort their requests.
        """
