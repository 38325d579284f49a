"""The inputs of an embedding model or a reranker, as the token ids that it was trained on."""

import re
from functools import cached_property

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Inputs
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.validation import check_in_vocabulary, check_input_count
from tokenloom.router.tokenizer.guard import MarkerGuard

_PLACES = re.compile(r"\{query\}|\{document\}")
_CUT = "shorten it, or ask to truncate"


class InputEncoder:
    """Tokenizes inputs, each between its model's special tokens, and cuts them if asked to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, inputs: Inputs, limit: int, truncate: bool | int) -> list[list[int]]:
        """Returns the ids of each input, of `limit` tokens at most. Raises `InvalidRequest`.

        A number as `truncate` is a lower limit, which for a reranker is on the document alone.
        """
        check_input_count(len(inputs.items))
        most = 0 if not truncate else limit if truncate is True else min(truncate, limit)
        query = None if inputs.query is None else self._tokenizer.encode(inputs.query, False)
        results, total = [], 0
        for number, item in enumerate(inputs.items):
            if inputs.query is None or query is None:
                name, ids = f"input {number}", self._single(item, most)
            elif isinstance(item, str):
                name = f"document {number} with the query"
                ids = self._pair(inputs.query, query, item, limit, most)
            else:
                raise InvalidRequest(f"document {number} must be a text")
            if isinstance(item, list):
                check_in_vocabulary(name, ids, len(self._tokenizer.pieces))
            if not ids:
                raise InvalidRequest(f"{name} is empty; give at least one token")
            if len(ids) > limit:
                fix = "shorten the query" if most else _CUT
                raise InvalidRequest(
                    f"{name} has {len(ids):,} tokens and the model takes {limit:,}; {fix}"
                )
            if (total := total + len(ids)) > limits.MAX_INPUT_TOKENS:
                raise InvalidRequest(
                    f"the inputs have over {limits.MAX_INPUT_TOKENS:,} tokens; send several calls"
                )
            results.append(ids)
        return results

    def _single(self, item: str | list[int], most: int) -> list[int]:
        opening, closing = self._tokenizer.framing
        if isinstance(item, list):  # the caller has framed it, or does not want it framed
            opening, closing = [], closing if item[len(item) - len(closing) :] == closing else []
            ids = item[: len(item) - len(closing)]
        else:
            ids = self._tokenizer.encode(item, True)
        if most:
            del ids[max(most - len(opening) - len(closing), 1) :]
        return opening + ids + closing

    def _pair(
        self, query: str, query_ids: list[int], text: str, limit: int, most: int
    ) -> list[int]:
        ids = self._tokenizer.encode(text, False)
        if self._tokenizer.rerank_template:
            return self._from_template(query, text, len(ids), limit, most)
        opening, closing = self._tokenizer.framing
        head = [*opening, *query_ids, *closing, *self._tokenizer.pair_separator]
        if most:
            del ids[max(min(most, limit - len(head) - len(closing)), 1) :]
        return head + ids + closing

    def _from_template(
        self, query: str, text: str, length: int, limit: int, most: int
    ) -> list[int]:
        """Fills in the template, and cuts the document's text until its `length` in tokens fits."""
        guard, template = self._guard, self._tokenizer.rerank_template or ""
        while True:
            places = {"{query}": guard.disarm(query), "{document}": guard.disarm(text)}
            ids = guard.encode(_PLACES.sub(lambda found: places[found[0]], template))  # noqa: B023
            excess = max(len(ids) - limit, length - most) if most else 0
            if excess <= 0 or excess >= length:
                return ids
            text = text[: len(text) * (length - excess) // length]
            length = len(self._tokenizer.encode(text, False))

    @cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self._tokenizer, self._tokenizer.rerank_template or "")
