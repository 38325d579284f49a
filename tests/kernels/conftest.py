import pytest

from tests.kernels.host import Host, build
from tokenloom.worker.kernels.libraries import INSTRUCTION_SETS


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def host_command(request, tmp_path_factory):
    return build(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def host(host_command):
    started = Host(host_command)
    with started.process:
        yield started
    assert started.process.returncode == 0
