"""`tokenloom rpc-server`: lending a device to workers on other machines.

llama.cpp's server takes one client at a time, and aborts on a graph that it cannot run. So each
connection is relayed to a child of its own. Workers can then share the device, one cannot bring
down another, and a worker's memory is freed when it goes.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tokenloom.protocol.transport.addresses import free_port
from tokenloom.runtime.children import Child

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_GREETING_SECONDS = 10
_SILENCE_SECONDS = 20  # before a worker's machine is probed, and between nine probes
_POLL_SECONDS = 0.01
_CHUNK_BYTES = 1 << 20


def run_rpc_server(listener: socket.socket, device: str, threads: int, most_bytes: int) -> None:
    """Relays each connection to a device process of its own, until this process is stopped."""

    def start_child(port: int) -> Child:
        arguments = [device, f"127.0.0.1:{port}", str(threads), str(most_bytes)]
        module = "tokenloom.worker.llama.rpc_device"
        return Child("a device's process", module, arguments, {"GGML_NO_BACKTRACE": "1"})

    def serve(worker: socket.socket, peer: str) -> None:
        try:
            _serve(worker, peer, start_child)
        except OSError as error:
            log.warning("dropped %s: %s", peer, error)
        finally:
            worker.close()
            places.release()

    places = threading.Semaphore(MAX_CONNECTIONS)
    while True:
        worker, (peer, *_) = listener.accept()
        if places.acquire(blocking=False):
            threading.Thread(target=serve, args=(worker, peer), daemon=True).start()
        else:
            log.warning("refused %s: there are %d connections already", peer, MAX_CONNECTIONS)
            worker.close()


def _serve(worker: socket.socket, peer: str, start_child: Callable[[int], Child]) -> None:
    worker.settimeout(_GREETING_SECONDS)
    if not worker.recv(1, socket.MSG_PEEK):  # a health check
        return
    worker.settimeout(None)
    worker.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # macOS has the second
        if hasattr(socket, name):
            worker.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _SILENCE_SECONDS)
    with ExitStack() as cleanup:
        child = start_child(port := free_port())
        cleanup.callback(child.stop)
        device = cleanup.enter_context(_dial(child, port))
        log.info("%s has connected", peer)
        replies = threading.Thread(target=_relay, args=(device, worker), daemon=True)
        replies.start()
        _relay(worker, device)
        replies.join()
        log.info("%s has gone", peer)


def _dial(child: Child, port: int) -> socket.socket:
    while child.process.poll() is None:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(_POLL_SECONDS)
    raise ConnectionError(child.describe_exit())


def _relay(source: socket.socket, target: socket.socket) -> None:
    """Copies bytes until either end closes, and then closes both."""
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while size := source.recv_into(chunk):
            target.sendall(chunk[:size])
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
