"""The router's side of the engine wire: the handshake, and the sockets that engines are sent to.

A ROUTER socket holds one peer for each identity, and engines choose their own. So there are
pairs, each an input and an output socket, and an engine gets the first pair on which its
identity is free. Engines with distinct indexes all share the first.
"""

import logging
import socket as system_socket
from collections.abc import Callable
from contextlib import suppress

import zmq

from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, decode_output, encode, skim_output
from tokenloom.protocol.engine.embeddings import PooledBatch
from tokenloom.protocol.engine.handshake import (
    Addresses,
    EngineStatus,
    HandshakeInit,
    ReadyResponse,
    RouterFacts,
    engine_identity,
)
from tokenloom.protocol.engine.images import ImageLayout
from tokenloom.protocol.engine.outputs import ENGINE_CORE_DEAD, BatchTokenIDOutSlim
from tokenloom.protocol.engine.reports import WorkerReport
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.transport import addresses, sockets
from tokenloom.protocol.transport.keys import Key
from tokenloom.router.core.state import RouterState
from tokenloom.router.records.workers import WorkerKey

log = logging.getLogger(__name__)

_MAX_INVITATIONS = 4096
_MAX_EARLY_REPORTS = 32  # of 4 MiB each, which is more than a router tracks for one worker
_MAX_CAPACITY = 2**31

_decode_status = Decoder[EngineStatus](EngineStatus)
_decode_ready = Decoder[ReadyResponse](ReadyResponse)

Watch = Callable[[sockets.Socket, Callable[[], None]], None]


def pair_addresses(handshake: str, pair: int) -> tuple[str, str]:
    """Returns the addresses at which to bind a pair's input and output sockets."""
    if addresses.ipc_path(handshake):
        return f"{handshake}.in{pair}", f"{handshake}.out{pair}"
    any_port = f"tcp://{addresses.tcp_host(handshake)}:*"
    return any_port, any_port


class _SocketPair:
    def __init__(self, handshake: str, key: Key | None, number: int) -> None:
        self.number = number
        self.input = sockets.open_socket(zmq.ROUTER)
        self.output = sockets.open_socket(zmq.PULL)
        for socket in (self.input, self.output):
            sockets.expect_heartbeats(socket, limits.FROZEN_SECONDS)
        self.monitor = sockets.Monitor(self.input)
        self.workers: dict[int, WorkerKey] = {}  # by connection
        wanted_input, wanted_output = pair_addresses(handshake, number)
        self.input_address = sockets.bind(self.input, wanted_input, key)
        self.output_address = sockets.bind(self.output, wanted_output, key)

    def close(self) -> None:
        self.monitor.close()
        sockets.close(self.input, self.input_address)
        sockets.close(self.output, self.output_address)


