"""All that the router's state can do to the world. Nothing here waits or calls back."""

from typing import Protocol

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.router.records.workers import WorkerKey
from tokenloom.router.tokenizer.jobs import PromptSettings
from tokenloom.runtime.tenants import Tenant


class Effects(Protocol):
    """The router's outputs. A send that fails comes back later as the loss of its recipient."""

    def send_peer(self, peer: bytes, payload: bytes) -> None:
        """Sends a message to a client or a detokenizer."""

    def send_worker(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> None:
        """Sends a message to a worker."""

    def load_tokenizer(self, key: str, source: TokenizerSource) -> None:
        """Starts a tokenizer. `vocabulary_loaded` follows, with the same `key`."""

    def expect_loads(self, are_coming: bool) -> None:
        """Says whether models load on demand, so that a call will wait for `load_tokenizer`."""

    def foresee_tokenizer(self, path: str) -> None:
        """Says which GGUF file the next `load_tokenizer` will most likely be of."""

    def unload_tokenizer(self, key: str) -> None:
        """Stops a tokenizer, if there is one with this key."""

    def tokenize(
        self, key: str, job: int, tenant: Tenant, prompt: bytes, settings: PromptSettings
    ) -> None:
        """Starts tokenizing an encoded prompt. `prompt_encoded` follows, with the same `job`."""

    def cancel_tokenize(self, key: str, job: int) -> None:
        """Stops all work on a job."""
