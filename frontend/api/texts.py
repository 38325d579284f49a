"""A request that continues one prompt or several, each in a call of its own."""

import asyncio
import time
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from tokenloom import DeadlineExceeded, InvalidRequest, Overloaded, Tokenized
from tokenloom.frontend.api.bodies import Body
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.merging import merged
from tokenloom.frontend.api.request import ApiRequest
from tokenloom.frontend.api.tokenizing import a_few_at_once, tokenize_mixed
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import InfillPrompt
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.protocol.options import CallOptions
from tokenloom.protocol.validation import check_fits

_CALL_BYTES = 8 << 10  # of memory, for each prompt's task and call
_SAVED_PER_ID = 56  # of memory, by an array over a list


class Mixed(NamedTuple):
    """One prompt that is made of texts and token ids."""

    parts: list[int | str]


Prompt = str | InfillPrompt | Mixed | Sequence[int]
Parts = AsyncGenerator[tuple[int, Any], None]  # chunks or completions, each with its number


def read_prompts(given: str | list[Any]) -> list[Prompt]:
    """Reads a text, a list with token ids in it, or a list of either."""
    if isinstance(given, str) or not given or int in map(type, given):
        return [_read_prompt(given)]
    return list(map(_read_prompt, given))


class TextRequest(ApiRequest):
    """Its answers are numbered prompt by prompt."""

    def __init__(self, caller: Caller, body: Body, prompts: list[Prompt], needs_ids: bool) -> None:
        super().__init__(caller, body)
        self._given = prompts
        self._needs_ids = needs_ids or len(prompts) > 1 or isinstance(prompts[0], Mixed)
        self._tokenized: list[Tokenized] = []
        if (count := len(prompts) * self._n) > limits.MAX_HTTP_ANSWERS:
            raise InvalidRequest(
                f"the prompts times n make {count} answers, and the limit is "
                f"{limits.MAX_HTTP_ANSWERS}; send several requests"
            )

    def _extra_bytes(self) -> int:
        ids = sum(len(each) for each in self._given if isinstance(each, array))
        saved = 0 if self._needs_ids else ids * _SAVED_PER_ID
        return len(self._given) * (super()._extra_bytes() + _CALL_BYTES) - saved

    async def _parts(self, stream: bool) -> Parts:
        """Yields the parts of all the answers. It starts again if a rollout changes the ids."""
        has_begun, options = False, self._options
        while True:
            try:
                self._options = dict(options)
                async with aclosing(await self._start(stream)) as parts:
                    async for number, part in parts:
                        has_begun = True
                        self.usage.note(number, part)
                        yield number, part
                return
            except Overloaded:
                await self._refuse_if_it_never_fits()
                raise
            except InvalidRequest:
                if has_begun or not await self._has_vocabulary_changed():
                    raise

    async def _start(self, stream: bool) -> Parts:
        if self._needs_ids:
            await self._tokenize_in_time()
        await self._settle_options(self._tokenized[0].model if self._tokenized else None)
        self.usage.sent_at = time.time()
        each = [self._answer(which, stream) for which in range(len(self._given))]
        return each[0] if len(each) == 1 else merged(each)

    async def _tokenize_in_time(self) -> None:
        seconds = CallOptions.read({"deadline": self._options.get("deadline")}).deadline
        started = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                await self._tokenize()
        except TimeoutError:
            raise DeadlineExceeded("the request did not finish by its deadline") from None
        if seconds:
            self._options["deadline"] = max(seconds - (time.monotonic() - started), 1e-3)

    async def _tokenize(self) -> None:
        """Gets the prompts' ids, and refuses them all if one is too long."""
        first, *others = self._given
        head = await self._ids_of(first, self._model_name)
        rest = await a_few_at_once(lambda each: self._ids_of(each, head.model.name), others)
        self._tokenized = [head, *rest]
        lengths = [len(each.ids) for each in self._tokenized]
        self.usage.prompt_tokens = dict(enumerate(lengths))
        if context := head.model.max_model_len:
            check_fits(max(lengths), 0 if self._options.get("max_new_tokens") == 0 else 1, context)
        rows = zip(self._given, lengths, strict=True)
        self._grow(sum(size for each, size in rows if not isinstance(each, array)) * _SAVED_PER_ID)

    async def _ids_of(self, prompt: Prompt, model: str) -> Tokenized:
        if isinstance(prompt, Mixed):
            return await tokenize_mixed(self.caller, model, prompt.parts, keeps_bos=True)
        return await self._client.tokenize(prompt, model=model, tenant=self.caller.tenant)

    async def _has_vocabulary_changed(self) -> bool:
        if not (self._tokenized and all(isinstance(e, str | InfillPrompt) for e in self._given)):
            return False
        now = await self.caller.describe(self._model_name)
        used = {vocabulary_of(each.model.fingerprint) for each in self._tokenized}
        return used != {vocabulary_of(now.fingerprint)}

    async def _refuse_if_it_never_fits(self) -> None:
        if len(self._given) > 1:
            count = len(self._given) * self._n
            most = (await self.caller.status()).max_tenant_requests
            if count > most > 0:
                raise InvalidRequest(
                    f"the prompts times n make {count} answers, and the router holds {most} for "
                    "one tenant; send several requests, or raise --max-requests"
                )

    async def _answer(self, which: int, stream: bool) -> Parts:
        prompt: Any = self._given[which]
        options, first = self._options, which * self._n
        if self._tokenized:
            prompt, model = self._tokenized[which]
            options = options | {"model": model}
        if stream:
            async with aclosing(self._client.stream(prompt, **options)) as chunks:
                async for chunk in chunks:
                    yield first + chunk.index, chunk
        else:
            done = await self._client.generate(prompt, **options)
            for number, answer in enumerate(done.choices, first):
                yield number, answer


def _read_prompt(given: Any) -> Prompt:
    match given:
        case str():
            return given
        case {"multimodal_data": data} if data:
            raise InvalidRequest("multimodal_data is not supported; send images in a chat")
        case {"prompt_string": str(text)}:
            return text
        case list() if (kinds := set(map(type, given))) <= {int, str}:
            if str in kinds:
                return Mixed(given)
            with suppress(OverflowError):  # the client refuses an id that is too large
                return array("i", given)  # in a tenth of the memory
            return given
    raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either")
