"""RPC servers on loopback. Their devices count as GPUs, so the GPU path runs without one."""

import socket

import pytest

from tests.support.processes import wait_until
from tokenloom.protocol.transport.addresses import free_port
from tokenloom.worker.llama.devices import backends


def start_rpc_server(cluster, *flags, endpoint=None):
    """Its address and its process, which ends with the cluster."""
    if "RPC" not in backends():
        pytest.skip("llama.cpp was built without its RPC back end")
    endpoint = endpoint or f"127.0.0.1:{free_port()}"
    process = cluster.start(
        "rpc-server", "--listen", endpoint, "--device=CPU", "--threads=1", *flags
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(endpoint.rpartition(":")[2]))) == 0

    wait_until(is_listening)
    return endpoint, process


def on(*endpoints):
    """A worker's settings for these devices alone."""
    return dict.fromkeys(("rpc", "device"), ",".join(endpoints))
