"""A command line that was written for llama-server, through real processes."""

import json
import os
from unittest import mock

import httpx
import pytest

from tests.cluster.test_cli import error_of
from tests.support.processes import Cluster, run_cli
from tests.support.tiny_models import write_gguf
from tests.support.tools import QUESTION

CONTEXT = 20_480  # more than a worker on a CPU takes by default
TEMPLATE = "{{ mood }} {{ enable_thinking }} {% for m in messages %}{{ m.content }} {% endfor %}"
FLAGS = "-c 0 -np 4 -ngl 99 -t 1 --jinja -fa on --temp 0.6 --top-k 0 -a gpt-4o,* -a chat -rea off"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    metadata = {"tokenizer.chat_template": TEMPLATE, "general.sampling.penalty_last_n": 8}
    path = tmp_path_factory.mktemp("flags") / "model.gguf"
    write_gguf(path, "llama", {"context_length": CONTEXT}, metadata=metadata)
    more = ["--chat-template-kwargs", '{"mood": "calm"}', "--dry-sequence-breaker", "\\n"]
    with Cluster() as cluster:
        with mock.patch.dict(os.environ, LLAMA_API_KEY="sesame", LLAMA_ARG_CTX_SIZE="64"):
            cluster.serve(f"-m={path}", *FLAGS.split(), *more, "-n", "3", "--log-jsonl", http=True)
        cluster.ready()
        cluster.wait_for_http()
        yield cluster


def test_the_flags_reach_the_worker_and_the_needless_one_gets_a_line(served):
    status = served.client.status()
    (model,), (worker,) = status.models, status.workers
    assert (worker.max_model_len, worker.max_seqs) == (CONTEXT, 4)
    assert model.sampling_defaults == {
        "temperature": 0.6,
        "top_k": -1,
        "max_new_tokens": 3,
        "repeat_last_n": 8,
        "dry_sequence_breakers": ["\n"],
    }
    said = [json.loads(line)["message"] for line in served.log.splitlines()]
    assert sum("--jinja is not needed" in line for line in said) == 1


def test_one_warning_names_the_variables_that_are_not_read(served):
    assert served.log.count("not read (LLAMA_API_KEY, LLAMA_ARG_CTX_SIZE)") == 1
    assert "sesame" not in served.log


def test_every_way_in_takes_an_alias_and_the_first_is_the_name(served, tmp_path):
    with served.openai() as api:
        assert api.models.list().data[0].id == "chat"
        for name in ("gpt-4o", "anything"):
            assert api.completions.create(model=name, prompt="Hi", max_tokens=1).model == "chat"
    assert served.client.generate("Hi", model="gpt-4o", max_new_tokens=1).completion_tokens == 1
    line = {"prompt": "Hi", "model": "gpt-4o", "max_tokens": 1}
    (asked := tmp_path / "asked.jsonl").write_text(json.dumps(line))
    assert run_cli("batch", asked, "--router", served.listen).returncode == 0
    assert "chat also answers to *, gpt-4o" in run_cli("status", "--router", served.listen).stdout


def test_a_chats_own_template_arguments_come_before_the_flags(served):
    def prompt(**own):
        ids, model = served.client.tokenize([QUESTION], template_args=own)
        return model.decode(ids)

    assert "calm False" in prompt() and "calm True" in prompt(enable_thinking=True)


def test_a_files_window_applies_once_a_request_has_a_penalty(served):
    def text(**more):
        body = {"prompt": "Hi", "max_tokens": 60, "temperature": 0, "ignore_eos": True, **more}
        reply = httpx.post(f"{served.url}/v1/completions", json=body | {"repetition_penalty": 2})
        return reply.json()["choices"][0]["text"]

    assert text() == text(repeat_last_n=8) != text(repeat_last_n=1000)


def test_a_chat_without_a_limit_gets_the_flags(served):
    def length(**more):
        body = {"messages": [QUESTION], "ignore_eos": True, **more}
        reply = httpx.post(f"{served.url}/v1/chat/completions", json=body)
        return reply.json()["usage"]["completion_tokens"]

    assert [length(), length(max_tokens=5), length(min_tokens=4)] == [3, 5, 4]


def test_all_refused_flags_are_in_one_line():
    line = error_of("serve", "--mirostat", "2", "--ctx-size", "512", "--video-fps", "2")
    assert "no Mirostat" in line and "no audio or video" in line and "mean" not in line


def test_offline_stops_a_download_and_the_error_is_of_the_command_that_was_run(cluster):
    # Were the flag lost, the download would go to this port of our own.
    variables = os.environ | {"HF_ENDPOINT": cluster.url, "HF_HUB_OFFLINE": "0"}
    addresses = ["--listen", cluster.listen, "--handshake", cluster.handshake, "--no-http"]
    said = run_cli("serve", "-hf", "owner/repo", "--offline", *addresses, env=variables).stderr
    assert said.startswith("tokenloom serve: error: ") and "HF_HUB_OFFLINE" in said
