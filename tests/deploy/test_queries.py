"""The dashboard's, the alerts' and the autoscalers' queries, against a real router's metrics."""

import json
import re
from collections import defaultdict

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.programs import render
from tests.deploy.promql import ALERTS, DASHBOARD, adapter_queries, check_with_promtool
from tests.support.processes import Cluster
from tokenloom.protocol.transport.addresses import free_port

FILE = """
models.tiny.source = "tiny.gguf"
models.rare = { source = "rare.gguf", load = "on-demand" }
tenants.search = { keys = ["key-of-search"], tokens_per_minute = 60, max_open_requests = 4 }
"""
TARGET = {"job": "tokenloom", "instance": "a", "namespace": "team"}  # Prometheus adds these
PANELS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}


@pytest.fixture(scope="module")
def samples(tiny_model):
    """A router's metrics, once a tenant has been answered and has met its limit on tokens."""
    with Cluster() as cluster:
        (file := cluster.folder / "cluster.toml").write_text(FILE)
        probe = f"127.0.0.1:{free_port()}"
        cluster.router(f"--config={file}", f"--probe={probe}")
        cluster.worker(tiny_model, "--name=tiny")
        cluster.frontend("--tenant-keys")
        cluster.ready()
        asked = {"model": "tiny", "prompt": "Hi", "max_tokens": 40, "ignore_eos": True}
        with cluster.http() as http:
            http.headers["Authorization"] = "Bearer key-of-search"
            statuses = {http.post("/v1/completions", json=asked).status_code for _ in range(5)}
        assert statuses == {200, 429}
        families = text_string_to_metric_families(httpx.get(f"http://{probe}/metrics").text)
        return [sample for family in families for sample in family.samples]


def test_every_metric_and_label_that_a_query_names_is_exported(samples):
    exported = defaultdict(lambda: defaultdict(set))
    for name, labels in [("up", {}), *(sample[:2] for sample in samples)]:
        for label, value in (TARGET | labels).items():
            exported[name][label].add(value)
    queries = [(each["expr"], re.findall(r"{{(\w+)}}", each["legendFormat"])) for each in PANELS]
    queries += [(rule["expr"], []) for rule in ALERTS]
    queries += [(each, []) for each in adapter_queries('model="tiny"').values()]
    queries += [(each, [name]) for name, each in VARIABLES.items() if name != "source"]
    for query, shown in queries:
        selectors = re.findall(r"\b(tokenloom_\w+|up\b)(?:{(.*?)})?", query)
        assert selectors and {name for name, _ in selectors} <= exported.keys(), query
        for name, matchers in selectors:
            for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert label in exported[name], query
                if pattern.startswith("$"):
                    assert pattern[1:] == label and label in VARIABLES, query
                else:
                    assert any(re.fullmatch(pattern, v) for v in exported[name][label]), query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", query)))
        labels = {label for name, _ in selectors for label in exported[name]}
        assert {*grouped, *shown} <= labels, query


def test_every_panel_has_an_answer_with_the_labels_of_its_legend(samples, tmp_path):
    # All rise, so that no answer is filtered out for being zero.
    series = [
        {"series": f"{name}{{{', '.join(f'{k}={v!r}' for k, v in (TARGET | labels).items())}}}"}
        | {"values": "1+1x5"}
        for name, labels, *_ in samples
    ]
    checks = []
    for panel in PANELS:
        query = re.sub(r"\$\w+", ".*", panel["expr"].replace("$__rate_interval", "4m"))
        for label in re.findall(r"{{(\w+)}}", panel["legendFormat"]):
            # This leaves out the series that lack the label.
            query = f"({query}) unless on ({label}) vector(1)"
        answered = {"expr": f"count({query}) > bool 0", "exp_samples": [{"value": 1}]}
        checks.append(answered | {"eval_time": "5m"})
    check_with_promtool(tmp_path, [{"input_series": series, "promql_expr_test": checks}])


@pytest.mark.parametrize(
    ("open_calls", "placed", "wanted"),
    [("0x5", "7x5", 0), ("0x4 2", "0x5", 2), ("0x5", "7x4 8", 1)],
    ids=["idle", "waiting", "a call between two scrapes"],
)
def test_the_autoscaler_sees_whether_a_model_is_in_use(open_calls, placed, wanted, tmp_path):
    series = {"model_open_calls": open_calls, "queue_seconds_count": placed}
    inputs = [{"series": f'tokenloom_{k}{{model_key="m"}}', "values": v} for k, v in series.items()]
    query = adapter_queries('model_key="m"')["tokenloom_model_open_calls"]
    check = {"expr": query, "eval_time": "5m", "exp_samples": [{"value": wanted}]}
    check_with_promtool(tmp_path, [{"input_series": inputs, "promql_expr_test": [check]}])


def test_the_chart_ships_the_same_dashboard(values):
    shipped = render(values)["ConfigMap", "tokenloom-dashboard"]["data"]["tokenloom.json"]
    assert json.loads(shipped) == DASHBOARD
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
