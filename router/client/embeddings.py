"""The calls that embed and rerank: their messages, and their results."""

import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict

from tokenloom.protocol.client_wire import Embed, Inputs, Origin, Vectors
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.options import CallOptions, EmbeddingOptions, check_names
from tokenloom.protocol.validation import check_input_count

EmbedInput = str | Sequence[int] | Sequence[str | Sequence[int]]


class RerankOptions(TypedDict, total=False):
    """The keyword arguments of `rerank`. None is the default."""

    model: str | None
    request_id: str | None
    tenant: str | None
    priority: int | None
    deadline: float | None
    truncate: bool | int | None


class EmbedOptions(RerankOptions, total=False):
    """The keyword arguments of `embed`."""

    dimensions: int | None
    normalize: bool | int | None


_EMBED_NAMES, _RERANK_NAMES = (frozenset(e.__annotations__) for e in (EmbedOptions, RerankOptions))


@dataclass(frozen=True)
class Embeddings:
    """A vector for each input, in their order."""

    data: bytes = field(repr=False)  # all of them, as little-endian float32
    dimensions: int
    prompt_tokens: int
    origin: Origin  # of the first input

    @cached_property
    def vectors(self) -> list[list[float]]:
        """The vectors as lists. NumPy can read `data` without this copy."""
        values, width = array("f", self.data), self.dimensions
        return [values[start : start + width].tolist() for start in range(0, len(values), width)]


class Ranked(NamedTuple):
    """A document's place among those that were given, and the model's score for it."""

    index: int  # type: ignore[assignment]  # as every reranking API names it
    score: float


class Ranking(NamedTuple):
    """The documents' scores, the most relevant first."""

    results: list[Ranked]
    prompt_tokens: int
    origin: Origin  # of the first document


def make_embed(inputs: EmbedInput, options: Mapping[str, Any]) -> Embed:
    """Makes the message for `embed`."""
    check_names(options, _EMBED_NAMES)
    items: Any = [inputs] if isinstance(inputs, str) else _as_list(inputs, "the inputs")
    if items and hasattr(items[0], "__index__") and not hasattr(items[0], "__len__"):
        items = [items]
    return _embed("embed", items, None, options)


def make_rerank(query: str, documents: Sequence[str], options: Mapping[str, Any]) -> Embed:
    """Makes the message for `rerank`."""
    check_names(options, _RERANK_NAMES)
    if not isinstance(query, str):
        raise InvalidRequest("the query must be a text")
    return _embed("rerank", _as_list(documents, "the documents"), query, options)


def join_vectors(parts: list[Vectors]) -> Embeddings:
    """Puts a call's parts together."""
    parts.sort(key=lambda part: part.start)
    data, first = b"".join([part.data for part in parts]), parts[0]
    tokens = sum([part.prompt_tokens for part in parts])
    return Embeddings(data, len(data) // (4 * first.total), tokens, first.origin)


def rank(scores: Embeddings, top_n: int | None) -> Ranking:
    """Sorts a reranker's scores. Documents with equal ones keep their order."""
    results = sorted(map(Ranked._make, enumerate(array("f", scores.data))), key=lambda r: -r.score)
    return Ranking(results[:top_n], scores.prompt_tokens, scores.origin)


def _embed(
    task: Literal["embed", "rerank"], items: list[Any], query: str | None, given: Mapping[str, Any]
) -> Embed:
    check_input_count(len(items))
    values = {name: value for name, value in given.items() if value is not None}
    call = {name: values.pop(name) for name in CallOptions.__struct_fields__ if name in values}
    inputs = Inputs([_item(item, number) for number, item in enumerate(items)], query)
    return Embed(0, inputs, task, CallOptions.read(call), EmbeddingOptions.read(values))


def _item(item: Any, number: int) -> str | list[int]:
    if isinstance(item, str):
        return str(item)
    try:
        return list(map(operator.index, _as_list(item, "")))
    except (InvalidRequest, TypeError):
        raise InvalidRequest(f"input {number} must be a text or a list of token ids") from None


def _as_list(given: Any, what: str) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        raise InvalidRequest(f"{what} must be a list, not of type {type(given).__name__}")
    return list(given)
