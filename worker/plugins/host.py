"""Running plugins around each decode. A worker without plugins never goes through here."""

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.lifecycle import Stop
from tokenloom.worker.backend import Backend, Batch
from tokenloom.worker.errors import NoKvCacheSlot, TensorCallback, Unknown, VetoedByDecodeHook
from tokenloom.worker.plugins.api import Plugin, Rows, Tensor, Veto
from tokenloom.worker.sampling.sampler import Logits


class TensorTap:
    """Decides which nodes the plugins see, and keeps their first failure for after the decode."""

    def __init__(self, plugins: list[Plugin]) -> None:
        self._plugins = plugins
        self._listeners: dict[str, list[Plugin]] = {}  # bounded by the graph's node names
        self._rows: list[Rows] = []
        self._failure: TensorCallback | None = None

    def watch(self, batch: Batch) -> None:
        """Starts passing nodes to the plugins for the decode of `batch`.

        Until the first call, only the names of the nodes are noted.
        """
        self._failure = None
        # The last layer has only the rows whose logits are wanted.
        self._rows = [rows_of(batch, range(len(batch.tokens))), rows_of(batch, batch.outputs)]

    def wants(self, name: str) -> bool:
        """Notes a node's name, and returns whether a plugin is to see that node in this decode."""
        if name not in self._listeners:
            self._listeners[name] = [
                plugin
                for plugin in self._plugins
                if any(fnmatchcase(name, pattern) for pattern in plugin.tensors)
            ]
        return bool(self._listeners[name] and self._rows) and self._failure is None

    def deliver(self, name: str, values: NDArray[Any]) -> None:
        """Gives a node's values, read-only, to each plugin that asked for it.

        `values` has ggml's four axes, the outermost first.
        """
        values.flags.writeable = False
        tensor = _with_rows(name, values, self._rows)
        for plugin in self._listeners[name]:
            plugin.on_tensor(tensor)

    def fail(self, name: str, failure: BaseException) -> None:
        """Keeps a failure at the node `name` for `raise_failure`, if it is the decode's first."""
        self._failure = self._failure or TensorCallback(name, failure)

    def raise_failure(self) -> None:
        """Raises the decode's first failure as `TensorCallback`, if there was one."""
        if failure := self._failure:
            raise failure from failure.failure

    def check_patterns(self) -> None:
        """Raises `StartupError` if a plugin's pattern matches none of the nodes seen so far."""
        for pattern in (pattern for plugin in self._plugins for pattern in plugin.tensors):
            if not any(fnmatchcase(name, pattern) for name in self._listeners):
                layers = [name for name in self._listeners if name.startswith("l_out-")]
                hint = f"; its layers are {layers[0]} to {layers[-1]}" if layers else ""
                raise StartupError(f"a plugin asks for {pattern!r}, which this model lacks{hint}")


class PluginHost:
    """A `Backend` that runs the plugins around each decode of another."""

    def __init__(
        self, backend: Backend, plugins: list[Plugin], tap: TensorTap | None, reorders_rows: bool
    ) -> None:
        self._backend = backend
        self._plugins = plugins
        self._tap = tap
        self._one_sequence_at_a_time = tap is not None and reorders_rows

    def decode(self, batch: Batch, meanwhile: Callable[[], object] | None = None) -> Logits:
        """Decodes `batch` between the plugins' hooks, and calls `meanwhile` after them all."""
        rows = rows_of(batch, range(len(batch.tokens)))
        self._run_hooks("before_decode", rows)
        if self._one_sequence_at_a_time:
            logits = self._decode_apart(batch)
        else:
            logits = self._decode_tapped(batch)
        # A tensor callback's failure has been raised by now, so it wins over a veto here.
        self._run_hooks("after_decode", rows)
        if meanwhile:
            meanwhile()
        return logits

    def _decode_tapped(self, batch: Batch) -> Logits:
        if self._tap is None:
            return self._backend.decode(batch)
        self._tap.watch(batch)
        try:
            return self._backend.decode(batch)
        finally:
            self._tap.raise_failure()

    def _decode_apart(self, batch: Batch) -> Logits:
        """Decodes one sequence at a time, so that each tensor's rows can be identified.

        llama.cpp would otherwise regroup a recurrent model's rows.
        """
        parts: list[Logits] = []
        for part in _by_sequence(batch):
            try:
                parts.append(self._decode_tapped(part).copy())
            except NoKvCacheSlot as error:
                if parts:  # too late to preempt and try the step again
                    raise Unknown(error.code, str(error)) from error
                raise
        return np.concatenate(parts)

    def _run_hooks(self, hook: str, rows: Rows) -> None:
        for plugin in self._plugins:
            try:
                getattr(plugin, hook)(rows)
            except Stop:
                raise
            except BaseException as error:  # a hook that breaks has not approved the step
                reason = str(error) if isinstance(error, Veto) else repr(error)
                raise VetoedByDecodeHook(f"{type(plugin).__name__}.{hook}: {reason}") from error


def rows_of(batch: Batch, indexes: Iterable[int]) -> Rows:
    """Returns the request ids, positions and tokens of the batch's rows at `indexes`."""
    chosen = list(indexes)
    return Rows(
        tuple(batch.owners[batch.slots[i]] for i in chosen),
        tuple(batch.positions[i] for i in chosen),
        tuple(batch.tokens[i] for i in chosen),
    )


def _with_rows(name: str, values: NDArray[Any], candidates: list[Rows]) -> Tensor:
    """Makes a `Tensor` of a node's values, with whichever of `candidates` matches its token axis.

    Tokens are on the outermost axis that is in use, and never on the innermost.
    """
    while values.ndim > 1 and len(values) == 1:
        values = values[0]
    everything, outputs = candidates
    if len(everything.tokens) == 1:
        return Tensor(name, values[np.newaxis], everything)
    if values.ndim == 1:
        values = values[np.newaxis]
    for rows in (everything, outputs):
        if len(values) == len(rows.tokens):
            return Tensor(name, values, rows)
    return Tensor(name, values, None)


def _by_sequence(batch: Batch) -> Iterator[Batch]:
    outputs = set(batch.outputs)
    for slot, group in groupby(range(len(batch.slots)), batch.slots.__getitem__):
        rows = list(group)
        part = Batch()
        part.owners, part.adapters, part.image = batch.owners, batch.adapters, batch.image
        tokens = batch.tokens[rows[0] : rows[-1] + 1]
        part.add(slot, batch.positions[rows[0]], tokens, len(outputs.intersection(rows)))
        yield part
