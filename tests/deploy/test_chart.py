import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.local_pods import LocalPods
from tests.deploy.programs import CHART, attempt, run
from tests.support.load import under_load
from tests.support.processes import wait_until

CLUSTER_FILE = """
threads = 1
models.chat = { source = "/models/tiny.gguf", load = "on-demand", aliases = ["gpt"] }
tenants.search = { keys = ["%s"] }
tenants.ops = { keys = ["key-of-ops"], operator = true }
"""
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


def test_it_lints_and_names_what_is_missing(values):
    run("helm", "lint", "--strict", CHART, "--values", values)
    for setting, cause in (
        ("image.repository=", "image.repository"),
        ("keys.api=", "keygen"),
        ("models.third.gpus=1", "needs a source"),
        ("models.Third.source=x", "small letters"),
        ("models.first.gpus=1.5", "whole, or a share"),
        ("models.first.gpus=0.0001", "whole, or a share"),
        ("models.first.gpus=-1", "whole, or a share"),
    ):
        result = attempt("helm", "template", CHART, "--values", values, f"--set={setting}")
        assert result.returncode and cause in result.stderr


@pytest.mark.parametrize(
    ("settings", "limits", "share"),
    [
        ({"gpus": 0}, {}, None),
        ({"gpus": 2}, {"nvidia.com/gpu": 2}, None),
        ({"gpus": 0.25}, {"nvidia.com/gpu": 1}, "0.25"),
        ({"gpus": "0.5", "gpuResource": "a.example/slice"}, {"a.example/slice": 1}, "0.5"),
    ],
)
def test_a_worker_asks_for_whole_gpus_or_keeps_to_its_slice(values, settings, limits, share):
    own = f"--set-json=models.first={json.dumps({'source': 'x', **settings})}"
    rendered = run("helm", "template", "tokenloom", CHART, "--values", values, own)
    (container,) = next(
        each["spec"]["template"]["spec"]["containers"]
        for each in filter(None, yaml.safe_load_all(rendered))
        if (each["kind"], each["metadata"]["name"]) == ("Deployment", "tokenloom-worker-first")
    )
    assert container["resources"]["limits"] == {"cpu": "4", "memory": "8Gi", **limits}
    assert container["image"].endswith("-cuda") == bool(limits)
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert variables.get("TOKENLOOM_GPU_SHARE") == share


@pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")
def test_its_containers_serve_through_a_rolling_update(cluster, values, tiny_model):
    rendered = run("helm", "template", "tokenloom", CHART, "--values", values)
    kube, ports = LocalPods(cluster, rendered, tiny_model), json.loads(values.read_text())["ports"]

    def samples(router, name):
        text = httpx.get(f"http://{router.address}:{ports['probe']}/metrics").text
        families = text_string_to_metric_families(text)
        return [s.value for family in families for s in family.samples if s.name == name]

    routers = [kube.start("tokenloom-router") for _ in range(2)]
    frontend = kube.start("tokenloom-frontend")
    wait_until(lambda: all(pod.passes("livenessProbe") for pod in kube.pods))
    assert not any(pod.passes("readinessProbe") for pod in kube.pods)
    workers = [kube.start(f"tokenloom-worker-{key}") for key in ("first", "first", "second")]
    wait_until(lambda: all(pod.passes(probe) for pod in kube.pods for probe in PROBES))
    wait_until(lambda: all(samples(each, "tokenloom_workers") == [2, 1] for each in routers))
    url = f"http://{frontend.address}:{ports['http']}/tokenize"
    aliased = {"model": "1st", "prompt": "Hi"}
    assert httpx.post(url, json=aliased, headers={"Authorization": "Bearer secret"}).is_success

    url = f"http://{frontend.address}:{ports['http']}"
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
    assert [model.id for model in api.models.list()] == ["first", "Org/second v1.0"]
    assert httpx.get(f"{url}/v1/models").status_code == 401
    info = httpx.get(f"{url}/tokenizer_info?model=first", headers={"x-api-key": "secret"}).json()
    assert info["chat_template"].startswith("custom ")

    def ask():
        asked = {"prompt": "Hi", "max_tokens": 500, "extra_body": {"ignore_eos": True}}
        return api.completions.create(model="first", **asked).usage.completion_tokens

    with under_load(ask) as answers:
        newest = kube.start("tokenloom-router")  # which the workers must find by themselves
        wait_until(lambda: newest.passes("readinessProbe"))
        wait_until(lambda: samples(newest, "tokenloom_workers") == [2, 1])
        kube.delete(workers[0])
        kube.delete(
            max(routers, key=lambda each: samples(each, "tokenloom_generated_tokens_total"))
        )
    assert set(answers) == {500}
    assert all(json.loads(line) for line in cluster.log.splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")
def test_a_files_cold_model_wakes_and_its_keys_change_under_load(cluster, values, tiny_model):
    def rendered(key):
        (file := cluster.folder / "cluster.toml").write_text(CLUSTER_FILE % key)
        flags = (f"--set-file=config={file}", "--set=models=null,keys.api=,keys.client=")
        return run("helm", "template", "tokenloom", CHART, "--values", values, *flags)

    def ask(key="key-of-ops"):
        asked = {"model": "gpt", "prompt": "Hi", "max_tokens": 200, "ignore_eos": True}
        url = f"http://{frontend.address}:{ports['http']}/v1/completions"
        return httpx.post(url, json=asked, headers={"x-api-key": key}, timeout=60).status_code

    def has(router, line):
        return line in httpx.get(f"http://{router.address}:{ports['probe']}/metrics").text

    kube = LocalPods(cluster, rendered("old"), tiny_model)
    ports = json.loads(values.read_text())["ports"]
    old, later = kube.start("tokenloom-router"), kube.reserve_router()
    frontend = kube.start("tokenloom-frontend")
    # Or else no call could reach the router, and nothing would ever start a worker.
    wait_until(lambda: all(pod.passes("readinessProbe") for pod in kube.pods))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(ask, "old")
        wait_until(lambda: has(old, 'tokenloom_model_open_calls{model="chat"} 1.0'))
        kube.start("tokenloom-worker-chat")  # as the autoscaler would
        assert (first.result(), ask("new")) == (200, 401)

    kube.apply(rendered("new"))
    with under_load(ask, at_once=2) as statuses:
        new = kube.start("tokenloom-router", later)
        wait_until(lambda: new.passes("readinessProbe"))
        kube.delete(old)
    assert set(statuses) == {200}
    wait_until(lambda: (ask("old"), ask("new")) == (401, 200))
