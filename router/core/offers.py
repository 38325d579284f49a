"""What a pool's workers offer beside their weights: a task, LoRA adapters and a projector."""

from collections import Counter
from collections.abc import Collection

from tokenloom.protocol import adapters, limits
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.engine import images
from tokenloom.protocol.errors import InvalidRequest, RequestFailed
from tokenloom.protocol.status import AdapterStatus
from tokenloom.protocol.tasks import ModelTask
from tokenloom.router.records.workers import Worker

_MOST_REMEMBERED = 4 * limits.MAX_ADAPTERS
_FILES = (adapters.FEATURE_PREFIX, images.FEATURE_PREFIX)


class Offers:
    """Where workers have different files for one purpose, new calls get the latest worker's.

    An adapter's name outlasts its workers, so that a call for it never gets the base model.
    """

    def __init__(self) -> None:
        self.task: ModelTask = "generate"
        self.dimensions = 0
        self.adapters: dict[str, Adapter] = {}  # by name, in the order of their numbers
        self.projector = ""
        self.has_had_projector = False
        self._features: set[frozenset[str]] = set()  # of each kind of worker
        self._holders = Counter[str]()  # of each adapter, by digest

    def update(self, workers: Collection[Worker]) -> None:
        """Takes stock of the workers that are there now, given in the order that they joined."""
        self._features = {each.capabilities.features for each in workers}
        self._holders.clear()
        self.projector = ""
        for facts in (each.ready.tokenloom for each in workers):
            if facts:
                self.task, self.dimensions = facts.task, facts.dimensions
                self.projector = facts.projector or self.projector
                for adapter in facts.adapters[: limits.MAX_ADAPTERS]:
                    self.adapters[adapter.name] = adapter
                    self._holders[adapter.digest] += 1
        self.has_had_projector |= bool(self.projector)
        if len(self.adapters) > _MOST_REMEMBERED:
            self.adapters = {n: a for n, a in self.adapters.items() if self._holders[a.digest]}

    def explain_lack(self, model: str, features: frozenset[str]) -> RequestFailed | None:
        """Says so if no one worker has all the adapters and the projector among these features."""
        files = {each for each in features if each.startswith(_FILES)}
        if not files or any(files <= each for each in self._features):
            return None
        lacking = min(files.difference(*self._features), default="")
        if lacking.startswith(adapters.FEATURE_PREFIX):
            digest = lacking.removeprefix(adapters.FEATURE_PREFIX)
            name = next((n for n, each in self.adapters.items() if each.digest == digest), digest)
            return RequestFailed(
                f"no worker of {model!r} has the adapter {name!r} now; start one with --lora"
            )
        if lacking:
            return no_projector_now(model)
        return RequestFailed(
            f"no one worker of {model!r} has all the files that this request needs; start one "
            "with each --lora and any --mmproj"
        )

    def adapter_status(self, requests: Counter[str]) -> list[AdapterStatus]:
        """Describes the adapters. `requests` counts those that each has had, by name."""
        return [
            AdapterStatus(name, each.default_scale, self._holders[each.digest], requests[name])
            for name, each in self.adapters.items()
        ]


def no_projector_now(model: str) -> RequestFailed:
    """Makes the error for an image whose projector has gone with its workers. A retry may work."""
    return RequestFailed(f"no worker of {model!r} has the projector now; start one with --mmproj")


def no_images(model: str) -> InvalidRequest:
    """Makes the error for an image that no worker of a model has a projector for."""
    return InvalidRequest(
        f"{model!r} takes only text; leave the images out, or give its workers --mmproj FILE"
    )
