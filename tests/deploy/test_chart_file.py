"""The chart with a cluster file, or with the same keys in its values."""

import base64
import json
import tomllib
from dataclasses import replace
from typing import get_origin

import pytest
import yaml

from tests.deploy.local_pods import expand_variables
from tests.deploy.programs import CHART, attempt, render, run
from tokenloom.cli import build_app
from tokenloom.launch.cluster_file.contents import LaunchKeys, ModelKeys
from tokenloom.launch.cluster_file.reader import read_cluster_file
from tokenloom.launch.cluster_file.tables import types_of
from tokenloom.launch.cluster_file.tenants import TenantKeys
from tokenloom.worker.config import WorkerConfig

FILE = r"""
version = 1
host = "0.0.0.0"
max-seqs = 8
policy = "Round_Robin"
api_keys = ["key-of-one", "key-of-two"]
log_level = "debug"
strict = true
allow_origin = ["https://a.example", "https://b.example"]

[models.chat]
source = "owner/repo:Q4_K_M"
workers = 3
aliases = ["gpt-4o-mini", "\"ü\" <&>"]
max_seqs = 16
kv_tokens = 1_000_000
temperature = 0.0
top_k = -1
prefix_cache = false
chat_template = "chatml"
chat_template_kwargs = { preserve_thinking = true }
lora = ["sql=/models/sql.gguf", "/models/style.gguf:0.5"]
dry_sequence_breaker = ["$(HF_TOKEN)", "$$"]
drain_seconds = 90

[models."Org/Large v1.0"]
model = "/models/large.gguf"
alias = "large"
lora = { legal = "/models/legal.gguf" }
reasoning = false
kv_type = "Q8_0"
tensor_split = [3, 1]
gpus = 2
cpus = 6
load = "on demand"
idle_seconds = 200
load-seconds = 900

[tenants.search]
keys = ["key-of-search"]
weight = 2.5
tokens_per_minute = 100_000_000
models = ["chat"]

[tenants."ops.team"]
keys = "key-of-ops"
operator = true
"""
CHAT, LARGE = "tokenloom-worker-chat", "tokenloom-worker-org-large-v1-0-82e3b74d"
MODEL = '[models.a]\nsource = "owner/repo"\n'
WITH_A_KEY = 'api_key = "secret"\n' + MODEL


@pytest.fixture
def bare(tmp_path):
    """Returns a function that gives the values' file and Helm's flags for a cluster file."""

    def write(text="", **more):
        values = {"image": {"repository": "x"}, "keys": {"cluster": "c"}}
        values |= {"monitoring": {"serviceMonitor": True}} | more
        (tmp_path / "values.json").write_text(json.dumps(values))
        (tmp_path / "cluster.toml").write_text(text)
        return tmp_path / "values.json", f"--set-file=config={tmp_path}/cluster.toml"

    return write


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def container(objects, name):
    return pod(objects, name)["spec"]["containers"][0]


def parsed(objects, name):
    """What our command line makes of a container's arguments."""
    words = container(objects, name)["args"]
    words = [expand_variables(word, {"POD_IP": "127.0.0.1"}) for word in words]
    return build_app().parse_args(words, exit_on_error=False, print_error=False)[1].arguments


def read(text, folder):
    (folder / "read.toml").write_text(text)
    return read_cluster_file(folder / "read.toml")


def routers_file(objects):
    return base64.b64decode(objects["Secret", "tokenloom-config"]["data"]["cluster.toml"]).decode()


def flags_of(command):
    arguments = build_app()[command].assemble_argument_collection()
    named = (each for each in arguments if each.name.startswith("--") and not each.children)
    return {each.name[2:].replace("-", "_"): each for each in named}


def test_the_chart_knows_every_key_of_a_cluster_file():
    keys = yaml.safe_load((CHART / "file-keys.yaml").read_text())
    known = {*keys["refused"], *keys["top"], *keys["model"], *keys["synonyms"]}
    for command in ("worker", "router", "frontend"):
        flags = flags_of(command)
        for kind, names in keys[command].items():
            for name in names:
                hint, choices = flags[name].hint, flags[name].get_choices()
                assert kind == {tuple: "list", bool: "switch"}.get(
                    get_origin(hint) or hint, "value"
                )
                assert kind == "switch" or keys["choices"].get(name, []) == list(choices or ())
            known |= set(names)
    ours = {*flags_of("serve"), *flags_of("worker"), *types_of(ModelKeys, LaunchKeys)}
    assert ours - known == {"config"}, "add the others to file-keys.yaml"
    assert set(keys["tenant"]) == types_of(TenantKeys).keys()


