"""A pytest plugin for `gpu_check`: a test fails if a model that it loads is on the wrong device."""

from pathlib import Path

import pytest

from benchmarks.gpu_cases import report
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", choices=("cuda", "cpu"), default="cuda")


def pytest_configure(config: pytest.Config) -> None:
    load, on_gpu = Model.__init__, config.getoption("--backend") != "cpu"

    def load_and_check(model: Model, path: Path, config: WorkerConfig | None = None) -> None:
        load(model, path, config)
        is_chosen = config is not None and config.gpu_layers is not None
        if not is_chosen and model.gpu_layers != model.layers * on_gpu:
            pytest.fail(f"{path.name} has {model.placement}")

    Model.__init__ = load_and_check


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    outcomes = ("passed", "failed", "error", "skipped")
    terminalreporter.write_line("")
    report(**{outcome: len(terminalreporter.stats.get(outcome, ())) for outcome in outcomes})
