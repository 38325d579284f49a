"""The router's sockets, with a real peer and no process around them."""

import time
from contextlib import ExitStack

import pytest
import zmq

from tests.support.router_world import World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Cancel, Failure, Generate, Ping, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.addresses import free_address
from tokenloom.router.sockets import clients
from tokenloom.worker.connection.link import Link


@pytest.fixture
def ends():
    address, handlers = free_address(), {}
    ours = clients.ClientSocket(address, None, World().state, handlers.__setitem__)
    with sockets.open_socket(zmq.DEALER) as theirs:
        sockets.connect(theirs, address)
        yield ours, theirs, handlers
    ours.close()


def test_a_cancel_that_is_read_after_its_connection_closed_leaves_no_peer(ends):
    ours, theirs, handlers = ends
    monitor, socket = handlers
    theirs.send(encode(Cancel(0)))
    assert socket.poll(60_000)
    theirs.close()
    assert monitor.poll(60_000)
    handlers[monitor](), handlers[socket]()
    assert not (ours._by_number or ours._by_identity or ours._by_connection)


def test_too_large_a_call_is_refused_without_being_decoded(ends, monkeypatch):
    _, theirs, handlers = ends
    monkeypatch.delattr(clients, "decode_peer")
    many = {"values": [{}] * (limits.MAX_REQUEST_BYTES + 1)}
    theirs.send(encode(Generate(7, TextPrompt(""), SamplingParams(custom_params=many))))
    list(handlers.values())[1]()
    failure = Decoder(Failure)(theirs.recv())
    assert failure.call_id == 7 and f"{limits.MAX_REQUEST_BYTES:,}" in failure.message


def test_a_reader_that_stalls_keeps_its_fast_writer():
    with sockets.open_socket(zmq.PULL) as reader, sockets.open_socket(zmq.PUSH) as writer:
        sockets.expect_heartbeats(reader, 1)
        monitor = sockets.Monitor(reader)
        writer.reconnect_ivl = -1
        sockets.connect(writer, sockets.bind(reader, free_address()))
        for _ in range(10_000):
            writer.send(b"frame" * 100)
        time.sleep(2.5)
        was_dropped = list(monitor.events())
        monitor.close()
        assert not was_dropped and all(reader.recv() for _ in range(10_000))


@pytest.mark.parametrize("size", [10_000, 3_000_000])
def test_a_client_that_does_not_read_fills_only_so_much_memory(ends, monkeypatch, size):
    ours, reader, handlers = ends
    monkeypatch.setattr(limits, "MAX_UNSENT_BYTES", limit := 20_000_000)
    with sockets.open_socket(zmq.DEALER) as deaf:
        deaf.rcvhwm = 1
        sockets.connect(deaf, ours._address)
        for each in (deaf, reader):
            each.send(encode(Ping([])))
            list(handlers.values())[1]()
        of_deaf, of_reader = ours._by_number
        sent = sum(size * ours.send(of_deaf, bytes(size)) for _ in range(10 * limit // size))
        assert limit <= sent < 3 * limit  # the kernel's buffers take some too
        for _ in range(2 * limit // size):
            assert ours.send(of_reader, bytes(size)) and len(reader.recv()) == size


def test_a_worker_is_told_when_too_many_have_its_index(cluster):
    def join():
        names = WorkerFacts(name="chat")
        return Link(cluster.handshake, 7, lambda _: ReadyResponse(512), names=names)

    cluster.router()
    with ExitStack() as links:
        for _ in range(limits.MAX_WORKERS_PER_INDEX):
            links.callback(join().close)
        cluster.wait_for(lambda status: len(status.workers) == limits.MAX_WORKERS_PER_INDEX)
        with pytest.raises(StartupError, match="64 workers have its --engine-index"):
            join()
