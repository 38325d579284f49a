"""The Compose file, the systemd units, the Dockerfiles and the workflow."""

import configparser
import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import ROOT, attempt, run
from tokenloom.cli import build_app

UNITS = sorted((ROOT / "deploy/systemd").iterdir())
COMPOSE = ("docker-compose", "-f", ROOT / "deploy/compose.yaml")


def parse(arguments):
    """Raises if our command line does not take them."""
    return build_app().parse_args(arguments, exit_on_error=False, print_error=False)[0].__name__


def compose_services(*arguments, **variables):
    environment = os.environ | {"TOKENLOOM_API_KEY": "secret"} | variables
    return json.loads(run(*COMPOSE, *arguments, "--format=json", env=environment))["services"]


def test_the_compose_file():
    assert "TOKENLOOM_API_KEY" in attempt(*COMPOSE, "config").stderr
    services = compose_services("--profile=gpu", "config")
    commands = {name: parse(service["command"]) for name, service in services.items()}
    assert commands == {"keys": "keygen", "gpu-worker": "worker"} | {
        name: name for name in ("router", "frontend", "worker")
    }
    builds = [service["build"] for service in services.values() if "build" in service]
    assert [Path(each["context"], each["dockerfile"]).is_file() for each in builds] == [True] * 2


def test_composes_gpu_cluster_is_one_container_that_serves(cluster, tiny_model):
    chosen = {"MODEL": str(tiny_model), "TOKENLOOM_WORKERS": "2"}
    (service,) = compose_services("config", "gpu-cluster", **chosen).values()
    (wanted,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert service["image"].endswith("-cuda") and wanted["count"] == -1  # all
    assert parse(service["command"]) == "serve"
    command = [word.replace("0.0.0.0", "127.0.0.1") for word in service["command"]]
    addresses = (f"--listen={cluster.listen}", f"--handshake={cluster.handshake}")
    cluster.start(*command, f"--port={cluster.port}", *addresses, variables=service["environment"])
    cluster.ready(workers=2)
    cluster.wait_for_http()
    keys = ({}, {"x-api-key": "secret"})
    replies = [httpx.get(f"{cluster.url}/v1/models", headers=key) for key in keys]
    assert [reply.status_code for reply in replies] == [401, 200]
    (service,) = compose_services("config", "gpu-cluster").values()
    assert service["environment"].get("TOKENLOOM_WORKERS") is None  # so `serve` chooses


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
        if arguments[0] not in files:
            assert parse(arguments) == "serve"  # which stands in for the other three
            continue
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


def test_the_cuda_image_compiles_nothing_at_its_start_on_the_usual_cards():
    text = (ROOT / "deploy/Dockerfile.cuda").read_text()
    listed = re.search(r'^ARG ARCHITECTURES="(.+)"', text, re.MULTILINE)[1].split(";")
    real = {each.removesuffix("-real") for each in listed}
    assert real >= {"75", "80", "86", "89", "90", "120a"}
    assert "-DCMAKE_CUDA_ARCHITECTURES=$ARCHITECTURES" in text
    assert "CUDA_CACHE_PATH=/models/" in text  # the one lasting folder that it can write


@pytest.mark.parametrize(
    ("system", "stamp", "asked", "option"),
    [
        ("Linux", None, None, "CPU"),
        ("Darwin", None, None, "METAL"),
        ("Darwin", None, "cpu", "CPU"),
        ("Darwin", ".llama-cpu", None, "CPU"),
        ("Darwin", ".backend-cpu", None, "METAL"),
        ("Linux", ".backend-cuda", None, "CUDA"),
        ("Linux", ".llama-cuda", "rocm", "HIP"),
        ("Linux", None, "vulkan", "VULKAN"),
    ],
)
def test_make_builds_the_right_back_end_and_rpc(tmp_path, system, stamp, asked, option):
    (tmp_path / ".venv").mkdir()
    if stamp:
        (tmp_path / ".venv" / stamp).touch()
        os.utime(tmp_path / ".venv" / stamp, (0, 0))
    (tmp_path / "scripts").mkdir()
    for name in ("pyproject.toml", "constraints.txt", "setup.py", "scripts/amx.cmake"):
        (tmp_path / name).touch()
    (tmp_path / "uname").write_text(f"#!/bin/sh\necho {system}\n")
    (tmp_path / "uname").chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    arguments = ["-n", "-f", ROOT / "Makefile", "setup", *([f"BACKEND={asked}"] if asked else [])]
    planned = run("make", *arguments, cwd=tmp_path, env=environment)
    assert set(re.findall(r"cmake\.define\.GGML_(\w+)=ON", planned)) == {option, "RPC"}
    assert ("TOKENLOOM_METAL=OFF" in planned) == (option != "METAL")
    assert f"cmake.define.CMAKE_PROJECT_ggml_INCLUDE={tmp_path}/scripts/amx.cmake" in planned
