"""The chart with a cluster file, or with the same keys in its values."""

import base64
import json
import tomllib
from typing import get_origin

import pytest
import yaml

from tests.deploy.local_pods import expand_variables
from tests.deploy.programs import CHART, attempt, render, run
from tokenloom.cli import build_app

FILE = r"""
version = 1
host = "0.0.0.0"
max-seqs = 8
policy = "round-robin"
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
source = "/models/large.gguf"
load = "on-demand"
idle_seconds = 200
load-seconds = 900

[tenants.search]
keys = ["key-of-search"]
weight = 2.5
tokens_per_minute = 100_000_000
models = ["chat"]

[tenants."ops team"]
keys = ["key-of-ops"]
operator = true
"""
LARGE = "tokenloom-worker-org-large-v1-0-82e3b74d"
MODEL = '[models.a]\nsource = "owner/repo"\n'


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


def secret(objects, key):
    return base64.b64decode(objects["Secret", "tokenloom-config"]["data"][key]).decode()


def test_the_chart_has_a_key_for_every_flag_of_ours():
    keys, app = yaml.safe_load((CHART / "file-keys.yaml").read_text()), build_app()

    def flags(command):
        arguments = app[command].assemble_argument_collection()
        return {
            each.name[2:].replace("-", "_"): "list"
            if get_origin(each.hint) is tuple
            else "switch"
            if each.hint is bool
            else "value"
            for each in arguments
            if each.name.startswith("--") and not each.children
        }

    handled = {*keys["refused"], *keys["top"], *keys["model"], "config"}
    for command in ("worker", "router", "frontend"):
        listed = {key: kind for kind, names in keys[command].items() for key in names}
        assert listed.items() <= flags(command).items()
        if command == "worker":
            assert flags(command).keys() - listed.keys() <= handled
        handled |= listed.keys()
    assert flags("serve").keys() - handled == set(), "add them to file-keys.yaml"


def test_a_files_keys_reach_the_processes_that_they_are_for(bare):
    objects = render(*bare(FILE))
    workers = {name for kind, name in objects if kind == "Deployment" and "worker" in name}
    assert workers == {"tokenloom-worker-chat", LARGE}  # and not the chart's default model

    chat = parsed(objects, "tokenloom-worker-chat")
    config = chat["config"]
    assert (chat["model"], chat["logs"].log_level) == ("owner/repo:Q4_K_M", "debug")
    assert (config.name, config.max_seqs, config.kv_tokens) == ("chat", 16, 1_000_000)
    assert (config.temperature, config.top_k, config.prefix_cache) == (0, -1, False)
    assert json.loads(config.template_args) == {"preserve_thinking": True}
    assert [each.name for each in config.adapters] == ["sql", "style"]
    assert config.dry_sequence_breaker == ("$(HF_TOKEN)", "$$")
    assert objects["Deployment", "tokenloom-worker-chat"]["spec"]["replicas"] == 3
    grace = pod(objects, "tokenloom-worker-chat")["spec"]["terminationGracePeriodSeconds"]
    assert grace > chat["drain_seconds"] == 90

    large = parsed(objects, LARGE)["config"]
    assert (large.name, large.max_seqs, large.prefix_cache) == ("Org/Large v1.0", 8, True)
    assert parsed(objects, "tokenloom-router")["routing"].policy == "round-robin"
    frontend = parsed(objects, "tokenloom-frontend")["config"]
    assert frontend.strict and frontend.allow_origin == ("https://a.example", "https://b.example")


def test_the_routers_file_has_the_models_and_tenants_and_only_a_secret_has_keys(bare):
    objects = render(*bare(f'api_key = ["key-of-one", "key-of-two"]\n{FILE}'))
    written, given = tomllib.loads(secret(objects, "cluster.toml")), tomllib.loads(FILE)
    assert written["tenants"] == given["tenants"]
    assert written["models"]["chat"]["aliases"] == given["models"]["chat"]["aliases"]
    large = {"source": "/models/large.gguf", "load": "on-demand", "load_seconds": 900}
    assert written["models"]["Org/Large v1.0"] == large
    assert secret(objects, "api-keys") == "key-of-one,key-of-two"
    assert "key-of-" not in json.dumps(list(objects.values()))


def test_values_take_the_same_keys_as_a_file(bare):
    file = tomllib.loads(FILE)
    models = {"smol": None, "chat": file["models"]["chat"] | {"log_level": "debug"}}
    ours = render(*bare(models=models, tenants=file["tenants"]))
    theirs = render(*bare(FILE))
    worker = "Deployment", "tokenloom-worker-chat"
    assert ours[worker] == theirs[worker]
    assert secret(ours, "cluster.toml").endswith(secret(theirs, "cluster.toml").split("\n\n", 2)[2])


def test_values_add_to_a_file_and_override_it(bare):
    chat = {"gpus": 1, "replicas": 5, "kv-tokens": 64, "flags": ["--max-seqs=4", "--prefix-cache"]}
    models = {"chat": chat, "big": {"name": "Org/Large v1.0"}, "more": {"source": "own.gguf"}}
    tenants = {"search": {"keys": ["new"], "models": []}, "ops team": {"operator": False}}
    objects = render(*bare(FILE, models=models, tenants=tenants))
    config = parsed(objects, "tokenloom-worker-chat")["config"]
    assert (config.max_seqs, config.kv_tokens, config.prefix_cache) == (4, 64, True)
    assert container(objects, "tokenloom-worker-chat")["image"].endswith("-cuda")
    assert objects["Deployment", "tokenloom-worker-chat"]["spec"]["replicas"] == 5
    assert parsed(objects, "tokenloom-worker-big")["model"] == "/models/large.gguf"
    written = tomllib.loads(secret(objects, "cluster.toml"))
    assert written["models"].keys() == {"chat", "Org/Large v1.0", "more"}
    assert written["tenants"] == {
        "search": {"keys": ["new"], "models": [], "weight": 2.5, "tokens_per_minute": 10**8},
        "ops team": {"keys": ["key-of-ops"], "operator": False},
    }


def test_a_change_replaces_only_the_pods_that_it_concerns(bare):
    before = render(*bare(FILE))

    def replaced(old, new):
        after = render(*bare(FILE.replace(old, new)))
        names = [name for kind, name in after if kind == "Deployment"]
        return [name for name in names if pod(after, name) != pod(before, name)]

    assert replaced("key-of-search", "another") == ["tokenloom-router"]
    assert replaced("max_seqs = 16", "max_seqs = 4") == ["tokenloom-worker-chat"]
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
        ("cluster.toml", "use --set-file"),
        ("[tenants.a]\nkeys = [hush]", "not valid TOML: see line 2"),
        ("version = 2", "reads version 1"),
        ("polcy = 1", "polcy is not a key here; the nearest is policy"),
        ("port = 1", "port cannot be used in Kubernetes: set ports.http"),
        ('tls-key = "a.pem"', "end TLS at an Ingress"),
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
