"""`/v1/completions`: one prompt or several, with their echoes and logprobs."""

import asyncio
import time
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any

from tokenloom import (
    Chunk,
    DeadlineExceeded,
    InvalidRequest,
    ModelInfo,
    Overloaded,
    RouterClient,
    Tokenized,
)
from tokenloom.frontend.openai import logprobs
from tokenloom.frontend.openai.api_request import ApiRequest, Caller, Part
from tokenloom.frontend.openai.bodies import CompletionBody, Json, convert, read_body
from tokenloom.frontend.openai.merging import merged
from tokenloom.frontend.openai.tokens import has_added_bos
from tokenloom.protocol import limits
from tokenloom.protocol.model_info import vocabulary_of
from tokenloom.protocol.options import CallOptions
from tokenloom.protocol.validation import check_fits

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_TOKENIZED_AT_ONCE = 32
_CALL_BYTES = 8 << 10  # of memory, for each prompt's task and call
_SAVED_PER_ID = 56  # of memory, by an array over a list

_Parts = AsyncGenerator[tuple[int, Any], None]  # each with the number of its choice


class CompletionRequest(ApiRequest):
    """A text completion, which is one call to the router for each of its prompts."""

    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, client: RouterClient, given: Any, caller: Caller) -> None:
        self._body = body = read_body(given, CompletionBody)
        super().__init__(client, body, caller)
        self._given = _separate_prompts(body.prompt)
        body.prompt = ""  # so that its lists can go
        self._tokenized: list[Tokenized] = []
        if (count := len(self._given) * self._n) > limits.MAX_HTTP_ANSWERS:
            raise InvalidRequest(
                f"the prompts times n make {count} answers, and the limit is "
                f"{limits.MAX_HTTP_ANSWERS}; send several requests"
            )
        if body.best_of not in (None, self._n):
            raise InvalidRequest("best_of is not supported; ask for n answers with their logprobs")
        self._options.setdefault("max_new_tokens", _DEFAULT_MAX_TOKENS)
        if body.logprobs is not None:
            self._options |= {"logprobs": body.logprobs}
            self._options |= {"logprob_start_len": 0} if body.echo else {}

    def _extra_bytes(self) -> int:
        ids = sum(len(each) for each in self._given if not isinstance(each, str))
        saved = 0 if self._needs_tokens else ids * _SAVED_PER_ID
        return len(self._given) * (super()._extra_bytes() + _CALL_BYTES) - saved

    @property
    def _needs_tokens(self) -> bool:
        return len(self._given) > 1 or self._body.echo or self._body.logprobs is not None

    async def _choices(self) -> list[Json]:
        if self._body.logprobs is not None:
            return await self._scored_choices()
        async with aclosing(self._parts(stream=False)) as answers:
            async for number, answer in answers:
                self._note(number, answer)
        return [await self._new_choice(n).add(part) for n, part in sorted(self._latest.items())]

    async def _scored_choices(self) -> list[Json]:
        """Joins the deltas of a stream, so that their logprobs are encoded a few at a time."""
        choices: dict[int, Json] = {}
        async with aclosing(self._deltas()) as deltas:
            async for number, chunk, delta in deltas:
                self._note(number, chunk)
                logprobs.strip(chunk)
                scores = delta["logprobs"]
                self._keep(scores["top_logprobs"])
                if (choice := choices.setdefault(number, delta)) is not delta:
                    for name in delta.keys() & {"text", "token_ids"}:
                        choice[name] += delta[name]
                    for name, column in scores.items():
                        choice["logprobs"][name] += column
                    choice["finish_reason"] = delta["finish_reason"]
                await asyncio.sleep(0)  # many may have piled up
        return [choice for _, choice in sorted(choices.items())]

    async def _deltas(self) -> AsyncGenerator[tuple[int, Chunk, Json], None]:
        choices: dict[int, _TextChoice] = {}
        async with aclosing(self._parts(stream=True)) as chunks:
            async for number, chunk in chunks:
                if number not in choices:
                    choices[number] = self._new_choice(number)
                yield number, chunk, await choices[number].add(chunk)

    async def _parts(self, stream: bool) -> _Parts:
        """Yields the parts of all the answers. It starts again if a rollout changes the ids."""
        has_begun = False
        while True:
            try:
                async with aclosing(await self._start(stream)) as parts:
                    async for part in parts:
                        has_begun = True
                        yield part
                return
            except Overloaded:
                await self._refuse_if_it_never_fits()
                raise
            except InvalidRequest:
                if has_begun or not await self._has_vocabulary_changed():
                    raise

    async def _start(self, stream: bool) -> _Parts:
        if self._needs_tokens:
            await self._tokenize_in_time()
        self.sent_at = time.time()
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
        """Gets the ids for echoes and logprobs, and refuses all prompts if one is too long."""
        first, *others = self._given
        tokenize, tenant = self._client.tokenize, self._options["tenant"]
        head = await tokenize(first, model=self._body.model, tenant=tenant)
        self._tokenized = [head]
        for start in range(0, len(others), _TOKENIZED_AT_ONCE):
            some = others[start : start + _TOKENIZED_AT_ONCE]
            calls = (tokenize(each, model=head.model.name, tenant=tenant) for each in some)
            self._tokenized += await asyncio.gather(*calls)
        self._prompt_tokens = {which: len(each.ids) for which, each in enumerate(self._tokenized)}
        if context := head.model.max_model_len:
            asked = convert(self._options["max_new_tokens"], int, "max_tokens")
            check_fits(max(self._prompt_tokens.values()), asked, context)
        texts = zip(self._given, self._tokenized, strict=True)
        self._grow(sum(len(e.ids) for text, e in texts if isinstance(text, str)) * _SAVED_PER_ID)

    async def _has_vocabulary_changed(self) -> bool:
        if not self._tokenized or not all(isinstance(each, str) for each in self._given):
            return False
        now = await self._client.describe(self._body.model)
        used = {vocabulary_of(each.model.fingerprint) for each in self._tokenized}
        return used != {vocabulary_of(now.fingerprint)}

    async def _refuse_if_it_never_fits(self) -> None:
        if len(self._given) > 1:
            count, most = (
                len(self._given) * self._n,
                (await self._client.status()).max_tenant_requests,
            )
            if count > most > 0:
                raise InvalidRequest(
                    f"the prompts times n make {count} answers, and the router holds {most} for "
                    "one tenant; send several requests, or raise --max-requests"
                )

    async def _answer(self, which: int, stream: bool) -> _Parts:
        prompt, options, first = self._given[which], self._options, which * self._n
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

    def _new_choice(self, number: int) -> "_TextChoice":
        which = number // self._n
        tokenized = self._tokenized[which] if self._tokenized else None
        return _TextChoice(self._given[which], tokenized, self._body)


