"""The paths that generate, each with its kind of request."""

from collections.abc import Callable
from typing import Any

from tokenloom import RouterClient
from tokenloom.frontend.openai.api_request import ApiRequest, Caller
from tokenloom.frontend.openai.chat import ChatRequest
from tokenloom.frontend.openai.completions import CompletionRequest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

REQUESTS: dict[str, Callable[[RouterClient, Any, Caller], ApiRequest]] = {
    CHAT: ChatRequest,
    COMPLETIONS: CompletionRequest,
}
