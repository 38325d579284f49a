"""What a pool's workers offer beside their weights: a task, LoRA adapters and a projector."""

from collections import Counter
from collections.abc import Iterable

from tokenloom.protocol import adapters, limits
from tokenloom.protocol.adapters import Adapter
from tokenloom.protocol.engine import images
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, TokenloomError
from tokenloom.protocol.status import AdapterStatus
from tokenloom.protocol.tasks import ModelTask
from tokenloom.router.records.workers import Worker

_MOST_REMEMBERED = 4 * limits.MAX_ADAPTERS


class Offers:
    """Where workers have different files for one purpose, new calls get the latest worker's.

    An adapter's name outlasts its workers, so that a call for it never gets the base model.
    """

    def __init__(self) -> None:
        self.task: ModelTask = "generate"
        self.dimensions = 0
        self.adapters: dict[str, Adapter] = {}  # by name, in the order of their numbers
        self.projector = ""
        self._holders = Counter[str]()  # of each adapter, by digest

    def update(self, workers: Iterable[Worker]) -> None:
        """Takes stock of the workers that are there now, given in the order that they joined."""
        self._holders.clear()
        self.projector = ""
        for facts in (each.ready.tokenloom for each in workers):
            if facts:
                self.task, self.dimensions = facts.task, facts.dimensions
                self.projector = facts.projector or self.projector
                for adapter in facts.adapters[: limits.MAX_ADAPTERS]:
                    self.adapters[adapter.name] = adapter
                    self._holders[adapter.digest] += 1
        if len(self.adapters) > _MOST_REMEMBERED:
            self.adapters = {n: a for n, a in self.adapters.items() if self._holders[a.digest]}

    def explain_lack(self, model: str, feature: str) -> TokenloomError | None:
        """Says which adapter or projector a missing feature stands for, if it is either."""
        if feature.startswith(images.FEATURE_PREFIX):
            return no_images(model)
        if feature.startswith(adapters.FEATURE_PREFIX):
            digest = feature.removeprefix(adapters.FEATURE_PREFIX)
            name = next((n for n, each in self.adapters.items() if each.digest == digest), digest)
            return RequestFailed(
                f"no worker of {model!r} has the adapter {name!r} now; start one with --lora"
            )
        return None

    def adapter_status(self, requests: Counter[str]) -> list[AdapterStatus]:
        """Describes the adapters. `requests` counts those that each has had, by name."""
        return [
            AdapterStatus(name, each.default_scale, self._holders[each.digest], requests[name])
            for name, each in self.adapters.items()
        ]


def no_images(model: str) -> InvalidRequest:
    """Makes the error for an image that no worker of a model has a projector for."""
    return InvalidRequest(
        f"{model!r} takes only text; leave the images out, or give its workers --mmproj FILE"
    )
