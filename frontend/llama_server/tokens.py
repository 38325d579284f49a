"""`/tokenize` and `/detokenize`, for the clients of both llama-server and vLLM."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from tokenloom import InvalidRequest, ModelInfo
from tokenloom.frontend.api.bodies import Json, read_body
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.tokenizing import tokenize_mixed
from tokenloom.protocol.validation import check_in_vocabulary


class TokenizeBody(Struct):
    """The body of `/tokenize`, which has one of `prompt`, `content` and `messages`."""

    model: str = ""
    prompt: str | None = None
    content: str | list[int | str] | None = None  # llama-server's, which by default gets no BOS
    messages: Annotated[list[Json], Meta(min_length=1)] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    """The body of `/detokenize`."""

    tokens: list[int]
    model: str = ""


async def tokenize(caller: Caller, given: Any) -> Json:
    """Answers `/tokenize`."""
    body = read_body(given, TokenizeBody, caller)
    if [body.prompt, body.content, body.messages].count(None) != 2:
        raise InvalidRequest("give one of prompt, content and messages")
    options: Any = {"tools": body.tools, "template_args": body.chat_template_kwargs}
    if body.messages:
        options |= {"model": body.model, "tenant": caller.tenant}
        ids, model = await caller.client.tokenize(body.messages, **options)
    else:
        wishes = (body.add_special_tokens, body.add_special, body.content is None)
        keeps_bos = next(wish for wish in wishes if wish is not None)
        text = body.content or body.prompt or ""
        parts = [text] if isinstance(text, str) else text
        options["parse_special"] = body.parse_special
        ids, model = await tokenize_mixed(caller, body.model, parts, keeps_bos, **options)
        check_in_vocabulary("content", ids, len(model.pieces))
    tokens: list[Any] = ids
    if body.with_pieces:
        pieces = {each: model.pieces[each] if each >= 0 else b"" for each in set(ids)}
        entries = {each: {"id": each, "piece": _piece(piece)} for each, piece in pieces.items()}
        tokens = [entries[each] for each in ids]
    return {"tokens": tokens, "count": len(ids), "max_model_len": model.max_model_len}


async def detokenize(caller: Caller, given: Any) -> Json:
    """Answers `/detokenize`."""
    body = read_body(given, DetokenizeBody, caller)
    text = (await caller.describe(body.model)).decode(body.tokens)
    return {"prompt": text, "content": text}


async def tokenizer_info(caller: Caller, query: Mapping[str, str]) -> Json:
    """Answers `/tokenizer_info` as vLLM does. lm-eval asks before it uses the other two."""
    return describe_tokenizer(await caller.describe(query.get("model")))


def describe_tokenizer(model: ModelInfo) -> Json:
    """Returns the spellings of a model's BOS and EOS, and its chat template."""
    ends = {"bos_token": model.bos_id, "eos_token": model.eos_id}
    spelled = {key: None if token is None else model.decode([token]) for key, token in ends.items()}
    return {**spelled, "chat_template": model.chat_template}


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character
        return list(piece)
