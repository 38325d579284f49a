"""`/v1/completions`: one prompt or several, with their echoes and logprobs."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from tokenloom import Chunk, InvalidRequest, ModelInfo, RouterClient, Tokenized
from tokenloom.frontend.openai import logprobs
from tokenloom.frontend.openai.api_request import ApiRequest, Caller, Part
from tokenloom.frontend.openai.bodies import CompletionBody, Json, convert, read_body
from tokenloom.frontend.openai.merging import merged
from tokenloom.frontend.openai.tokens import has_added_bos
from tokenloom.protocol import limits
from tokenloom.protocol.validation import check_fits

_DEFAULT_MAX_TOKENS = 16  # OpenAI's

_Parts = AsyncGenerator[tuple[int, Any], None]  # each with the number of its choice


class CompletionRequest(ApiRequest):
    """A text completion, which is one call to the router for each of its prompts."""

    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, client: RouterClient, given: Any, caller: Caller) -> None:
        self._body = body = read_body(given, CompletionBody)
        super().__init__(client, body, caller)
        self._given = _separate_prompts(body.prompt)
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

    async def _choices(self) -> list[Json]:
        async with aclosing(await self._start(stream=False)) as answers:
            async for number, answer in answers:
                self._note(number, answer)
        return [self._new_choice(number).add(part) for number, part in sorted(self._latest.items())]

    async def _deltas(self) -> AsyncGenerator[tuple[int, Chunk, Json], None]:
        choices: dict[int, _TextChoice] = {}
        async with aclosing(await self._start(stream=True)) as chunks:
            async for number, chunk in chunks:
                if number not in choices:
                    choices[number] = self._new_choice(number)
                yield number, chunk, choices[number].add(chunk)

    async def _start(self, stream: bool) -> _Parts:
        if len(self._given) > 1 or self._body.echo or self._body.logprobs is not None:
            await self._tokenize()
        self.sent_at = time.time()
        each = [self._answer(which, stream) for which in range(len(self._given))]
        return each[0] if len(each) == 1 else merged(each)

    async def _tokenize(self) -> None:
        """Gets the ids for echoes and logprobs, and refuses all prompts if one is too long."""
        first, *others = self._given
        tokenize, tenant = self._client.tokenize, self._options["tenant"]
        head = await tokenize(first, model=self._body.model, tenant=tenant)
        rest = (tokenize(each, model=head.model.name, tenant=tenant) for each in others)
        self._tokenized = [head, *await asyncio.gather(*rest)]
        self._prompt_tokens = {which: len(each.ids) for which, each in enumerate(self._tokenized)}
        if context := head.model.max_model_len:
            asked = convert(self._options["max_new_tokens"], int, "max_tokens")
            check_fits(max(self._prompt_tokens.values()), asked, context)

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
        self, given: str | list[int], prompt: Tokenized | None, body: CompletionBody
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

    def add(self, part: Part) -> Json:
        """Returns the choice for a whole answer, or for its next chunk."""
        text, self._echo = self._echo + part.text, ""
        scores = self._scores(part, self._scored_by) if self._scored_by else None
        ids = {"token_ids": part.token_ids} if self._wants_ids else {}
        return {"text": text, "logprobs": scores, "finish_reason": part.finish_reason, **ids}

    def _scores(self, part: Part, model: ModelInfo) -> Json:
        """Lays out logprobs. An end token has one too, since evaluation harnesses count them."""
        prompt = logprobs.of_prompt(part)
        hidden = frozenset() if self._shows_controls else model.control_ids
        pieces = self._echo_parts[: len(prompt)]
        pieces += [b"" if token in hidden else model.pieces[token] for token in part.token_ids]
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # characters begun
        return logprobs.text_layout(prompt + logprobs.of_answer(part), offsets, model)


def _separate_prompts(given: Any) -> list[str | list[int]]:
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [given]
    if any(isinstance(item, int) for item in given):
        raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either")
    return list(given)
