"""A request in any API, and the frames of its stream if it generates."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from tokenloom import Chunk, InvalidRequest, ModelInfo
from tokenloom.frontend.api.bodies import Body, Json, convert
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.options import as_llama_server_has
from tokenloom.frontend.api.tokenizing import read_logit_bias
from tokenloom.frontend.api.usage import Usage
from tokenloom.protocol import limits

_ANSWER_BYTES, _ROW_BYTES = 2 << 10, 400  # of memory, beside their contents

_encode = msgspec.json.encode


def data_frame(data: object) -> bytes:
    """Makes a server-sent event with JSON for its data."""
    return b"data: %b\n\n" % _encode(data)


def typed_frame(data: Json) -> bytes:
    """Makes a server-sent event that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _encode(data))


class ModelRequest(ABC):
    """One request for a model's work. Making it checks the body, and `whole` runs it."""

    body_type: ClassVar[type[Struct]]
    is_streamed = False

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._grow: Callable[[int], None] = lambda _: None

    def count_memory(self, grow: Callable[[int], None]) -> None:
        """Tells `grow`, now and later, of the bytes that it takes beyond those of its body."""
        self._grow = grow
        grow(self._extra_bytes())

    @abstractmethod
    async def whole(self) -> Any:
        """Returns the reply as one value."""

    def _extra_bytes(self) -> int:
        return 0


class ApiRequest(ModelRequest):
    """A request that generates. If it is streamed, `events` runs it."""

    def __init__(self, caller: Caller, body: Body) -> None:
        super().__init__(caller)
        self.is_streamed = body.stream
        self._client = caller.client
        self._model_name = body.model
        self._wants_timings = body.timings_per_token
        self._n = convert(body.options.get("n", 1), int, "n")
        self.usage = Usage(self._n)
        self._options: Any = body.options | {
            "model": body.model,
            "request_id": caller.request_id,
            "tenant": caller.tenant,
            "model_defaults": True,
            "fit_to_context": True,
            "return_progress": body.return_progress and body.stream,
        }
        if not caller.is_llama_servers:  # where it has never had an effect
            self._options.pop("cache_prompt", None)
        self._logprob_bytes = 0

    @abstractmethod
    def events(self) -> AsyncGenerator[bytes, None]:
        """Yields the reply's frames. A fault in the request is raised before the first."""

    def failure(self, error: Json) -> bytes:
        """Returns the frames that end a stream with an error, given that error's body."""
        return data_frame(error)

    async def _settle_options(self, model: ModelInfo | None = None) -> None:
        """Fills in the options that depend on the model. Most requests have none."""
        if (bias := self._options.get("logit_bias")) is not None:
            self._options["logit_bias"] = await read_logit_bias(self.caller, self._model_name, bias)
        if self.caller.is_llama_servers:
            model = model or await self.caller.describe(self._model_name)
            self._options = as_llama_server_has(self._options, model)

    def _set_schema(self, schema: Json | None, owner: str) -> None:
        if schema is not None:
            if self._options.get("json_schema") is not None:
                raise InvalidRequest(f"give {owner} or json_schema, not both")
            self._options["json_schema"] = schema

    def _telemetry(self, number: int, chunk: Chunk) -> Json:
        """Returns the progress and the timings that the caller has asked for beside a chunk."""
        news = {"prompt_progress": self.usage.progress(number, chunk)} if chunk.progress else {}
        if self._wants_timings and chunk.completion_tokens:
            news["timings"] = self.usage.timings(number)
        return news

    def _extra_bytes(self) -> int:
        return min(self._n, limits.MAX_CHOICES) * _ANSWER_BYTES

    def _keep(self, rows: list[Raw]) -> list[Raw]:
        """Counts rows of logprobs that are kept for a whole reply, and returns them."""
        size = sum(map(len, rows))
        self._logprob_bytes += size
        if self._logprob_bytes > limits.MAX_REPLY_LOGPROB_BYTES:
            raise InvalidRequest(
                f"the reply's logprobs are over the limit of {limits.MAX_REPLY_LOGPROB_BYTES:,} "
                "bytes; stream it, or ask for fewer"
            )
        self._grow(3 * size + len(rows) * _ROW_BYTES)  # the reply is one copy, and sending another
        return rows
