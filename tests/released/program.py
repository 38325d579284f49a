"""A program for the first release's client, which prints what it got: program.py ROUTER"""

import json
import sys

import tokenloom
from tokenloom import BlockingRouterClient, TokenloomError

CHAT = [{"role": "user", "content": "Hi"}]
SEEDED = {"max_new_tokens": 12, "seed": 3, "ignore_eos": True}


def outcome(prompt, **options):
    try:
        done = client.generate(prompt, **SEEDED | options)
    except TokenloomError as error:
        return isinstance(error, tokenloom.InvalidRequest), str(error)
    scores = [round(value, 2) for value in done.output_token_logprobs or ()]
    return [(each.text, each.token_ids, each.finish_reason) for each in done.choices], scores


with BlockingRouterClient(sys.argv[1]) as client:
    ids, model = client.tokenize(CHAT)
    got = {
        "text": outcome("Once"),
        "chat": outcome(CHAT, top_k=5, n=2, priority=1, deadline=60),
        "ids": outcome(ids, logprobs=2, frequency_penalty=0.5, cache_salt="salt"),
        "stop": outcome("a", logit_bias={ord("b"): 100}, stop=["bbb"], no_stop_trim=True),
        "schema": outcome("a", json_schema={"enum": ["yes"]}, ignore_eos=False),
        "budget": outcome("<think>", thinking_budget=2),
        "too long": outcome("a", max_new_tokens=100_000),
        "unknown model": outcome("a", model="other")[0],
        "stream": "".join(chunk.text for chunk in client.stream(CHAT, **SEEDED)),
        "tokens": (ids, model.decode(ids), client.describe().tool_format),
        "status": sorted(worker.model for worker in client.status().workers),
    }
print(json.dumps({"source": tokenloom.__file__, "got": got}))
