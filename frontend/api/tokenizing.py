"""Token ids for the texts in a request, where the frontend itself needs them."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from tokenloom import Tokenized
from tokenloom.frontend.api.bodies import convert
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.options import BAN
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Pairs = Annotated[
    list[tuple[int | str, float | bool]], Meta(max_length=limits.MAX_LOGIT_BIAS_ENTRIES)
]

_AT_ONCE = 32
_TOKEN_ID = re.compile(r"-?[0-9]{1,10}")


async def a_few_at_once(
    call: Callable[[_Item], Awaitable[_Result]], items: Sequence[_Item]
) -> list[_Result]:
    """Returns the call's result for each item, without taking much of the router at a time."""
    results: list[_Result] = []
    for start in range(0, len(items), _AT_ONCE):
        results += await asyncio.gather(*map(call, items[start : start + _AT_ONCE]))
    return results


def has_added_bos(text: str, tokenized: Tokenized) -> bool:
    """Says whether the ids begin with a BOS that the tokenizer added to the text."""
    ids, model = tokenized
    return ids[:1] == [model.bos_id] and not text.startswith(model.decode(ids[:1]))


async def tokenize_mixed(
    caller: Caller, model: str, parts: Sequence[int | str], keeps_bos: bool, **options: Any
) -> Tokenized:
    """Tokenizes texts and ids as one sequence. Only a text at its start can get a BOS."""

    async def tokenize(text: str) -> Tokenized:
        return await caller.client.tokenize(text, model=model, tenant=caller.tenant, **options)

    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) > limits.MAX_HTTP_ANSWERS:
        raise InvalidRequest(f"a prompt has over {limits.MAX_HTTP_ANSWERS} texts; join some")
    results = await a_few_at_once(tokenize, texts)
    ids, each = list[int](), iter(results)
    for number, part in enumerate(parts):
        if isinstance(part, int):
            ids.append(part)
        else:
            result, is_first = next(each), keeps_bos and not number
            ids += result.ids[has_added_bos(part, result) and not is_first :]
    return Tokenized(ids, results[0].model if results else await caller.describe(model))


async def read_logit_bias(caller: Caller, model: str, given: Any) -> dict[int, float]:
    """Reads a map or pairs, in which a text stands for its tokens and `false` is a ban."""

    async def ids_of(text: str) -> list[int]:
        return (await tokenize_mixed(caller, model, [text], False, parse_special=False)).ids

    if isinstance(given, dict):
        given = [(int(k) if _TOKEN_ID.fullmatch(k) else k, bias) for k, bias in given.items()]
    pairs = convert(given, _Pairs, "logit_bias")
    spelled = iter(await a_few_at_once(ids_of, [key for key, _ in pairs if isinstance(key, str)]))
    return {
        token: _bias(value, caller)
        for key, value in pairs
        for token in (next(spelled) if isinstance(key, str) else [key])
    }


def _bias(value: float | bool, caller: Caller) -> float:
    if isinstance(value, bool):
        return 0.0 if value else BAN
    return max(BAN, min(value, -BAN)) if caller.is_llama_servers else value
