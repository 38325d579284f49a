"""The plugins that come with tokenloom."""

import logging
import os
from pathlib import Path

import numpy as np

from tokenloom.worker.plugins.api import Plugin, Rows, Tensor

log = logging.getLogger(__name__)

DUMP_FORMAT_VERSION = 1


class NanGuard(Plugin):
    """Fails the step at the first layer whose output holds a NaN or an infinity."""

    tensors = ("l_out-*", "result_norm")

    def on_tensor(self, tensor: Tensor) -> None:
        """Raises `FloatingPointError` if the tensor holds a NaN or an infinity."""
        finite = np.isfinite(tensor.values)
        if not finite.all():
            row = int(np.argwhere(~finite)[0][0])
            where = f", first at position {tensor.rows.positions[row]}" if tensor.rows else ""
            raise FloatingPointError(f"NaN or infinite activations{where}")


class HiddenStateDump(Plugin):
    """Writes one layer's output to `folder`, a .npz file for each step that succeeds."""

    def __init__(
        self, layer: int | str, folder: str = "hidden-states", max_mb: float | str = 1024
    ) -> None:
        self.tensors = (f"l_out-{int(layer)}",)
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._bytes_left = float(max_mb) * 2**20
        self._prefix = f"layer{int(layer)}-{os.urandom(4).hex()}"  # workers may share the folder
        self._files = 0
        self._seen: list[tuple[Tensor, Rows]] = []

    def before_decode(self, rows: Rows) -> None:
        """Discards what was collected in the previous step."""
        self._seen.clear()

    def on_tensor(self, tensor: Tensor) -> None:
        """Collects the layer's output, unless the dump has reached `max_mb`."""
        if tensor.rows and self._bytes_left > 0:
            self._seen.append((tensor, tensor.rows))

    def after_decode(self, rows: Rows) -> None:
        """Writes what the step collected to a new file, which appears only once it is whole."""
        if not self._seen:
            return
        path = self._folder / f"{self._prefix}-{self._files:08}.npz"
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            np.savez(
                file,
                version=DUMP_FORMAT_VERSION,
                hidden=np.concatenate([tensor.values for tensor, _ in self._seen]),
                request_ids=np.concatenate([seen.request_ids for _, seen in self._seen]),
                positions=np.concatenate([seen.positions for _, seen in self._seen]),
                tokens=np.concatenate([seen.tokens for _, seen in self._seen]),
            )
        partial.replace(path)
        self._files += 1
        self._bytes_left -= path.stat().st_size
        if self._bytes_left <= 0:
            log.warning("the hidden-state dump has reached max_mb, and writes no more")
