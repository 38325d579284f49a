"""`serve --config` with real processes: models that come and go, tenants, reloads and TLS."""

import hashlib
import json
import os
import shutil
import signal
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import psutil
import pytest

from tests.support.processes import Cluster, child_of, is_gone, run_cli, wait_until
from tests.support.tiny_models import write_gguf
from tokenloom import BlockingRouterClient, InvalidRequest, RouterUnavailable, Unauthorized
from tokenloom.protocol.transport.addresses import free_port
from tokenloom.protocol.transport.keys import generate_keys, load_key
from tokenloom.runtime.hardware import CORES_VARIABLE

# Beside `smol` and `tiny`, there is room for one of `left` and `right`.
FILE = """
version = 1
key = "keys/cluster.key"
tls_cert = "tls.crt"
tls_key = "tls.key"
log_format = "json"
total_memory_mb = 4600
threads = 1
kv_tokens = 1024
kv_host_mb = 16

[models.smol]
source = "{smol}"
aliases = ["gpt-4o-mini"]

[models.tiny]
source = "tiny.gguf"
workers = 1

[models.left]
source = "tiny.gguf"
load = "on-demand"
kv_host_mb = 2000
kv_disk = "kv"
idle_seconds = 1

[models.right]
source = "tiny.gguf"
load = "on-demand"
kv_host_mb = 2000

[models.embed]
source = "tiny.gguf"
load = "on-demand"
pooling = "mean"
idle_seconds = 1

[models.broken]
source = "tiny.gguf"
load = "on-demand"
plugin = "no_such_module:hook"

[tenants.ops]
keys = ["sha256:{ops}"]
operator = true

[tenants.search]
keys = ["sk-search"]
weight = 2
client_keys = ["{client}"]

[tenants.trial]
keys = ["sk-trial"]
models = ["tiny"]
tokens_per_minute = 120
max_open_requests = 4
"""
STORY = "Once upon a time there was a cluster that served a whole team from one file. " * 3


def make_certificate(folder, name):
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(
        ["openssl", "req", "-x509", *kind, *subject, *files], check=True, capture_output=True
    )


class Team(Cluster):
    def __init__(self, smol):
        super().__init__()
        self.key, self.client_key = generate_keys(self.folder / "keys", 1)
        self.client = BlockingRouterClient(self.listen, key=self.key)
        self.url = self.url.replace("http:", "https:")
        write_gguf(self.folder / "tiny.gguf", "llama")
        make_certificate(self.folder, "first")
        ops = hashlib.sha256(b"sk-ops").hexdigest()
        self.text = FILE.format(smol=smol, ops=ops, client=load_key(self.client_key).public)
        self.file = self.folder / "cluster.toml"
        self.file.write_text(self.text)

    def launch(self):
        flags = (*self._addresses(), f"--port={self.port}")
        self.supervisor = self.start("serve", "--config", self.file, *flags)
        wait_until(lambda: "ready at" in self.log or self.supervisor.poll())

    def http(self, key="sk-ops", url=None):
        trust = ssl.create_default_context(cafile=self.folder / "tls.crt")
        headers = {"authorization": f"Bearer {key}"}
        return httpx.Client(base_url=url or self.url, headers=headers, verify=trust, timeout=60)

    def complete(self, model, key="sk-ops", prompt="a b", url=None, **fields):
        with self.http(key, url) as http:
            body = {"model": model, "prompt": prompt, "max_tokens": 4, "ignore_eos": True, **fields}
            return http.post("/v1/completions", json=body)

    def state(self, name):
        return next(each.state for each in self.client.status().models if each.name == name)

    def workers(self, name):
        return {each.name for each in self.client.status().workers if each.model == name}

    def line_of(self, response):
        def find():
            lines = (json.loads(each) for each in self.log.splitlines() if '"request"' in each)
            return [
                each for each in lines if each["request_id"] == response.headers["x-request-id"]
            ]

        (line,) = wait_until(find)
        return line

    @contextmanager
    def edited(self, *pairs):
        text = self.text
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new, 1)
        self.file.write_text(text)
        try:
            yield
        finally:
            self.file.write_text(self.text)
            self.client.reload()

    @contextmanager
    def under_load(self, *models):
        """Keeps asking each model, and then checks that each was answered and nothing failed."""
        stop, answered = threading.Event(), dict.fromkeys(models, 0)

        def ask(model):
            while not stop.is_set():
                response = self.complete(model, max_tokens=32)
                assert response.status_code == 200, response.text
                answered[model] += 1

        with ThreadPoolExecutor(2 * len(models)) as pool:
            futures = [pool.submit(ask, model) for model in models * 2]
            try:
                yield answered
            finally:
                stop.set()
            assert [each.result() for each in futures]
        assert all(answered.values())


