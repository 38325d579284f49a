"""Which projector a worker loads, if any."""

import logging
from pathlib import Path

from tokenloom.models.llama.header import read_values
from tokenloom.models.projectors import projector_beside
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import NO_PROJECTOR, WorkerConfig
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.projector import Projector

log = logging.getLogger(__name__)


def find_projector(model: Path, config: WorkerConfig) -> Path | None:
    """Returns the file of --mmproj, or else the one beside the model that could be used."""
    if config.mmproj:
        return None if config.mmproj == NO_PROJECTOR else Path(config.mmproj).expanduser()
    return None if config.has_head else projector_beside(model)


def open_projector(model: Model, config: WorkerConfig, threads: int) -> Projector | None:
    """Loads the model's projector. One that was only found, and fails, leaves it with text."""
    if (path := find_projector(model.path, config)) is None:
        return None
    try:
        if read_values(path, "general.architecture") != ["clip"]:
            raise StartupError(f"{path} is not a projector; give --mmproj a file named mmproj")
        projector = Projector(path, model, config, threads)
    except StartupError as error:
        if config.mmproj:
            raise
        log.warning("the model takes no images: %s", error)
        return None
    log.info("it takes images, with %s", path.name)
    return projector
