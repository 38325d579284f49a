"""Installs, used from outside the checkout. They borrow this environment's dependencies."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import ROOT, run
from tests.support.processes import run_cli
from tokenloom.models.llama.binding import TESTED_VERSION
from tokenloom.worker.kernels.selection import load_kernels

DEPENDENCIES = Path(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A source archive, and a wheel built from it. Only this compiles the kernels."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


def pip(folder, *arguments):
    """Run pip, without a compiler, on the environment in `folder`."""
    environment = os.environ | dict.fromkeys(("CC", "CXX"), str(folder / "none"))
    return run(folder / "bin/pip", *arguments, cwd=folder, env=environment)


def install(folder, source):
    """Gives the new environment's site-packages."""
    run(sys.executable, "-m", "venv", folder)
    pip(folder, "install", "--no-deps", "--no-cache-dir", source)
    return next(folder.glob("lib/*/site-packages"))


def test_the_wheel_has_every_file_and_nothing_else(dist):
    names = zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()
    walk = os.walk(ROOT / "src/tokenloom", followlinks=True)
    files = [Path(top, name) for top, _, files in walk for name in files if ".pyc" not in name]
    expected = {str(path.relative_to(ROOT / "src")) for path in files if "native" not in path.parts}
    assert any(name.endswith("/_cpu.abi3.so") for name in names)
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "tokenloom/py.typed" in names and any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("kind", ["*.whl", "git"])
def test_an_install_serves_with_our_kernels_or_without(dist, tmp_path, cluster, tiny_model, kind):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    site = install(tmp_path, f"git+{ROOT.as_uri()}" if kind == "git" else next(dist.glob(kind)))
    (site / "borrowed.pth").write_text(str(DEPENDENCIES))
    where = "import tokenloom.frontend.http.app as app; print(app.__file__)"
    assert run(tmp_path / "bin/python", "-c", where, cwd=tmp_path).startswith(str(site))
    addresses = (f"--listen={cluster.listen}", f"--handshake={cluster.handshake}")
    command = [
        tmp_path / "bin/tokenloom",
        "serve",
        tiny_model,
        f"--port={cluster.port}",
        *addresses,
    ]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            cluster.wait_for_http()
            assert "<title>tokenloom</title>" in httpx.get(cluster.url).text
            reply = cluster.openai().completions.create(model="tiny", prompt="Hi", max_tokens=1)
            assert reply.usage.completion_tokens == 1
            kernels = cluster.ready().workers[0].kernels
            assert kernels == ("stock" if kind == "git" else load_kernels().name)
        finally:
            server.terminate()


def test_the_client_needs_only_pyzmq_and_msgspec_and_no_compiler(dist, tmp_path, real_cluster):
    site = install(tmp_path, next(dist.glob("*.tar.gz")))
    assert not list(site.glob("tokenloom/**/*.so"))
    pip(tmp_path, "install", "pyzmq", "msgspec")
    listed = pip(tmp_path, "freeze").splitlines()
    assert [line[:5] for line in listed] == ["msgsp", "pyzmq", "token"]
    environment = os.environ | {"TOKENLOOM_ROUTER": real_cluster.listen}
    script = ROOT / "examples/blocking_script.py"
    assert "Paris" in run(tmp_path / "bin/python", script, cwd=tmp_path, env=environment)


@pytest.mark.parametrize("command", ["worker", "serve", "doctor"])
def test_an_untested_binding_is_one_line(tmp_path, tiny_model, cluster, command):
    other = tmp_path / "llama_cpp_python-0.3.1.dist-info"
    other.mkdir()
    (other / "METADATA").write_text("Name: llama-cpp-python\nVersion: 0.3.1\n")
    (tmp_path / "llama_cpp.py").write_text("import os; os.abort()")
    variables = {"TOKENLOOM_LISTEN": cluster.listen, "TOKENLOOM_HANDSHAKE": cluster.handshake}
    variables |= {"TOKENLOOM_PORT": str(cluster.port), "PYTHONPATH": str(tmp_path)}
    result = run_cli(command, tiny_model, env=os.environ | variables)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "0.3.1 is untested" in line and "pip install" in line


def test_the_tested_binding_is_the_declared_one():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"llama-cpp-python=={TESTED_VERSION}" in declared
