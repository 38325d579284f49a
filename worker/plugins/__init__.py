"""Decode hooks and tensor callbacks, which a worker loads with `--plugin module:object`."""

from tokenloom.worker.plugins.api import Plugin, Rows, Tensor, Veto
from tokenloom.worker.plugins.builtin import HiddenStateDump, NanGuard

__all__ = ["HiddenStateDump", "NanGuard", "Plugin", "Rows", "Tensor", "Veto"]
