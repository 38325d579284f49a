"""Dividing a model's workers into those that read long prompts and those that decode."""

from dataclasses import replace

from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig


def check_split(config: WorkerConfig, workers: int, prefill_workers: int) -> None:
    """Raises `StartupError` unless so many of a model's workers can be kept for long prompts."""
    if not (workers and prefill_workers):  # none at all is how Ray's are removed
        return
    if prefill_workers >= workers:
        raise StartupError(
            f"--prefill-workers are some of the --workers, so give at least {prefill_workers + 1} "
            "of those"
        )
    if config.role != "both":
        raise StartupError("--prefill-workers gives each worker its role; leave out --role")
    if not config.takes_part_in_transfers:
        raise StartupError(
            "--prefill-workers needs --kv-transfer and --prefix-cache; leave them on"
        )


def with_roles(configs: list[WorkerConfig], prefill_workers: int) -> list[WorkerConfig]:
    """Gives the last workers the role prefill, and the others decode. One is left to decode."""
    decoding = max(len(configs) - prefill_workers, 1)
    if decoding >= len(configs):
        return configs
    return [
        replace(config, role="decode" if number < decoding else "prefill")
        for number, config in enumerate(configs)
    ]
