"""The tools that check deploy/. scripts/test-tools.sh installs them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tokenloom"


def find(name):
    folders = (f"{ROOT}/.tools/conda/bin", f"{ROOT}/.tools/bin", os.environ["PATH"])
    path = shutil.which(name, path=os.pathsep.join(folders))
    return path or pytest.skip(f"{name} is not installed; see scripts/test-tools.sh")


def attempt(name, *arguments, **options):
    command = [find(str(name)), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def run(name, *arguments, **options):
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(values, *flags):
    """The chart's objects, by their kinds and names."""
    rendered = run("helm", "template", "tokenloom", CHART, "--values", values, *flags)
    objects = filter(None, yaml.safe_load_all(rendered))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}