def test_prefill_workers_get_a_deployment_of_their_own(bare):
    def roles_and_replicas(objects):
        names = [name for kind, name in objects if kind == "Deployment" and "worker" in name]
        return {
            (settings.name, settings.role): objects["Deployment", name]["spec"].get("replicas")
            for name in names
            for settings in [parsed(objects, name)["config"]]
        }

    split = WITH_A_KEY + "workers = 5\nprefill_workers = 2\n"
    assert roles_and_replicas(render(*bare(split))) == {("a", "prefill"): 2, ("a", "decode"): 3}
    objects = render(*bare(split, worker={"autoscaling": {"enabled": True}}))
    assert roles_and_replicas(objects) == {("a", "prefill"): 2, ("a", "decode"): None}
    scaled = [name for kind, name in objects if kind == "HorizontalPodAutoscaler"]
    assert scaled == ["tokenloom-worker-a"]


def test_workers_may_fetch_from_each_other_and_nobody_else_from_them(bare):
    objects = render(*bare(WITH_A_KEY, networkPolicy={"enabled": True}))
    policy = objects["NetworkPolicy", "tokenloom-worker"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]


def test_each_process_gets_what_our_own_reader_makes_of_the_file(bare, tmp_path):
    objects, file = render(*bare(FILE)), read(FILE, tmp_path)
    workers = {name for kind, name in objects if kind == "Deployment" and "worker" in name}
    assert workers == {CHAT, LARGE}  # and not the chart's default model
    for name, model in ((CHAT, file.models["chat"]), (LARGE, file.models["Org/Large v1.0"])):
        given = parsed(objects, name)
        (settings,) = [each for each in given.values() if isinstance(each, WorkerConfig)]
        assert (given["model"], given["logs"]) == (model.keys.source, file.logs)
        assert settings.template_args == model.worker.template_args  # but for JSON's spaces
        same = {"chat_template_kwargs": None}
        assert replace(settings, **same) == replace(model.worker, **same)
    assert objects["Deployment", CHAT]["spec"]["replicas"] == 3
    grace = pod(objects, CHAT)["spec"]["terminationGracePeriodSeconds"]
    assert grace > parsed(objects, CHAT)["drain_seconds"] == 90
    limits = {"cpu": "6", "memory": "8Gi", "nvidia.com/gpu": 2}
    assert container(objects, LARGE)["resources"]["limits"] == limits

    assert read(routers_file(objects), tmp_path).rules == file.rules
    assert parsed(objects, "tokenloom-router")["routing"].policy == "round-robin"
    frontend = parsed(objects, "tokenloom-frontend")["settings"]
    assert frontend == replace(file.frontend, tenant_keys=True, drain_seconds=120)
    assert "key-of-" not in json.dumps(list(objects.values()))


def test_values_take_the_same_keys_as_a_file(bare):
    file = tomllib.loads(FILE)
    models = {"smol": None, "chat": file["models"]["chat"] | {"log_level": "debug"}}
    ours = render(*bare(models=models, tenants=file["tenants"]))
    theirs = render(*bare(FILE))
    worker = "Deployment", CHAT
    assert ours[worker] == theirs[worker]
    assert routers_file(ours).endswith(routers_file(theirs).split("\n\n", 2)[2])


def test_values_add_to_a_file_and_override_it(bare):
    chat = {"gpus": 1, "replicas": 5, "kv-tokens": 64, "flags": ["--max-seqs=4", "--prefix-cache"]}
    models = {"chat": chat, "big": {"name": "Org/Large v1.0"}, "more": {"source": "own.gguf"}}
    tenants = {"search": {"keys": ["new"], "models": []}, "ops.team": {"operator": False}}
    objects = render(*bare(FILE, models=models, tenants=tenants))
    config = parsed(objects, CHAT)["config"]
    assert (config.max_seqs, config.kv_tokens, config.prefix_cache) == (4, 64, True)
    assert container(objects, CHAT)["image"].endswith("-cuda")
    assert objects["Deployment", CHAT]["spec"]["replicas"] == 5
    assert parsed(objects, "tokenloom-worker-big")["model"] == "/models/large.gguf"
    written = tomllib.loads(routers_file(objects))
    assert written["models"].keys() == {"chat", "Org/Large v1.0", "more"}
    assert written["tenants"] == {
        "search": {"keys": ["new"], "models": [], "weight": 2.5, "tokens_per_minute": 10**8},
        "ops.team": {"keys": "key-of-ops", "operator": False},
    }


def test_a_change_replaces_only_the_pods_that_it_concerns(bare):
    before = render(*bare(FILE))

    def replaced(old, new):
        after = render(*bare(FILE.replace(old, new)))
        names = [name for kind, name in after if kind == "Deployment"]
        return [name for name in names if pod(after, name) != pod(before, name)]

    assert replaced("key-of-search", "another") == ["tokenloom-router"]
    assert replaced("max_seqs = 16", "max_seqs = 4") == [CHAT]
    assert replaced("workers = 3", "workers = 4") == []


