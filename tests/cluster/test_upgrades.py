"""Real processes that are stopped or replaced under load."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.load import under_load
from tests.support.processes import wait_until
from tests.support.tiny_models import write_gguf
from tests.support.tools import QUESTION

STEADY = ("--plugin=tests.support.plugins:Steady", "--speculate=off")
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def negated(tensors):
    tensors["output.weight"] *= -1


def test_weights_a_vocabulary_and_a_template_roll_out_under_load(cluster, tiny_model, tmp_path):
    def other_vocabulary(tensors):
        tensors["output.weight"] = tensors["output.weight"][::-1].copy()

    template = tmp_path / "template.jinja"
    template.write_text("{% for message in messages %}Q: {{ message.content }}{% endfor %} A:")
    last = write_gguf(tmp_path / "c.gguf", "llama", edit=other_vocabulary, controls=["<|new|>"])
    releases = [
        [write_gguf(tmp_path / "b.gguf", "llama", edit=negated)],
        [last],
        [last, f"--chat-template={template}"],
    ]
    cluster.router()
    cluster.frontend()
    worker = cluster.worker(tiny_model, "--name=chat", *STEADY)
    cluster.ready()

    def ask():
        options = {"model": "chat", "max_tokens": 30, **GREEDY}
        chat = http.post("/v1/chat/completions", json={"messages": [QUESTION], **options})
        scored = http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 0, **options})
        scores = scored.raise_for_status().json()["choices"][0]["logprobs"]
        return chat.raise_for_status().json()["choices"][0]["message"]["content"], *scores["tokens"]

    with httpx.Client(base_url=cluster.url, timeout=60) as http, under_load(ask) as answers:
        expected = [ask()]
        for release in releases:
            old, worker = worker, cluster.worker(*release, "--name=chat", *STEADY)
            wait_until(lambda old=old: cluster.named(old).is_outdated)
            old.terminate()
            expected.append(ask())
            assert old.wait(60) == 0
    assert len({chat for chat, *_ in expected}) == 4
    assert {chat for chat, *_ in answers} == {chat for chat, *_ in expected}
    assert {answer[1:] for answer in answers} == {answer[1:] for answer in expected}
    assert cluster.client.status().migrations == 0


def test_a_corrected_end_token_applies_and_one_label_lets_two_files_share_the_work(
    cluster, tiny_model, tmp_path
):
    cluster.router("--policy=round-robin")
    cluster.worker(tiny_model, "--name=chat")
    cluster.ready()
    assert cluster.client.describe().eos_id == 257
    for path in (tiny_model, write_gguf(tmp_path / "other.gguf", "llama", edit=negated)):
        corrected = "--override-kv=tokenizer.ggml.eos_token_id=int:258"
        cluster.worker(path, "--name=chat", corrected, "--revision=2")
    cluster.wait_for(lambda status: [w.is_outdated for w in status.workers] == [True, False, False])
    assert cluster.client.describe().eos_id == 258
    answers = [cluster.client.generate("Hi", max_new_tokens=2) for _ in range(2)]
    assert len({done.origin.worker for done in answers}) == 2


def test_serve_lets_open_requests_finish_and_gives_the_rest_an_error(cluster, tiny_model):
    supervisor = cluster.serve(tiny_model, "--threads=1", "--drain-seconds=8", *STEADY, http=True)
    wait_until(lambda: "ready at" in cluster.log)

    def events(tokens):
        body = {"prompt": "Hi", "max_tokens": tokens, "stream": True, **GREEDY}
        with httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, timeout=60) as reply:
            return [line.removeprefix("data: ") for line in reply.iter_lines() if line]

    with ThreadPoolExecutor() as threads:
        short, endless = threads.submit(events, 350), threads.submit(events, 4000)
        embedded = threads.submit(cluster.client.generate, "Hi", max_new_tokens=350, **GREEDY)
        cluster.wait_for(lambda status: status.open_requests == 3)
        supervisor.terminate()
    assert short.result()[-1] == "[DONE]" and embedded.result().completion_tokens == 350
    assert "the server stopped" in json.loads(endless.result()[-1])["error"]["message"]
    assert supervisor.wait(60) == 0


def test_the_only_worker_finishes_its_requests_unless_it_is_told_twice(cluster, tiny_model):
    cluster.router()
    for signals, tokens in ((1, 150), (2, 4000)):
        worker = cluster.worker(tiny_model, *STEADY)
        cluster.ready()
        stream = cluster.client.stream("Hi", max_new_tokens=tokens, **GREEDY)
        next(stream)
        for _ in range(signals):
            worker.terminate()
            cluster.wait_for(lambda status: not status.ready)
        assert worker.wait(60) == 0
        assert cluster.client.status().open_requests == signals - 1
        if signals == 1:
            assert list(stream)[-1].completion_tokens == tokens
    stream.close()
