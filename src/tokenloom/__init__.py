"""A serving cluster for GGUF language models. These names are its Python interface."""

from tokenloom.protocol.client_wire import Chunk, InfillPrompt, Origin, PromptProgress
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    RequestFailed,
    RouterUnavailable,
    TokenloomError,
    Unauthorized,
    UnknownModel,
)
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.status import (
    AdapterStatus,
    ClusterStatus,
    ModelStatus,
    TenantStatus,
    TenantUsage,
    WorkerStatus,
)
from tokenloom.router.chat.events import (
    ChatEnd,
    ChatEvent,
    ChatProgress,
    ChatStart,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from tokenloom.router.client.asynchronous import RouterClient, Tokenized
from tokenloom.router.client.blocking import BlockingRouterClient
from tokenloom.router.client.chat_reply import ChatReply, ToolCall
from tokenloom.router.client.completion import Completion
from tokenloom.router.client.embeddings import Embeddings, Ranked, Ranking

__all__ = [
    "AdapterStatus",
    "BlockingRouterClient",
    "ChatEnd",
    "ChatEvent",
    "ChatProgress",
    "ChatReply",
    "ChatStart",
    "Chunk",
    "ClusterStatus",
    "Completion",
    "DeadlineExceeded",
    "Embeddings",
    "FinishDetails",
    "InfillPrompt",
    "InvalidRequest",
    "ModelInfo",
    "ModelStatus",
    "Origin",
    "Overloaded",
    "PromptProgress",
    "Ranked",
    "Ranking",
    "ReasoningDelta",
    "RequestFailed",
    "RouterClient",
    "RouterUnavailable",
    "TenantStatus",
    "TenantUsage",
    "TextDelta",
    "Tokenized",
    "TokenloomError",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallStart",
    "Unauthorized",
    "UnknownModel",
    "WorkerStatus",
]
