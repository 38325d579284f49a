"""Grammars, through real processes."""

import asyncio
import json
import re

import jsonschema
import pytest

from tests.support.schemas import random_schema
from tokenloom import InvalidRequest

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
ASK = [{"role": "user", "content": "Describe the capital of France in JSON."}]


async def check_schemas(client, seeds):
    """The number of answers that stopped, each of which has been validated."""

    async def check(seed):
        schema = random_schema(seed)
        done = await client.generate("JSON:", json_schema=schema, seed=seed, max_new_tokens=600)
        if done.finish_reason == "stop":
            jsonschema.validate(json.loads(done.text), schema)
        return done.finish_reason == "stop"

    return sum(await asyncio.gather(*map(check, seeds)))


async def test_a_random_model_gives_valid_documents_for_250_schemas(tiny_client):
    assert len({json.dumps(random_schema(seed)) for seed in range(250)}) > 200
    assert await check_schemas(tiny_client, range(250)) > 240


async def test_the_real_model_gives_valid_documents(client):
    assert await check_schemas(client, range(1000, 1008)) == 8


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"regex": r"[A-Z][a-z]{2,8}, \d{4}"}, r"[A-Z][a-z]{2,8}, \d{4}"),
        ({"ebnf": 'root ::= n ("+" n){1,2}\nn ::= [1-9]'}, r"[1-9](\+[1-9]){1,2}"),
        ({"ebnf": 'start: "yes" | "no"'}, "yes|no"),
    ],
)
async def test_regex_and_ebnf(client, grammar, pattern):
    for done in (await client.generate(ASK, n=4, seed=1, **grammar)).choices:
        assert done.finish_reason == "stop" and re.fullmatch(pattern, done.text)


async def test_a_structural_tag_constrains_only_what_follows_its_trigger(tiny_client):
    tag = {"structures": [{"begin": "<f>", "schema": CITY, "end": "</f>"}], "triggers": ["<"]}
    options = {"max_new_tokens": 400, "ignore_eos": True, "logit_bias": {ord("<"): 2}}
    done = await tiny_client.generate("Hi", structural_tag=tag, seed=0, **options)
    calls = re.findall(r"<f>(.*?)</f>", done.text, re.DOTALL)
    assert calls and re.sub(r"<f>.*?(</f>|$)", "", done.text, flags=re.DOTALL)
    for call in calls:
        jsonschema.validate(json.loads(call), CITY)


async def test_a_format_tree_can_require_a_call(client):
    content = {"type": "json_schema", "json_schema": CITY}
    call = {"type": "tag", "begin": "<call>", "content": content, "end": "</call>"}
    required = {"at_least_one": True, "stop_after_first": True}
    tags = {"type": "triggered_tags", "triggers": ["<call"], "tags": [call], **required}
    done = await client.generate(ASK, structural_tag={"format": tags}, temperature=0)
    jsonschema.validate(json.loads(re.fullmatch("<call>(.*)</call>", done.text)[1]), CITY)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"json_schema": "{not json"}, "json_schema does not compile"),
        ({"json_schema": {"type": "nonsense"}}, "nonsense"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "nsatisfiable"),
        ({"json_schema": "[" * 50_000}, "nested too deeply"),
        ({"regex": "(unclosed"}, "unclosed group"),
        ({"regex": "(" * 30_000 + "a" + ")" * 30_000}, "regex does not compile"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"ebnf": "root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000}, "ebnf does not compile"),
        ({"ebnf": "start: " + "(" * 30_000 + '"a"' + ")" * 30_000}, "ebnf does not compile"),
        ({"structural_tag": {"format": {"type": "nonsense"}}}, "nonsense"),
        ({"regex": "[ab]c", "stop_token_ids": [ord("c")]}, "no token is allowed"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "one grammar"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_bad_grammar_fails_alone_and_says_why(tiny_client, grammar, cause):
    healthy = tiny_client.stream("Hi", max_new_tokens=300, ignore_eos=True)
    await anext(healthy)
    with pytest.raises(InvalidRequest, match=cause):
        await tiny_client.generate("Hi", **grammar)
    assert [chunk async for chunk in healthy][-1].completion_tokens == 300