class _TextChoice:
    def __init__(
        self, given: str | Sequence[int], prompt: Tokenized | None, body: CompletionBody
    ) -> None:
        self._scored_by = prompt.model if prompt and body.logprobs is not None else None
        self._wants_ids = body.return_token_ids
        self._shows_controls = body.options.get("skip_special_tokens") is False
        self._echo, self._echo_parts, self._offset = "", [], 0
        if prompt and (body.echo or self._scored_by):
            text = given if isinstance(given, str) else prompt.model.decode(given)
            self._offset = 0 if body.echo else len(text)
            self._echo = text if body.echo else ""
        if prompt and body.echo and self._scored_by:
            self._echo_parts = prompt.model.spell(prompt.ids)
            if isinstance(given, str) and has_added_bos(given, prompt):
                self._echo_parts[0] = b""

    async def add(self, part: Part) -> Json:
        """Returns the choice for a whole answer, or for its next chunk."""
        text, self._echo = self._echo + part.text, ""
        scores = await self._scores(part, self._scored_by) if self._scored_by else None
        ids = {"token_ids": part.token_ids} if self._wants_ids else {}
        return {"text": text, "logprobs": scores, "finish_reason": part.finish_reason, **ids}

    async def _scores(self, part: Part, model: ModelInfo) -> Json:
        """Lays out logprobs. An end token has one too, since evaluation harnesses count them."""
        scored = len(part.input_token_logprobs[1]) if part.input_token_logprobs else 0
        hidden = frozenset() if self._shows_controls else model.control_ids
        pieces = self._echo_parts[:scored]
        pieces += [b"" if token in hidden else model.pieces[token] for token in part.token_ids]
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # characters begun
        rows = chain(logprobs.of_prompt(part), logprobs.of_answer(part))
        return await logprobs.text_layout(rows, offsets, model)


def _separate_prompts(given: Any) -> list[str | Sequence[int]]:
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [_compact(given)]
    if any(isinstance(item, int) for item in given):
        raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either")
    return list(map(_compact, given))


def _compact(prompt: str | list[int]) -> str | Sequence[int]:
    """Keeps token ids in a tenth of the memory, unless one is too large to be a token's."""
    with suppress(OverflowError):
        return prompt if isinstance(prompt, str) else array("i", prompt)
    return prompt