@pytest.fixture(scope="module")
def team(f32_model):
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl on the PATH")
    with Team(f32_model) as cluster:
        cluster.launch()
        yield cluster


def test_the_doctor_shows_the_memory_plan(team):
    report = run_cli("doctor", "--config", team.file)
    assert report.returncode == 0, report.stderr
    for fact in ("tenant  trial:", "smol: always loaded, 1 worker", "4.5 GiB", "take turns"):
        assert fact in report.stdout
    report = run_cli("doctor", "--config", team.file, "--total-memory-mb=2500")
    assert report.returncode == 1
    assert "left cannot load: not enough memory" in report.stdout


def test_openais_client_chats_by_an_alias_and_the_line_tells_of_it(team):
    client = openai.OpenAI(base_url=f"{team.url}/v1", api_key="sk-search", http_client=team.http())
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    response = client.chat.completions.with_raw_response.create(
        model="gpt-4o-mini", messages=messages, temperature=0, max_tokens=12
    )
    answer, line = response.parse(), team.line_of(response)
    assert "Paris" in answer.choices[0].message.content
    assert (line["tenant"], line["model"], {line["worker"]}) == (
        "search",
        "smol",
        team.workers("smol"),
    )
    tokens = line["prompt_tokens"], line["generated_tokens"]
    assert tokens == (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    assert line["queued_seconds"] < line["first_token_seconds"] < line["seconds"]
    assert line["tokens_per_second"] > 0


def test_tenants_share_no_cache_entries(team):
    def cached(key):
        usage = team.complete("smol", key, STORY).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    first, again, other = map(cached, ("sk-search", "sk-search", "sk-ops"))
    assert (first, other) == (0, 0)
    assert again > 40


def test_a_cold_model_is_listed_loads_goes_and_keeps_its_prefix_on_disk(team):
    with team.http() as http:
        cards = {each["id"]: each["state"] for each in http.get("/v1/models").json()["data"]}
    assert (cards["smol"], cards["left"], team.workers("left")) == ("ready", "cold", set())
    first = team.complete("left", prompt=STORY, temperature=0).json()
    wait_until(lambda: team.state("left") == "cold")
    again = team.complete("left", prompt=STORY, temperature=0).json()
    assert again["worker"] != first["worker"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 40
    assert again["choices"][0]["text"] == first["choices"][0]["text"]


def test_a_cold_embedder_is_known_for_one_and_its_tokens_are_counted(team):
    with team.http("sk-search") as http:
        assert http.get("/v1/models/embed").json()["task"] == "embed"
        reply = http.post("/v1/embeddings", json={"model": "embed", "input": ["a b", "c"]}).json()
        (tenant,) = http.get("/status").json()["tenants"]
    (usage,) = [each for each in tenant["usage"] if each["model"] == "embed"]
    assert (usage["requests"], usage["prompt_tokens"]) == (1, reply["usage"]["prompt_tokens"])


@pytest.mark.skipif(not psutil.LINUX, reason="it reads another process's file through /proc")
def test_every_kind_of_worker_takes_part_in_dividing_the_cores(team):
    time.sleep(0.1)  # an earlier step keeps its part for a moment
    since = time.monotonic()
    for model in ("smol", "right"):
        team.complete(model).raise_for_status()
    with team.http() as http:
        http.post("/v1/embeddings", json={"model": "embed", "input": "a"}).raise_for_status()
    descriptor = child_of(team.supervisor, "worker").environ()[CORES_VARIABLE]
    threads, until = np.fromfile(f"/proc/{team.supervisor.pid}/fd/{descriptor}").reshape(2, -1)
    assert threads[until > since].tolist() == [1, 1, 1]


def test_two_models_that_cannot_fit_together_take_turns(team):
    turns = []
    with team.under_load("left", "right"):

        def note_turn():
            loaded = {each.model for each in team.client.status().workers} & {"left", "right"}
            assert len(loaded) <= 1
            turns.extend(loaded - set(turns[-1:]))
            return len(turns) >= 3

        wait_until(note_turn)


def test_a_model_that_cannot_load_says_why(team):
    for _ in range(2):
        response = team.complete("broken")
        assert response.status_code == 503
        assert "cannot load the plugin no_such_module" in response.json()["error"]["message"]
    assert team.log.count("'broken' cannot load: cannot load the plugin no_such_module:hook:") == 3
    assert team.state("broken") == "failed"


def test_limits_hold_over_several_frontends(team):
    port = free_port()
    flags = (f"--router={team.listen}", f"--port={port}")
    second = team.start("frontend", "--config", team.file, *flags)
    wait_until(lambda: f":{port}" in team.log)
    url = f"https://127.0.0.1:{port}"
    assert team.complete("tiny", "sk-trial", url=url, n=5).status_code == 429
    assert team.complete("tiny", "sk-trial", url=url, max_tokens=300).status_code == 200
    second.terminate()
    refused = team.complete("tiny", "sk-trial", stream=True)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    limits = {k.removeprefix("x-ratelimit-"): v for k, v in refused.headers.items() if "ratel" in k}
    assert limits.pop("reset-tokens").startswith("2m")
    assert limits == {
        **{"limit-tokens": "120", "remaining-tokens": "0"},
        **{"limit-requests": "4", "remaining-requests": "4", "reset-requests": "0s"},
    }
    assert int(refused.headers["retry-after"]) > 60
    assert "may use 120 tokens a minute" in team.line_of(refused)["reason"]


def test_a_tenant_sees_only_its_own_models_and_usage(team):
    assert team.complete("smol", "sk-search").status_code == 200
    with team.http("sk-trial") as trial, team.http() as ops:
        assert [each["id"] for each in trial.get("/v1/models").json()["data"]] == ["tiny"]
        assert trial.get("/props", params={"model": "smol"}).status_code == 404
        assert trial.post("/tokenize", json={"model": "smol", "content": "a"}).status_code == 404
        for path in ("/status", "/metrics"):
            assert "search" not in trial.get(path).text
            assert "trial" in trial.get(path).text
        assert 'generated_tokens_total{model="smol",tenant="search"}' in ops.get("/metrics").text
    table = run_cli("status", "--router", team.listen, "--key", team.key).stdout
    assert ["search", "smol"] in [line.split()[:2] for line in table.splitlines()]


def test_a_wrong_key_is_refused_and_no_key_or_prompt_is_logged(team):
    for key in ("sk-wrong", "sha256:" + hashlib.sha256(b"sk-ops").hexdigest(), "ops"):
        refused = team.complete("tiny", key)
        assert (refused.status_code, team.line_of(refused)["reason"]) == (401, "unauthorized")
    children = psutil.Process(team.supervisor.pid).children()
    seen = team.log + str([each.cmdline() for each in children if not is_gone(each)])
    for secret in (
        "sk-search",
        "sk-wrong",
        "auth:",
        hashlib.sha256(b"sk-ops").hexdigest()[:16],
        "upon a time",
    ):
        assert secret not in seen


def test_a_reload_changes_models_and_workers_with_no_failed_request(team):
    old, smol = team.workers("tiny"), team.workers("smol")
    changes = ("workers = 1", "workers = 2\nmax_seqs = 5"), ("models.right", "models.new")
    with team.under_load("tiny"), team.edited(*changes):
        team.supervisor.send_signal(signal.SIGHUP)
        wait_until(lambda: len(team.workers("tiny") - old) == 2 and not team.workers("tiny") & old)
        assert [team.complete(name).status_code for name in ("new", "right")] == [200, 404]
    wait_until(
        lambda: [w.max_seqs for w in team.client.status().workers if w.model == "tiny"] == [32]
    )
    assert team.workers("smol") == smol


def test_a_reload_revokes_api_keys_and_clients_keys_at_once(team):
    public = load_key(team.client_key).public
    with BlockingRouterClient(team.listen, key=team.client_key) as connected:
        assert connected.status().viewer == "search"
        assert team.complete("tiny", "sk-search").status_code == 200
        newcomer = generate_keys(team.folder / "keys", 1)[1]
        cluster_key = json.loads(team.key.read_text())
        cluster_key["clients"].remove(public)
        team.key.write_text(json.dumps(cluster_key))
        with team.edited(("sk-search", "sk-new"), (public, load_key(newcomer).public)):
            assert run_cli("reload", "--router", team.listen, "--config", team.file).returncode == 0
            assert [team.complete("tiny", k).status_code for k in ("sk-search", "sk-new")] == [
                401,
                200,
            ]
            with pytest.raises(Unauthorized, match="revoked"):
                connected.generate("a", model="tiny", max_new_tokens=1)
            with BlockingRouterClient(team.listen, key=newcomer) as client:
                assert client.generate("a", model="tiny", max_new_tokens=1).token_ids
            revoked = BlockingRouterClient(team.listen, key=team.client_key, timeout=0.5)
            with revoked, pytest.raises(RouterUnavailable):
                revoked.status()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("workers", "wrokers"), "the nearest is workers"),
        (('source = "tiny.gguf"', 'source = "gone.gguf"'), "gone.gguf' does not exist"),
        (("version = 1", 'policy = "round-robin"'), "policy cannot change while the cluster runs"),
    ],
)
def test_a_bad_file_changes_nothing(team, change, message):
    with team.edited(change, ("sk-search", "sk-new")):
        with pytest.raises(InvalidRequest, match=f"nothing was changed: .*{message}"):
            team.client.reload()
        assert [team.complete("tiny", k).status_code for k in ("sk-search", "sk-new")] == [200, 401]
        assert message in team.client.status().reload_problem
    assert not team.client.status().reload_problem


def test_a_dead_router_or_worker_costs_no_request_and_applies_no_edit(team):
    with team.edited(("sk-search", "sk-new")), team.under_load("tiny") as answered:
        (worker,) = team.workers("tiny")
        os.kill(int(worker.rpartition("-")[2]), signal.SIGKILL)
        wait_until(lambda: team.workers("tiny") - {worker})
        child_of(team.supervisor, "router").kill()
        before = answered["tiny"]
        wait_until(lambda: answered["tiny"] > before + 4)
        assert [team.complete("tiny", k).status_code for k in ("sk-search", "sk-new")] == [200, 401]


def test_a_renewed_certificate_is_used_without_a_restart(team):
    with team.http() as trusts_the_first:
        make_certificate(team.folder, "second")
        with pytest.raises(httpx.ConnectError):
            trusts_the_first.get("/health")
    assert team.complete("tiny").status_code == 200


def test_stopping_leaves_no_process(team):
    children = psutil.Process(team.supervisor.pid).children(recursive=True)
    team.supervisor.terminate()
    assert team.supervisor.wait(60) == 0
    wait_until(lambda: all(map(is_gone, children)))
