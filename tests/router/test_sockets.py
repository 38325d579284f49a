"""The router's sockets, with a real peer and no process around them."""

import time

import pytest
import zmq

from tests.support.router_world import World
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Cancel, Failure, Generate, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.engine.requests import SamplingParams
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.addresses import free_address
from tokenloom.router.sockets import clients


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
