"""The alert rules, evaluated by promtool on made-up series."""

import re

import yaml

from tests.deploy.programs import CHART, render, run
from tests.deploy.promql import ALERTS, check_with_promtool

JOB = 'job="tokenloom"'
WORKER, TENANT = 'model="m", worker="w"', 'tenant="t", model="m"'
FIRST_TOKEN = "time_to_first_token_seconds_bucket"
ON, OFF, BLIP = "1x60", "0x60", "0x57 1 1 1"  # a sample each minute, for an hour
RISING, FLAT, BURST = "0+60x60", "60x60", "0x55 60x4"


def state(name):
    return f'model_state{{model="m", state="{name}"}}'


def waits(quick):
    """Of 100 requests a minute, so many get a first token in 10 s."""
    counts = {"10.0": quick, "15.0": 100, "+Inf": 100}
    return {f'{FIRST_TOKEN}{{model="m", le="{le}"}}': f"0+{n}x60" for le, n in counts.items()}


def ends(failures):
    return {
        f"tenant_requests_total{{{TENANT}}}": "0+100x60",
        f"tenant_failures_total{{{TENANT}}}": f"0+{failures}x60",
    }


def preempts(each_minute):
    """Two routers report the same worker's counter."""
    names = (f'preemptions_total{{{WORKER}, instance="{router}"}}' for router in "ab")
    return dict.fromkeys(names, f"0+{each_minute}x60")


def refuses(reason, values):
    return {f'tenant_refusals_total{{tenant="t", reason="{reason}"}}': values}


def one(name, *histories):
    return [{name: values} for values in histories]


# An alert, its labels, the series on which it alone fires, and those on which none does.
CASES = [
    ("NoRouter", "", one("router_up", OFF, "1x50 stale"), one("router_up", ON, "1x58 0 0")),
    (
        "RouterDown",
        'instance="b"',
        one('router_up{instance="b"}', OFF) + one('up{instance="b"}', OFF),
        one('up{instance="b"}', ON, "1x57 0 0 0"),
    ),
    (
        "NoDetokenizer",
        'instance="a"',
        one("detokenizers", OFF),
        one("detokenizers", ON, "1x58 0 0"),
    ),
    ("ReloadFailed", 'instance="a"', one("reload_failed", ON), one("reload_failed", OFF)),
    ("Overloaded", "", one("refusals_total", RISING), one("refusals_total", FLAT, BURST)),
    (
        "MalformedFrames",
        'instance="a"',
        one("malformed_frames_total", RISING),
        one("malformed_frames_total", FLAT, BURST),
    ),
    (
        "ModelDown",
        'model="m"',
        one(state("down"), ON),
        one(state("down"), OFF, BLIP) + one(state("cold"), ON),
    ),
    ("ModelFailed", 'model="m"', one(state("failed"), ON), one(state("failed"), OFF)),
    (
        "ModelSlowToLoad",
        'model="m"',
        [{state(name): ON, 'model_open_calls{model="m"}': ON} for name in ("cold", "loading")],
        [
            {state(name): ON, 'model_open_calls{model="m"}': calls}
            for name, calls in (("cold", OFF), ("loading", BLIP), ("ready", ON))
        ],
    ),
    ("SlowFirstToken", 'model="m"', [waits(quick=94)], [waits(quick=96)]),
    ("RequestsFailing", 'model="m"', [ends(failures=6)], [ends(failures=4)]),
    (
        "WorkerSetAside",
        WORKER,
        one(f"worker_set_aside{{{WORKER}}}", ON),
        one(f"worker_set_aside{{{WORKER}}}", OFF, BLIP),
    ),
    (
        "RequestsKeepMoving",
        "",
        one("migrations_total", RISING),
        one("migrations_total", FLAT, "0x40 0+9x10 90x8"),
    ),
    ("FrequentPreemptions", 'model="m"', [preempts(7)], [preempts(5)]),
    (
        "TenantAtItsLimit",
        'tenant="t", reason="tokens"',
        [refuses("tokens", RISING)],
        [refuses("tokens", BURST), refuses("model", RISING)],
    ),
]


def scenario(series, expected):
    """One of promtool's tests, in which a router named a is up unless the series say otherwise."""
    inputs = []
    for each, values in ({"router_up": ON} | series).items():
        name, _, labels = each.rstrip("}").partition("{")
        name = name if name == "up" else f"tokenloom_{name}"
        router = "" if "instance=" in labels else 'instance="a", '
        inputs.append({"series": f"{name}{{{JOB}, {router}{labels}}}", "values": values})
    firing = 'sum without (job, severity, alertstate) (ALERTS{alertstate="firing"})'
    samples = [{"labels": each, "value": 1} for each in expected]
    check = {"expr": firing, "eval_time": "60m", "exp_samples": samples}
    return {"name": str(series), "input_series": inputs, "promql_expr_test": [check]}


def test_each_alert_fires_alone_and_only_when_it_should(tmp_path):
    rules = CHART / "alerts.yaml"
    run("promtool", "check", "rules", "--lint-fatal", rules)
    tests = []
    for alert, labels, firing, quiet in CASES:
        expected = f'{{alertname="Tokenloom{alert}", {labels}}}'
        tests += [scenario(series, [expected]) for series in firing]
        tests += [scenario(series, []) for series in quiet]
    check_with_promtool(tmp_path, tests, rules)


def test_every_alert_is_tested_and_documented_and_names_only_labels_that_it_has():
    labels = {f"Tokenloom{alert}": labels for alert, labels, *_ in CASES}
    assert list(labels) == [rule["alert"] for rule in ALERTS]
    documented = (CHART.parents[2] / "docs/dashboards.md").read_text()
    assert re.findall(r"^\| `(Tokenloom\w+)` \| (\w+)", documented, re.MULTILINE) == [
        (rule["alert"], rule["labels"]["severity"]) for rule in ALERTS
    ]
    for rule in ALERTS:
        named = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        assert all(f"{name}=" in labels[rule["alert"]] for name in named)


def test_the_chart_has_the_same_rules_for_its_own_routers(values, tmp_path):
    disabled = "--set=monitoring.disabledAlerts={TokenloomTenantAtItsLimit}"
    spec = render(values, "--namespace=team", disabled)["PrometheusRule", "tokenloom"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    matchers = 'job="tokenloom-routers", namespace="team"'
    labels = {"job": "tokenloom-routers", "namespace": "team"}
    assert [rule for group in spec["groups"] for rule in group["rules"]] == [
        rule | {"expr": rule["expr"].replace(JOB, matchers), "labels": rule["labels"] | labels}
        for rule in ALERTS
        if rule["alert"] != "TokenloomTenantAtItsLimit"
    ]
    for rule in ALERTS:
        assert rule["expr"].count(JOB) == len(re.findall(r"tokenloom_|\bup\b", rule["expr"]))
