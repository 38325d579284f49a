"""`/tokenize` and `/detokenize`, for the clients of both vLLM and llama-server."""

from typing import Any

from tokenloom import InvalidRequest, RouterClient, Tokenized
from tokenloom.frontend.openai.bodies import DetokenizeBody, Json, TokenizeBody, read_body


async def tokenize(client: RouterClient, given: Any, tenant: str) -> Json:
    """Answers `/tokenize`."""
    body = read_body(given, TokenizeBody)
    prompts = [each for each in (body.prompt, body.content, body.messages) if each is not None]
    if len(prompts) != 1:
        raise InvalidRequest("give one of prompt, content and messages")
    (prompt,) = prompts
    result = await client.tokenize(
        prompt,
        model=body.model,
        tenant=tenant,
        tools=body.tools,
        template_args=body.chat_template_kwargs,
    )
    wishes = (body.add_special_tokens, body.add_special, body.content is None)
    keeps_bos = next(wish for wish in wishes if wish is not None)
    ids = result.ids
    if not keeps_bos and isinstance(prompt, str) and has_added_bos(prompt, result):
        ids = ids[1:]
    return {"tokens": ids, "count": len(ids), "max_model_len": result.model.max_model_len}


async def detokenize(client: RouterClient, given: Any) -> Json:
    """Answers `/detokenize`."""
    body = read_body(given, DetokenizeBody)
    text = (await client.describe(body.model)).decode(body.tokens)
    return {"prompt": text, "content": text}


async def tokenizer_info(client: RouterClient, name: str | None) -> Json:
    """Answers `/tokenizer_info` as vLLM does. lm-eval asks before it uses the other two."""
    model = await client.describe(name)
    ends = {"bos_token": model.bos_id, "eos_token": model.eos_id}
    spelled = {key: None if token is None else model.decode([token]) for key, token in ends.items()}
    return {**spelled, "chat_template": model.chat_template}


def has_added_bos(text: str, tokenized: Tokenized) -> bool:
    """Says whether the ids begin with a BOS that the tokenizer added to the text."""
    ids, model = tokenized
    return ids[:1] == [model.bos_id] and not text.startswith(model.decode(ids[:1]))
