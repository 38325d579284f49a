"""One request and its reply, whole or as events: what chat and text completions share."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Protocol

from tokenloom import Chunk, Completion, ModelInfo, Origin, RouterClient
from tokenloom.frontend.openai.bodies import Body, Json, convert
from tokenloom.frontend.openai.errors import ApiError
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest

Part = Chunk | Completion  # of one answer: what is new, or all of it
Parts = AsyncGenerator[tuple[int, Part], None]  # each with the number of its choice

_MERGED_PARTS = 64


class Choice(Protocol):
    def whole(self, answer: Part) -> Json: ...

    def delta(self, part: Part) -> Json | None:
        """None if there is nothing to tell yet."""


def new_request_id() -> str:
    return secrets.token_hex(8)


class Exchange(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, client: RouterClient, body: Body, request_id: str) -> None:
        self.request_id = request_id
        self.is_streamed = body.stream
        self.origin: Origin | None = None
        self.tokenized_at: float | None = None  # by `time.time`
        self.first_part_at: float | None = None
        self._client = client
        self._stream_options = body.stream_options
        self._options: Any = dict(body.options, request_id=request_id)
        self._n = convert(body.options.get("n", 1), int, "n")
        self._prompts: list[list[int]] = []
        self._latest: dict[int, Part] = {}
        if body.response_format and (schema := body.response_format.wanted_schema()) is not None:
            if "json_schema" in self._options:
                raise InvalidRequest("give response_format or json_schema, not both")
            self._options["json_schema"] = schema

    async def whole(self) -> Json:
        head = await self._begin(self.whole_object)
        async with aclosing(self._parts(stream=False)) as parts:
            async for number, part in parts:
                self._note(number, part)
        choices = [
            {"index": number, **self._new_choice(number).whole(part)}
            for number, part in sorted(self._latest.items())
        ]
        worker = self.origin and self.origin.worker
        return {**head, "choices": choices, "usage": self.usage(), "worker": worker}

    async def events(self) -> AsyncGenerator[Json, None]:
        """Whatever is wrong with the request is raised before the first."""
        head, wants = await self._begin(self.event_object), self._stream_options
        choices: dict[int, Choice] = {}
        news: Json = {}
        async with aclosing(self._parts(stream=True)) as parts:
            async for number, part in parts:
                self._note(number, part)
                if part.origin:
                    news["worker"] = part.origin.worker
                if number not in choices:
                    choices[number] = self._new_choice(number)
                if delta := choices[number].delta(part):
                    if wants.include_usage:
                        news["usage"] = self.usage() if wants.continuous_usage_stats else None
                    yield {**head, "choices": [{"index": number, **delta}], **news}
                    news.clear()
        if wants.include_usage:
            yield {**head, "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        prompt = sum(map(len, self._prompts))
        completion = sum(part.completion_tokens for part in self._latest.values())
        cached: dict[int, int] = {}
        for number, part in self._latest.items():  # its later answers find what the first computed
            which = number // self._n
            cached[which] = min(part.cached_tokens, cached.get(which, part.cached_tokens))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(cached.values())},
        }

    @abstractmethod
    async def _prepare(self) -> ModelInfo:
        """Fill in the prompts, and the options that depend on the model."""

    @abstractmethod
    def _new_choice(self, number: int) -> Choice: ...

    def _check_count(self, prompts: int) -> None:
        if prompts * self._n > limits.MAX_HTTP_ANSWERS:
            raise InvalidRequest(
                f"the prompts times n make {prompts * self._n} answers, and the limit is "
                f"{limits.MAX_HTTP_ANSWERS}; send several requests"
            )

    async def _begin(self, kind: str) -> Json:
        model = await self._prepare()
        self._options["model"], self.tokenized_at = model.name, time.time()
        asked = convert(self._options.get("max_new_tokens", 1), int, "max_tokens")
        longest = max(map(len, self._prompts))
        if 0 < model.max_model_len < longest + asked:  # apps look for this wording and code
            raise ApiError(
                400,
                "context_length_exceeded",
                f"this model's maximum context length is {model.max_model_len} tokens, and the "
                f"request needs {longest} for the prompt and {asked} for the answer; shorten the "
                "prompt or lower max_tokens",
            )
        identity = f"{self.id_prefix}-{self.request_id}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": model.name}

    def _note(self, number: int, part: Part) -> None:
        self._latest[number] = part
        if part.origin:
            self.origin = part.origin
            self.first_part_at = self.first_part_at or time.time()

    def _parts(self, stream: bool) -> Parts:
        each = [self._answer(number, stream) for number in range(len(self._prompts))]
        return each[0] if len(each) == 1 else _merged(each)

    async def _answer(self, which: int, stream: bool) -> Parts:
        prompt, first = self._prompts[which], which * self._n
        if stream:
            async with aclosing(self._client.stream(prompt, **self._options)) as chunks:
                async for chunk in chunks:
                    yield first + chunk.index, chunk
        else:
            done = await self._client.generate(prompt, **self._options)
            for number, answer in enumerate(done.choices, first):
                yield number, answer


async def _merged(sources: list[Parts]) -> Parts:
    """The first failure ends them all."""
    queue = asyncio.Queue[tuple[int, Part] | Exception | None](_MERGED_PARTS)

    async def pump(source: Parts) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await queue.put(item)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    pumps = [asyncio.create_task(pump(source)) for source in sources]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
