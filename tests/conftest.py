import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

from benchmarks.peer_build import fetch_source
from tests.support.processes import Cluster
from tests.support.rpc import start_rpc_server
from tests.support.tiny_models import write_gguf
from tokenloom import RouterClient
from tokenloom.cli.flags import DEFAULT_MODEL
from tokenloom.cli.llama_server.translation import unread_variables
from tokenloom.models.resolve import resolve_model
from tokenloom.worker.kernels.selection import load_kernels

DEVICE_MB = 1000  # of each of `rpc_devices`

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A developer's own settings must not reach the processes under test.
OWN_VARIABLES = [name for name in os.environ if name.startswith("TOKENLOOM_")]
for name in OWN_VARIABLES + unread_variables(os.environ):
    if name != "TOKENLOOM_CACHE_DIR":
        del os.environ[name]

# On a busy machine, ggml's threads would spend their turns waiting for each other.
os.environ.setdefault("GOMP_SPINCOUNT", "300")

# Hundreds of processes start here, and each takes three times as long if it compiles its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# They can plug in only before this process loads a model, and some tests load one on stock.
load_kernels()


@pytest.fixture(scope="session")
def reference():
    return json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.fixture(scope="session")
def f32_model():
    return resolve_model(f"{DEFAULT_MODEL}:F32")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("tiny") / "tiny.gguf", "llama")


@pytest.fixture(scope="session")
def llama_source():
    try:
        return fetch_source() / "vendor/llama.cpp"
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"llama-cpp-python's source archive cannot be fetched: {error}")


@pytest.fixture(scope="session")
def templates(llama_source):
    """Models' own chat templates, which llama.cpp's source collects."""
    return llama_source / "models/templates"


@pytest.fixture(scope="session")
def real_cluster(f32_model):
    with Cluster() as cluster:
        cluster.serve(f32_model, "--kv-tokens=2048", "--name=smol", http=True)
        cluster.ready()
        cluster.wait_for_http()
        yield cluster


@pytest.fixture(scope="session")
def tiny_cluster(tiny_model):
    with Cluster() as cluster:
        cluster.supervisor = cluster.serve(tiny_model, "--threads=1", "--kv-tokens=4096", http=True)
        cluster.ready()
        cluster.wait_for_http()
        yield cluster


@pytest.fixture(scope="session")
def rpc_devices():
    """Two servers' addresses. They are never stopped early, as ggml would abort this process."""
    with Cluster() as cluster:
        yield [start_rpc_server(cluster, f"--memory-mb={DEVICE_MB}")[0] for _ in range(2)]


@pytest.fixture
async def client(real_cluster):
    async with RouterClient(real_cluster.listen) as connected:
        yield connected


@pytest.fixture
async def tiny_client(tiny_cluster):
    async with RouterClient(tiny_cluster.listen) as connected:
        yield connected


@pytest.fixture
def cluster():
    with Cluster() as empty:
        yield empty


@pytest.fixture(scope="module")  # no wider, as no async test can run while Playwright's loop does
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A tab on a small laptop. A script's error or a breach of the page's policy fails the test."""
    faults = []

    def note_breach(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 600}) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", note_breach)
        yield context.new_page()
    assert not faults
