"""The Compose file, the systemd units, the Dockerfiles and the workflow."""

import configparser
import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from tests.deploy.programs import ROOT, attempt, run
from tokenloom.cli import build_app

UNITS = sorted((ROOT / "deploy/systemd").iterdir())


def parse(arguments):
    """Raises if our command line does not take them."""
    return build_app().parse_args(arguments, exit_on_error=False, print_error=False)[0].__name__


def test_the_compose_file():
    command = ("docker-compose", "-f", ROOT / "deploy/compose.yaml", "--profile=gpu", "config")
    assert "TOKENLOOM_API_KEY" in attempt(*command).stderr
    shown = run(*command, "--format=json", env=os.environ | {"TOKENLOOM_API_KEY": "secret"})
    services = json.loads(shown)["services"]
    commands = {name: parse(service["command"]) for name, service in services.items()}
    assert commands == {"keys": "keygen", "gpu-worker": "worker"} | {
        name: name for name in ("router", "frontend", "worker")
    }
    builds = [service["build"] for service in services.values() if "build" in service]
    assert [Path(each["context"], each["dockerfile"]).is_file() for each in builds] == [True] * 2


def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    for unit in UNITS:  # it wants the program to exist
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/tokenloom", sys.prefix))
    paths = [str(path).replace("@", "@a") for path in tmp_path.iterdir()]
    result = attempt("systemd-analyze", "verify", *paths)
    assert result.returncode == 0 and "tokenloom" not in result.stdout + result.stderr


def test_the_units_commands_make_a_cluster_from_variables_alone(cluster, tiny_model):
    files = {
        "router": {"LISTEN": cluster.listen, "HANDSHAKE": cluster.handshake},
        "frontend": {"ROUTER": cluster.listen, "PORT": str(cluster.port)},
        "worker": {"MODEL": str(tiny_model), "CONNECT": cluster.handshake, "NAME": "mine"},
    }
    for path in UNITS:
        unit = configparser.RawConfigParser()
        unit.read(path)
        _, *arguments = shlex.split(unit["Service"]["ExecStart"])
        variables = {f"TOKENLOOM_{name}": value for name, value in files[arguments[0]].items()}
        cluster.start(*arguments, variables=variables)
    cluster.wait_for_http()
    reply = cluster.openai().completions.create(model="mine", prompt="Hi", max_tokens=1)
    assert reply.usage.completion_tokens == 1


def test_the_workflow():
    workflow = ROOT / ".github/workflows/ci.yaml"
    run("actionlint", workflow)
    assert "run: .ci/run" in workflow.read_text()


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cuda"])
def test_an_image_has_what_it_copies_and_the_charts_user(name):
    text = (ROOT / "deploy" / name).read_text()
    let_in = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        folder.split("/")[0] for folder in settings["tool"]["setuptools"]["package-dir"].values()
    }
    needed |= {settings["project"]["readme"], *settings["project"]["license-files"]}
    needed |= set(re.search(r"^COPY (.+) /source/$", text, re.MULTILINE)[1].split())
    assert needed <= let_in and all((ROOT / path).exists() for path in let_in)
    (user,) = re.findall(r"^USER (\d+)$", text, re.MULTILINE)
    helpers = (ROOT / "deploy/helm/tokenloom/templates/_helpers.tpl").read_text()
    assert user != "0" and f"runAsUser: {user}\n" in helpers
    assert parse(json.loads(re.search(r"^CMD (.+)", text, re.MULTILINE)[1])) == "serve"
