"""What a worker tells a router of its model, whichever task that does."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from tokenloom.models.llama.header import without_tensors
from tokenloom.models.parts import sample_of
from tokenloom.models.tokenizer import short_hash, vocabulary_hash
from tokenloom.protocol.engine.handshake import RouterFacts, WorkerFacts
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model

log = logging.getLogger(__name__)


class Identity:
    """A loaded model's names and digests, and the rest of its `WorkerFacts`."""

    def __init__(
        self, path: Path, model: Model, config: WorkerConfig, started: float, variant: str = ""
    ) -> None:
        """`variant` has whatever else changes every answer, and so makes another revision."""
        self._model, self._config, self._started = model, config, started
        self._path = path
        # Read now, because an upgrade may put another file at the same path.
        self._header = without_tensors(path, model.overrides)
        settings = repr(sorted((model.rope | model.overrides).items())) + variant
        label = config.revision and short_hash((config.revision + variant).encode())
        self.names = WorkerFacts(
            model=config.first_alias or model.name,
            name=config.name or "",
            header_hash=label or self._header_hash,
            weights_hash=label or short_hash(self._weights_sample + settings.encode()),
        )

    @property
    def sample(self) -> bytes:
        """Digests of the file itself, whatever its label. It must be read at start-up."""
        return self._header_hash.encode() + self._weights_sample

    @cached_property
    def _header_hash(self) -> str:
        return short_hash(self._header)

    @cached_property
    def _weights_sample(self) -> bytes:
        return sample_of(self._path)

    def facts_for(self, router: RouterFacts, **own: Any) -> WorkerFacts:
        """Returns the facts for one of our routers, with those that only its task has."""
        config, model = self._config, self._model
        if router.version < 2 and (config.aliases or config.template_args):
            log.warning("upgrade the router: it ignores aliases and the template's arguments")
        if router.version < 3 and any(map(own.get, ("task", "adapters", "projector"))):
            log.warning("upgrade the router: it has no embeddings, images or adapters")
        if router.version < 4 and config.role != "both":
            log.warning("upgrade the router: it ignores --role")
        return structs.replace(
            self.names,
            aliases=config.aliases,
            device=model.describe_placement(),
            kernels=model.kernels.name,
            vocabulary_hash=vocabulary_hash(model.tokenizer.pieces),
            vocabulary=self._header if router.needs_vocabulary else b"",
            age_seconds=time.monotonic() - self._started,
            **own,
        )
