"""The queries that we ship, and promtool's way of running them."""

import json
import re

import yaml

from tests.deploy.programs import CHART, ROOT, run

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
ALERTS = [
    rule
    for group in yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
]


def adapter_queries(matchers):
    """The documented rules of prometheus-adapter, by their metrics, as it would fill them in."""
    text = (ROOT / "docs/kubernetes.md").read_text()
    rules = yaml.safe_load(re.search(r"```yaml\n(externalRules:.*?)```", text, re.DOTALL)[1])
    return {
        rule["seriesQuery"]: rule["metricsQuery"]
        .replace("<<.Series>>", rule["seriesQuery"])
        .replace("<<.LabelMatchers>>", matchers)
        for rule in rules["externalRules"]
    }


def check_with_promtool(folder, tests, *rule_files):
    """Fails unless promtool's unit tests pass. Their series have a sample each minute."""
    tests = [{"interval": "1m", **each} for each in tests]
    file = folder / "promtool.yaml"
    file.write_text(yaml.safe_dump({"rule_files": list(map(str, rule_files)), "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", file)
