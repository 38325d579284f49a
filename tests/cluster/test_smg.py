"""The SMG gateway drives two of our workers, and the `openai` package drives SMG."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.cluster.test_structured import CITY
from tests.support.processes import Cluster, wait_until
from tests.support.smg import gateway
from tokenloom.cli.flags import DEFAULT_MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # `openai`, about completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smg(f32_model):
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        folder = Path(hf_hub_download(DEFAULT_MODEL, f"{name}.json")).parent
    with Cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[2])
        logs = [cluster.folder / f"steps-{index}" for index in range(2)]
        flags = [
            (
                *(f"--engine-index={index}", "--kv-tokens=2048"),
                f"--plugin=tests.support.plugins:StepLog:path={log}",
            )
            for index, log in enumerate(logs)
        ]
        with gateway(cluster, folder, f32_model, *flags) as client:
            usual = {"model": str(folder), "temperature": 0}
            yield SimpleNamespace(
                complete=partial(client.completions.create, **usual),
                chat=partial(client.chat.completions.create, **usual),
                steps=lambda: [log.read_text().splitlines() for log in logs],
            )


def test_completions_streamed_or_not(smg, reference):
    case = reference["default_model"][0]
    done = smg.complete(prompt=case["prompt"], max_tokens=16)
    assert (done.choices[0].text, done.choices[0].finish_reason) == (case["text"], "length")
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (len(case["prompt_ids"]), 16)
    stream = smg.complete(prompt=case["prompt"], max_tokens=16, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == case["text"]


def test_chat_streamed_or_not(smg):
    (choice,) = smg.chat(messages=QUESTION).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    chunks = [chunk.choices[0] for chunk in smg.chat(messages=QUESTION, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert chunks[-1].finish_reason == "stop"


def test_stop_strings(smg):
    options = {"prompt": "1, 2, 3, 4,", "stop": [", 7"], "max_tokens": 20}
    (choice,) = smg.complete(**options).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6", "stop")
    assert "".join(c.choices[0].text for c in smg.complete(stream=True, **options)) == " 5, 6"


def test_logprobs(smg, reference):
    case = reference["default_model"][3]
    done = smg.chat(messages=case["prompt"], max_tokens=4, logprobs=True)
    ours = [entry.logprob for entry in done.choices[0].logprobs.content]
    expected = case["logprobs"][len(case["prompt_ids"]) - 1 :][:4]
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_a_json_schema(smg):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = smg.chat(messages=QUESTION, response_format=response_format).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), CITY)


def test_a_disconnect_stops_the_worker(smg):
    endless = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    before = [len(steps) for steps in smg.steps()]
    with smg.complete(prompt="Hi", stream=True, **endless) as stream:
        next(stream)
    (rid,) = {
        steps[n].split()[0] for steps, n in zip(smg.steps(), before, strict=True) if steps[n:]
    }

    def steps_taken():
        return sum(rid in step for steps in smg.steps() for step in steps)

    def has_stopped():
        count = steps_taken()
        smg.complete(prompt="Hi", max_tokens=8, extra_body={"ignore_eos": True})
        return steps_taken() == count

    wait_until(has_stopped)
    assert steps_taken() < 200


def test_both_engines_get_work(smg):
    before = [len(steps) for steps in smg.steps()]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: smg.complete(prompt=f"{n}, ", max_tokens=8), range(8))
        assert all(answer.usage.completion_tokens for answer in answers)
    assert all(len(steps) > count for steps, count in zip(smg.steps(), before, strict=True))