class WorkerSockets:
    """Shakes hands with engines, and passes messages between them and the state."""

    def __init__(self, address: str, key: Key | None, state: RouterState, watch: Watch) -> None:
        self._key = key
        self._address = address
        self._state = state
        self._watch = watch
        self._pairs: list[_SocketPair] = []
        # Sent to a pair and not yet arrived, oldest first. A worker's first reports, of its speed
        # and all its cache, come on another connection and may overtake its ready response.
        self._invited: dict[WorkerKey, list[WorkerReport]] = {}
        self._handshake = sockets.open_socket(zmq.ROUTER)
        self._handshake.router_handover = True  # an engine may keep this socket open for good
        sockets.expect_heartbeats(self._handshake, limits.FROZEN_SECONDS)
        sockets.bind(self._handshake, address, key)
        watch(self._handshake, self._on_handshake)
        try:
            self._add_pair()
        except StartupError:
            self.close()
            raise

    def send(self, worker: WorkerKey, kind: MessageType, payload: bytes) -> bool:
        """Sends to a worker without waiting, and returns whether that was possible."""
        return sockets.try_send(self._pairs[worker.pair].input, worker.identity, kind, payload)

    def close(self) -> None:
        """Closes the handshake socket and every pair."""
        sockets.close(self._handshake, self._address)
        for pair in self._pairs:
            pair.close()

    def _add_pair(self) -> None:
        pair = _SocketPair(self._address, self._key, len(self._pairs))
        self._pairs.append(pair)
        # Output comes first, so that a worker's last frames are read before its departure.
        self._watch(pair.output, lambda: self._on_output(pair))
        self._watch(pair.input, lambda: self._on_input(pair))
        self._watch(pair.monitor.socket, lambda: self._on_disconnect(pair))

    def _on_handshake(self) -> None:
        identity, payload, *_ = sockets.receive(self._handshake)
        hello = _decode_status(payload.bytes)
        if hello.status != "HELLO":
            return
        try:
            pair = self._invite(identity.bytes)
        except StartupError as error:
            log.warning("cannot take another worker: %s", error)
            if hello.tokenloom:
                reply = HandshakeInit(Addresses([], []), tokenloom=RouterFacts(refusal=str(error)))
                sockets.try_send(self._handshake, identity.bytes, encode(reply))
            return
        given = Addresses(
            [_reachable(pair.input_address, payload)], [_reachable(pair.output_address, payload)]
        )
        facts = RouterFacts(needs_vocabulary=self._state.models.needs_vocabulary(hello.tokenloom))
        reply = HandshakeInit(given, tokenloom=facts)
        sockets.try_send(self._handshake, identity.bytes, encode(reply))

    def _invite(self, identity: bytes) -> _SocketPair:
        keys = [WorkerKey(pair, identity) for pair in range(limits.MAX_WORKERS_PER_INDEX)]
        connected = {key for pair in self._pairs for key in pair.workers.values()}
        free = [key for key in keys if key not in connected]
        if not free:
            raise StartupError(f"{len(keys)} workers have its --engine-index; give it another")
        # With every pair promised, some of those engines are never going to arrive.
        key = next((key for key in free if key not in self._invited), free[0])
        if key.pair == len(self._pairs):
            self._add_pair()
        self._invited[key] = []
        if len(self._invited) > _MAX_INVITATIONS:
            del self._invited[next(iter(self._invited))]
        return self._pairs[key.pair]

    def _on_input(self, pair: _SocketPair) -> None:
        identity, payload, *_ = sockets.receive(pair.input)
        self._on_disconnect(pair)  # first, because a closed connection's number is reused
        ready = _decode_ready(payload.bytes)
        sizes = (ready.max_model_len, ready.num_gpu_blocks, ready.prefix_granularity)
        if not all(0 <= size < _MAX_CAPACITY for size in sizes):
            raise MalformedFrame("a ready response has an impossible capacity")
        key = WorkerKey(pair.number, identity.bytes)
        pair.workers[sockets.connection_of(payload)] = key
        self._state.worker_joined(key, ready)
        for report in self._invited.pop(key, ()):
            self._state.worker_report(key, report)

    def _on_disconnect(self, pair: _SocketPair) -> None:
        for _, connection in pair.monitor.events():
            if key := pair.workers.pop(connection, None):
                self._state.worker_lost(key)

    def _on_output(self, pair: _SocketPair) -> None:
        payload = pair.output.recv()
        if payload == ENGINE_CORE_DEAD:
            if len(pair.workers) == 1:  # otherwise it is whichever closes its socket next
                self._state.worker_lost(next(iter(pair.workers.values())))
            return
        message = skim_output(payload)
        if not isinstance(message, BatchTokenIDOutSlim | WorkerReport | PooledBatch | ImageLayout):
            return
        key = WorkerKey(pair.number, engine_identity(message.engine_index % 2**16))
        if isinstance(message, WorkerReport) and self._is_on_its_way(key):
            self._invited[key].append(message)
        elif isinstance(message, WorkerReport):
            self._state.worker_report(key, message)
        elif isinstance(message, PooledBatch):
            self._state.worker_vectors(key, message)
        elif isinstance(message, ImageLayout):
            self._state.worker_layout(key, message)
        else:
            if message.input_top_logprobs_val and not self._is_ours(key):
                decode_output(payload)  # or a client would be the first to find it malformed
            self._state.worker_frame(key, message, payload)

    def _is_on_its_way(self, key: WorkerKey) -> bool:
        has_room = key in self._invited and len(self._invited[key]) < _MAX_EARLY_REPORTS
        return has_room and key not in self._state.models.workers

    def _is_ours(self, key: WorkerKey) -> bool:
        worker = self._state.models.workers.get(key)
        return bool(worker and worker.ready.tokenloom)


def _reachable(address: str, hello: zmq.Frame) -> str:
    """Replaces a wildcard host with the one at which this engine has just reached us."""
    if addresses.is_wildcard(address):
        family = system_socket.AF_INET6
        with (
            suppress(OSError),
            system_socket.fromfd(
                sockets.connection_of(hello), family, system_socket.SOCK_STREAM
            ) as s,
        ):
            host = s.getsockname()[0].removeprefix("::ffff:")
            return f"tcp://{f'[{host}]' if ':' in host else host}:{address.rpartition(':')[2]}"
    return address
