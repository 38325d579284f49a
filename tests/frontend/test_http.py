"""The frontend as an HTTP server: statuses, keys, disconnects and faults."""

import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import httpx
import openai
import psutil
import pytest

from tests.frontend.samples import FULL_BODIES
from tests.support.processes import run_cli, wait_until
from tests.support.tiny_models import sentencepiece_tokenizer, write_llama_folder
from tests.support.tools import QUESTION, TOOLS
from tokenloom.protocol import limits

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def http(tiny_cluster):
    with httpx.Client(base_url=tiny_cluster.url, timeout=60) as client:
        yield client


def error_of(response, status):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    return error["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, b"{", "not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', "UTF-8"),
        (TEXT, b'{"prompt": "\\ud800"}', "not valid JSON"),
        pytest.param(TEXT, b"[" * 100_000, "not valid JSON", id="deep"),
        (TEXT, [], "JSON object"),
        (TEXT, {}, "prompt"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, ["a"]]}, "prompt must be"),
        (TEXT, {"prompt": [-1], "echo": True, "logprobs": 0}, "outside the vocabulary"),
        (TEXT, {"prompt": ["a", [9999]]}, "outside the vocabulary"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "no tokens for filling in the middle"),
        (TEXT, {"prompt": "a", "best_of": 2}, "best_of"),
        (TEXT, {"prompt": "a", "max_tokens": -2}, "max_tokens must be at least 0"),
        (TEXT, {"prompt": "a", "temperature": "hot"}, "temperature"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "the limit is 1024"),
        (TEXT, {"prompt": "a", "mirostat": 2}, "Mirostat"),
        (CHAT, {"messages": []}, "messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            'needs an "image_url"',
        ),
        (CHAT, {"messages": [QUESTION], "top_logprobs": 2}, "logprobs"),
        (CHAT, {"messages": [QUESTION], "tool_choice": "required"}, "give some tools"),
        (CHAT, {"messages": [QUESTION], "tools": TOOLS * 2}, "same name"),
        (CHAT, {"messages": [QUESTION], "tools": [{"type": "web_search"}]}, "tools"),
        (CHAT, {"messages": [QUESTION], "tool_choice": TOOLS[0]}, "not in tools"),
        (CHAT, {"messages": [QUESTION], "response_format": {"type": "json_schema"}}, "schema"),
        ("/tokenize", {}, "give one of"),
        ("/detokenize", {"tokens": [260]}, "outside the vocabulary"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(http, path, body, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert cause in error_of(http.post(path, content=content), 400)


def test_no_field_of_any_type_causes_a_500(http, tiny_cluster):
    rng = random.Random(0)
    values = [None, True, -1, 0, 2, 1e308, 2**70, "", "x", [], [[]], [None], {}, {"type": {}}]
    statuses = {path: set() for path in FULL_BODIES}
    for _ in range(1000):
        path = rng.choice(list(FULL_BODIES))
        holder = body = json.loads(json.dumps(FULL_BODIES[path]))
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = rng.choice(values)
        body.setdefault("max_new_tokens", 2)
        statuses[path].add(status := http.post(path, json=body).status_code)
        assert status in (200, 400, 404), body
    assert all({200, 400} <= each for each in statuses.values())
    assert "Traceback" not in tiny_cluster.log


def test_what_apps_send_without_meaning_anything_is_accepted(http):
    extras = {"user": "u", "store": False, "stop": "", "top_k": 0, "top_p": 0, "tools": None}
    response = http.post(CHAT, json={"messages": [QUESTION], "max_tokens": 1.0, **extras})
    assert response.json()["usage"]["completion_tokens"] == 1


def test_paths_methods_and_sizes(http):
    assert "/v1/files does not exist" in error_of(http.get("/v1/files"), 404)
    assert "base URL" in error_of(http.post("/v1/v1/messages"), 404)
    assert 'route="unknown",status="404"' in http.get("/metrics").text
    assert "serves 'tiny'" in error_of(http.get("/v1/models/a/b"), 404)
    assert "GET" in error_of(http.get(CHAT), 405)
    huge = b" " * (limits.MAX_HTTP_BODY_BYTES + 1)
    for content in (huge, iter([huge])):  # with a length, and in chunks
        assert "4,194,304" in error_of(http.post(TEXT, content=content), 413)
    assert "deadline" in error_of(http.post(TEXT, json=ENDLESS | {"deadline": 1e-3, "n": 32}), 504)


def test_a_request_id_is_the_callers_only_if_it_is_harmless(http):
    for given, is_kept in (("trace-1", True), ("a b~", False), ("x" * 65, False)):
        response = http.post(TEXT, json={"prompt": "a"}, headers={"x-request-id": given})
        used = response.headers["x-request-id"]
        assert (used == given, response.json()["id"]) == (is_kept, f"cmpl-{used}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [1, 3])
def test_a_disconnect_aborts_the_request(real_cluster, stream, prompts):
    body = json.dumps(ENDLESS | {"prompt": ["Hi"] * prompts, "max_tokens": 600, "stream": stream})
    before = real_cluster.idle().workers[0].generated_tokens
    with socket.create_connection(("127.0.0.1", real_cluster.port)) as connection:
        head = f"POST {TEXT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        real_cluster.wait_for(lambda status: status.workers[0].generated_tokens > before)
    assert real_cluster.idle().workers[0].generated_tokens - before < 300
    assert "Traceback" not in real_cluster.log


def test_keys_and_origins(cluster, tiny_model):
    site = "https://app.example"
    flags = ("--api-key=first-secret,second-secret", f"--allow-origin={site}")
    supervisor = cluster.serve(tiny_model, *flags, http=True)
    cluster.ready()
    cluster.wait_for_http()
    with pytest.raises(openai.AuthenticationError) as refusal:
        cluster.openai("first").models.list()
    assert refusal.value.code == "invalid_api_key"
    assert cluster.openai("second-secret").models.list().data[0].id == "tiny"
    with httpx.Client(base_url=cluster.url) as http:
        paths = ("/", "/health", "/ready", "/status", "/metrics", "/v1/models/tiny")
        assert [http.get(path).status_code for path in paths] == [200] * 3 + [401] * 3
        for path in (CHAT, TEXT, "/tokenize", "/detokenize"):
            assert http.post(path, headers={"authorization": b"Bearer \xe9"}).status_code == 401
        browser = {"x-api-key": "first-secret", "sec-fetch-site": "cross-site"}
        ours, other = (
            http.post(TEXT, json={"prompt": "a"}, headers=browser | {"origin": origin})
            for origin in (site, "https://other.example")
        )
    assert ours.status_code == 200 and ours.headers["access-control-allow-origin"] == site
    assert "--allow-origin" in error_of(other, 403)
    commands = [child.cmdline() for child in psutil.Process(supervisor.pid).children()]
    assert "secret" not in f"{commands} {cluster.log}"


def test_each_key_takes_its_turn(cluster, tiny_model):
    flags = ("--api-key=busy-key,modest-key", "--threads=1", "--max-seqs=2", "--kv-tokens=8192")
    cluster.serve(tiny_model, *flags, http=True)
    cluster.ready()
    cluster.wait_for_http()
    asked = {"model": "tiny", "prompt": "Hi", "extra_body": {"ignore_eos": True}}
    busy, modest = (cluster.openai(key).completions for key in ("busy-key", "modest-key"))
    with busy.create(n=64, max_tokens=1000, stream=True, **asked):
        assert modest.create(max_tokens=1, **asked).usage.completion_tokens == 1
        assert cluster.client.status().queued_requests  # so it did not wait behind them


def test_overload_and_absence(cluster, tiny_model):
    cluster.frontend()
    with httpx.Client(base_url=cluster.url, timeout=60) as http:
        assert http.get("/health").status_code == 200
        assert "no router answers" in error_of(http.post(TEXT, json=ENDLESS), 503)
        cluster.router("--max-requests=4")
        assert error_of(http.get("/ready"), 503)
        worker = cluster.worker(tiny_model)
        wait_until(lambda: http.get("/ready").status_code == 200)
        for too_many in ({"n": 5}, {"prompt": ["Hi"] * 5}):
            assert "--max-requests" in error_of(http.post(TEXT, json=ENDLESS | too_many), 400)
        cluster.idle()
        worker.send_signal(signal.SIGSTOP)  # so that the first call stays open
        with ThreadPoolExecutor() as threads:
            calls = [threads.submit(http.post, TEXT, json=ENDLESS | {"n": 3}) for _ in range(2)]
            refused = next(as_completed(calls)).result()
            worker.send_signal(signal.SIGCONT)
    assert "retry later" in error_of(refused, 429) and int(refused.headers["retry-after"]) >= 1


def test_a_stream_outlives_its_worker_and_the_frontends_stop_signal(cluster, tiny_model):
    cluster.router()
    workers = [cluster.worker(tiny_model, "--speculate=off") for _ in range(2)]
    frontend = cluster.frontend()
    cluster.ready(workers=2)
    asked = {"model": "tiny", "prompt": "Hi", "max_tokens": 4000, "stream": True}
    asked |= {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    with closing(cluster.openai().completions.create(**asked)) as stream:
        first = next(stream)
        next(each for each in workers if first.worker.endswith(f"-{each.pid}")).kill()
        frontend.terminate()
        events = [first, *stream]
    assert events[-1].usage.completion_tokens == 4000 and frontend.wait(30) == 0
    assert len({getattr(event, "worker", first.worker) for event in events}) == 2


def test_a_failure_in_mid_stream_is_an_error_event(real_cluster):
    late = {"ignore_eos": True, "deadline": 3}
    stream = real_cluster.openai().completions.create(
        model="smol", prompt="Hi", max_tokens=2000, stream=True, extra_body=late
    )
    with pytest.raises(openai.APIError, match="deadline"):
        list(stream)


def test_so_is_a_frontend_that_cannot_wait_for_the_end(real_cluster, cluster):
    cluster.listen = real_cluster.listen
    frontend = cluster.frontend("--drain-seconds=0")
    stream = cluster.openai().completions.create(
        model="smol", prompt="Hi", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    )
    frontend.terminate()
    with pytest.raises(openai.APIError, match="the server stopped"):
        list(stream)
    assert frontend.wait(30) == 0
    real_cluster.idle()


def test_serve_starts_a_dead_frontend_again(tiny_cluster, http):
    children = psutil.Process(tiny_cluster.supervisor.pid).children()
    (frontend,) = [child for child in children if "frontend" in child.cmdline()]
    os.kill(frontend.pid, signal.SIGKILL)
    wait_until(lambda: "the frontend was killed" in tiny_cluster.log)
    tiny_cluster.wait_for_http()
    assert http.post(TEXT, json={"prompt": "a"}).status_code == 200


@pytest.mark.parametrize("command", ["serve", "frontend"])
def test_a_frontend_that_cannot_or_should_not_listen_says_so_in_one_line(cluster, command):
    ours = ["--listen", cluster.listen, "--handshake", cluster.handshake] * (command == "serve")
    with socket.create_server(("127.0.0.1", cluster.port)):
        for flag, cause in (("--host=127.0.0.1", "in use"), ("--host=0.0.0.0", "--api-key")):
            (line,) = run_cli(command, *ours, flag, "--port", cluster.port).stderr.splitlines()
            assert cause in line


def test_a_vocabulary_with_a_bos_and_a_dummy_space(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    cluster.serve(write_llama_folder(tmp_path / "model", sentencepiece_tokenizer), http=True)
    cluster.wait_for_http()
    with httpx.Client(base_url=cluster.url, timeout=60) as http:
        text = "Good morning"
        bodies = ({"prompt": text}, {"content": text}, {"prompt": text, "add_special": False})
        usual, *bare = (http.post("/tokenize", json=body).json()["tokens"] for body in bodies)
        assert usual[0] == 1 and bare == [usual[1:]] * 2
        assert http.post("/detokenize", json={"tokens": bare[0]}).json()["content"] == text
        scored = {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = http.post(TEXT, json=scored).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, [0, 0, 4])
