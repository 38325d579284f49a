"""The paths that generate."""

from collections.abc import Callable
from typing import Any

from tokenloom import RouterClient
from tokenloom.frontend.openai.chat import ChatExchange
from tokenloom.frontend.openai.completions import TextExchange
from tokenloom.frontend.openai.exchange import Exchange

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

EXCHANGES: dict[str, Callable[[RouterClient, Any, str], Exchange]] = {
    CHAT: ChatExchange,
    COMPLETIONS: TextExchange,
}
