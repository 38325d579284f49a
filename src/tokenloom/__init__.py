"""A serving cluster for GGUF language models. These names are its Python interface."""

from tokenloom.protocol.client_wire import Chunk, ClusterStatus, WorkerStatus
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    RequestFailed,
    RouterUnavailable,
    TokenloomError,
)
from tokenloom.protocol.outputs import FinishDetails
from tokenloom.router.client.asynchronous import RouterClient
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.client.completion import Completion

__all__ = [
    "BlockingRouterClient",
    "Chunk",
    "ClusterStatus",
    "Completion",
    "DeadlineExceeded",
    "FinishDetails",
    "InvalidRequest",
    "Overloaded",
    "RequestFailed",
    "RouterClient",
    "RouterUnavailable",
    "TokenloomError",
    "WorkerStatus",
]
