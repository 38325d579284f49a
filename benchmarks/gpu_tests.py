"""A pytest plugin for `gpu_check`: models go on its device, and a test fails if one stays off."""

from pathlib import Path

import pytest

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import endpoints, is_placed
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.placement import Placement
from tokenloom.worker.startup import caches

_PLACING = ("gpu_layers", "cpu_moe", "n_cpu_moe", "override_tensor", "device")


def pytest_configure() -> None:
    check_config, load = WorkerConfig.__post_init__, Model.__init__

    def add_endpoints(config: WorkerConfig) -> None:
        object.__setattr__(config, "rpc", config.rpc or endpoints())
        check_config(config)

    def load_and_check(
        model: Model,
        path: Path,
        config: WorkerConfig | None = None,
        placement: Placement | None = None,
        is_outline: bool = False,
    ) -> None:
        load(model, path, config, placement, is_outline)
        # Fitting tries outlines in places that it then rejects.
        if not (is_outline or _chooses_place(config) or is_placed(model.describe_placement())):
            pytest.fail(f"{path.name} has {model.describe_placement()}")

    WorkerConfig.__post_init__, Model.__init__ = add_endpoints, load_and_check
    # An RPC device stands for a card here, so its state is saved to the host as a card's is.
    pytest.MonkeyPatch().setattr(caches, "_is_remote", lambda _: False)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    outcomes = ("passed", "failed", "error", "skipped")
    terminalreporter.write_line("")
    report(**{outcome: len(terminalreporter.stats.get(outcome, ())) for outcome in outcomes})


def _chooses_place(config: WorkerConfig | None) -> bool:
    return config is not None and any(
        getattr(config, name) != getattr(WorkerConfig, name) for name in _PLACING
    )
