"""The kinds of model, by the one task that each of them does."""

from typing import Literal

from tokenloom.protocol.errors import InvalidRequest

ModelTask = Literal["generate", "embed", "rerank"]

_ABILITIES = {
    "generate": "generate text",
    "embed": "make embeddings",
    "rerank": "rerank documents",
}
_WAYS_IN = {
    "generate": "/v1/chat/completions, /v1/completions or the client's chat and generate",
    "embed": "/v1/embeddings or the client's embed",
    "rerank": "/v1/rerank or the client's rerank",
}


def wrong_task(model: str, can: ModelTask, asked: ModelTask) -> InvalidRequest:
    """Makes the error that says what a model can do, for a call that asked it for another task."""
    return InvalidRequest(
        f"{model} cannot {_ABILITIES[asked]}; it can {_ABILITIES[can]}, through {_WAYS_IN[can]}"
    )
