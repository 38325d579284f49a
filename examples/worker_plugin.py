"""A plugin that reports the size of a layer's output, and vetoes a step in which it explodes.

tokenloom serve --plugin examples.worker_plugin:NormWatch:layer=0,limit=1e6
"""

import sys

import numpy as np

from tokenloom.worker.plugins import Plugin, Rows, Tensor, Veto


class NormWatch(Plugin):
    def __init__(self, layer: str = "0", limit: str = "1e6") -> None:
        self.tensors = (f"l_out-{layer}",)
        self._limit = float(limit)
        self._largest = 0.0

    def before_decode(self, rows: Rows) -> None:
        self._largest = 0.0

    def on_tensor(self, tensor: Tensor) -> None:
        self._largest = max(self._largest, float(np.linalg.norm(tensor.values, axis=-1).max()))

    def after_decode(self, rows: Rows) -> None:
        print(f"{len(rows.positions)} rows, largest norm {self._largest:.1f}", file=sys.stderr)
        if self._largest > self._limit:
            raise Veto(f"a hidden state is larger than {self._limit:g}")