def test_without_tenants_a_frontend_has_only_a_clients_key(values):
    objects = render(values, "--set=models.first.affinity=ignored")
    assert "cluster.key" not in json.dumps(pod(objects, "tokenloom-frontend"))
    assert "optional" not in json.dumps(pod(objects, "tokenloom-frontend"))
    assert parsed(objects, "tokenloom-router")["routing"].expect == ("first", "Org/second v1.0")
    assert ("Secret", "tokenloom-config") not in objects


@pytest.mark.parametrize(
    ("scaling", "most", "targets"),
    [
        ({}, 2, {"tokenloom_model_open_calls": "1m"}),
        (
            {"enabled": True},
            8,
            {"tokenloom_model_open_calls": "1M", "tokenloom_queued_requests": "4"},
        ),
    ],
)
def test_an_on_demand_model_scales_from_zero(bare, scaling, most, targets):
    objects = render(*bare(FILE, models={"Org/Large v1.0": {"autoscaling": scaling}}))
    assert "replicas" not in objects["Deployment", LARGE]["spec"]
    (scaler,) = [each["spec"] for (kind, _), each in objects.items() if "Autoscaler" in kind]
    assert scaler["scaleTargetRef"]["name"] == LARGE
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (0, most)
    assert scaler["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 200
    metrics = [each["external"] for each in scaler["metrics"]]
    assert {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics} == targets
    (endpoint,) = objects["ServiceMonitor", "tokenloom"]["spec"]["endpoints"]
    relabelled = {each["replacement"]: each["regex"] for each in endpoint["metricRelabelings"]}
    for each in metrics:
        key = each["metric"]["selector"]["matchLabels"]["model_key"]
        assert relabelled[key] == r"Org/Large v1\.0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "prefill_workers = 2", "so give at least 3"),
        (MODEL + "prefill_workers = 1\nrole = 'decode'", "leave out role"),
        (MODEL + "prefill_workers = -1", "whole number from 0"),
        ("cluster.toml", "use --set-file"),
        ("[tenants.a]\nkeys = [hush]", "not valid TOML: see line 2"),
        ("version = 2", "reads version 1"),
        ("polcy = 1", "polcy is not a key here; the nearest is policy"),
        ("port = 1", "port cannot be used in Kubernetes: set ports.http"),
        ('tls-key = "a.pem"', "end TLS at an Ingress"),
        ('model = "owner/repo"', "give each model a [models.NAME] table"),
        ("models.a = 1", "models.a must be a table"),
        ("[models.a]", "models.a needs a source"),
        ('models.a.source = "models/a.gguf"', "models.a.source: a pod does not have"),
        ('models.a.source = "/home/me/a"', "under /models"),
        (f'{MODEL}lora = ["a=/models/a.gguf,b=b.gguf"]', "lora: a pod does not have b.gguf"),
        (f'{MODEL}chat_template = "chat.jinja"', "a pod does not have chat.jinja"),
        (f'kv_disk = "cache"\n{MODEL}', "kv_disk: a pod does not have cache"),
        (f"{MODEL}idle_second = 1", "the nearest is idle_seconds"),
        (f"{MODEL}top-k = 1\ntop_k = 2", "models.a.top_k is given twice"),
        (f"{MODEL}threads = [1, 2]", "takes one value"),
        (f'{MODEL}cpu_moe = "no"', "true or false"),
        (f"{MODEL}workers = 1.5", "whole number"),
        (f'{MODEL}load = "lazy"', "always or on-demand"),
        (f'{MODEL}load = "on-demand"\nidle_seconds = 3601', "at most 3600"),
        ('[tenants."a b"]', "a name has up to 64 letters"),
        (f'{MODEL}[tenants.t]\nmodels = ["b"]', "tenants.t.models has b, which is no model's"),
        ('[tenants.a]\nkey = ["hush"]', "tenants.a.key is not a key here; the nearest is keys"),
        ('[tenants.a]\nkeys = ["hush", 1]', "tenants.a.keys takes a list of texts"),
    ],
)
def test_what_cannot_work_fails_to_render_with_the_reason(bare, text, message):
    result = attempt("helm", "template", CHART, "--values", *bare(text))
    assert result.returncode and message in result.stderr and "hush" not in result.stderr


def test_what_needs_prometheus_fails_without_it(bare):
    run("helm", "lint", "--strict", CHART, "--values", *bare(FILE))
    for text, alerts in ((FILE, False), ("tenants.a.weight = 1", True)):
        flags = bare(text, monitoring={"alerts": alerts})
        result = attempt("helm", "template", CHART, "--values", *flags)
        assert result.returncode and "needs monitoring.serviceMonitor" in result.stderr
