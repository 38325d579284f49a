"""All that the router's state can do to the world. Nothing here waits or calls back."""

from typing import Protocol

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.client_wire import ChatPrompt, TextPrompt
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.router.records import WorkerKey


class Effects(Protocol):
    """A send that fails comes back later as the loss of that peer or worker."""

    def send_peer(self, peer: bytes, payload: bytes) -> None:
        """To a client or a detokenizer."""

    def send_worker(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> None: ...

    def load_tokenizer(self, model: str, source: TokenizerSource) -> None: ...

    def unload_tokenizer(self, model: str) -> None: ...

    def tokenize(
        self, model: str, job: int, prompt: TextPrompt | ChatPrompt, template: str | None
    ) -> None: ...

    def cancel_tokenize(self, model: str, job: int) -> None: ...
