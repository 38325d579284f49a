"""`/v1/embeddings`, and llama-server's `/embeddings`."""

import asyncio
import binascii
from typing import Any

import msgspec
from msgspec import Raw

from tokenloom import Embeddings, InvalidRequest
from tokenloom.frontend.api.bodies import Json, read_body
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.request import ModelRequest
from tokenloom.frontend.retrieval.bodies import EmbeddingsBody

_NORMS: dict[int, bool | int] = {-1: False, 2: True}
_VALUES_PER_TURN = 1 << 16  # then the event loop's other tasks get theirs
_JSON_BYTES_PER_BYTE = 6  # of a vector


class OpenAiEmbeddings(ModelRequest):
    """A request for embeddings."""

    body_type = EmbeddingsBody
    is_bare = False  # its reply is llama-server's list, with each vector in a list of its own

    def __init__(self, caller: Caller, given: Any) -> None:
        super().__init__(caller)
        self._body = body = read_body(given, EmbeddingsBody, caller)
        if (body.input is None) == (body.content is None):
            raise InvalidRequest('give "input": a text, a list of token ids, or a list of either')
        self.is_bare |= body.input is None

    async def whole(self) -> Json | list[Json]:
        """Returns the reply as one value."""
        body, options = self._body, self._body.options(self.caller)
        options["normalize"] = _NORMS.get(body.embd_normalize, body.embd_normalize)
        inputs: Any = body.content if body.input is None else body.input
        made = await self.caller.client.embed(inputs, dimensions=body.dimensions, **options)
        self._grow(3 * _JSON_BYTES_PER_BYTE * len(made.data))  # with the copies that sending makes
        vectors = enumerate(await self._encoded(made))
        if self.is_bare:
            return [{"index": number, "embedding": [vector]} for number, vector in vectors]
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": n, "embedding": v} for n, v in vectors],
            "model": made.origin.model,
            "usage": {"prompt_tokens": made.prompt_tokens, "total_tokens": made.prompt_tokens},
        }

    async def _encoded(self, made: Embeddings) -> list[Raw | str]:
        """Returns each vector as its JSON or in base64, without holding all as Python's floats."""
        values, width = memoryview(made.data).cast("f"), made.dimensions
        as_base64 = self._body.encoding_format == "base64" and not self.is_bare
        vectors: list[Raw | str] = []
        for start in range(0, len(values), width):
            vector = values[start : start + width]
            if as_base64:
                vectors.append(binascii.b2a_base64(vector, newline=False).decode())
            else:
                vectors.append(Raw(msgspec.json.encode(vector.tolist())))
            if start and start % _VALUES_PER_TURN < width:
                await asyncio.sleep(0)
        return vectors


class LlamaEmbeddings(OpenAiEmbeddings):
    """A request for embeddings in llama-server's own layout."""

    is_bare = True
