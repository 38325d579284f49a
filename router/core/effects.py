"""All that the router's state can do to the world. Nothing here waits or calls back."""

from typing import Protocol

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.client_wire import ChatPrompt, TextPrompt
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.router.records.workers import WorkerKey


class Effects(Protocol):
    """The router's outputs. A send that fails comes back later as the loss of its recipient."""

    def send_peer(self, peer: bytes, payload: bytes) -> None:
        """Sends a message to a client or a detokenizer."""

    def send_worker(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> None:
        """Sends a message to a worker."""

    def load_tokenizer(self, model: str, source: TokenizerSource) -> None:
        """Starts a model's tokenizer. `vocabulary_loaded` follows."""

    def unload_tokenizer(self, model: str) -> None:
        """Stops a model's tokenizer, if it has one."""

    def tokenize(
        self, model: str, job: int, prompt: TextPrompt | ChatPrompt, template: str | None
    ) -> None:
        """Starts tokenizing a prompt. `prompt_encoded` follows, with the same `job`."""

    def cancel_tokenize(self, model: str, job: int) -> None:
        """Drops a job that has not begun. The result of one that has may still come."""
