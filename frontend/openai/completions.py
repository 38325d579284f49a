"""`/v1/completions`."""

import asyncio
from typing import Any

from tokenloom import InvalidRequest, ModelInfo, RouterClient, Tokenized
from tokenloom.frontend.openai import logprobs
from tokenloom.frontend.openai.bodies import CompletionBody, Json, read_body
from tokenloom.frontend.openai.exchange import Exchange, Part
from tokenloom.frontend.openai.tokens import has_added_bos

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class TextExchange(Exchange):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, client: RouterClient, given: Any, request_id: str) -> None:
        self._body = body = read_body(given, CompletionBody)
        super().__init__(client, body, request_id)
        self._given = _separate_prompts(body.prompt)
        self._tokenized: list[Tokenized] = []
        self._check_count(len(self._given))
        if body.best_of not in (None, self._n):
            raise InvalidRequest("best_of is not supported; ask for n answers with their logprobs")
        self._options.setdefault("max_new_tokens", _DEFAULT_MAX_TOKENS)
        if body.logprobs is not None:
            self._options |= {"logprobs": body.logprobs}
            self._options |= {"logprob_start_len": 0} if body.echo else {}

    async def _prepare(self) -> ModelInfo:
        first, *others = self._given
        head = await self._client.tokenize(first, model=self._body.model)
        rest = (self._client.tokenize(each, model=head.model.name) for each in others)
        self._tokenized = [head, *await asyncio.gather(*rest)]
        self._prompts = [each.ids for each in self._tokenized]
        return head.model

    def _new_choice(self, number: int) -> "_TextChoice":
        which = number // self._n
        return _TextChoice(self._given[which], self._tokenized[which], self._body)


class _TextChoice:
    def __init__(self, given: str | list[int], prompt: Tokenized, body: CompletionBody) -> None:
        self._model = model = prompt.model
        self._wants_logprobs = body.logprobs is not None
        self._wants_ids = body.return_token_ids
        self._shows_controls = body.options.get("skip_special_tokens") is False
        self._echo, self._echo_parts, self._offset = "", [], 0
        if body.echo or self._wants_logprobs:
            text = given if isinstance(given, str) else model.decode(given)
            self._offset = 0 if body.echo else len(text)
            self._echo = text if body.echo else ""
        if body.echo and self._wants_logprobs:
            self._echo_parts = model.spell(prompt.ids)
            if isinstance(given, str) and has_added_bos(given, prompt):
                self._echo_parts[0] = b""

    def whole(self, answer: Part) -> Json:
        text, self._echo = self._echo + answer.text, ""
        scores = self._scores(answer) if self._wants_logprobs else None
        ids = {"token_ids": answer.token_ids} if self._wants_ids else {}
        return {"text": text, "logprobs": scores, "finish_reason": answer.finish_reason, **ids}

    def delta(self, part: Part) -> Json | None:
        choice = self.whole(part)
        return choice if any(choice.values()) else None

    def _scores(self, part: Part) -> Json:
        """An end token has its entry too: evaluation harnesses count on one for each token."""
        model, prompt = self._model, logprobs.of_prompt(part)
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
