"""An answer that is sure to parse: python examples/structured_output.py"""

import os
from typing import Annotated, Literal

import msgspec

from tokenloom import BlockingRouterClient

ROUTER = os.environ.get("TOKENLOOM_ROUTER", "tcp://127.0.0.1:30400")


class Review(msgspec.Struct):  # or a pydantic model
    mood: Literal["positive", "negative"]
    stars: Annotated[int, msgspec.Meta(ge=1, le=5)]


question = "Rate this review, as JSON: The soup was wonderful."
with BlockingRouterClient(ROUTER) as client:
    reply = client.chat([{"role": "user", "content": question}], schema=Review, temperature=0)
print(reply.parsed)
