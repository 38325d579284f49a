"""The socket that clients and detokenizers dial.

A peer chooses its own ZeroMQ identity, so the router's state knows it by a number instead, which
lasts for one connection. Taking over somebody's identity then gives none of their calls.
"""

import itertools
from contextlib import suppress
from typing import NamedTuple

import zmq
from msgspec import Raw, Struct

from tokenloom.models.tokenizer import short_hash
from tokenloom.protocol import limits, validation
from tokenloom.protocol.client_wire import Cancel, Failure
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame
from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import Key
from tokenloom.router.core.state import RouterState
from tokenloom.router.records.prompts import FromPeer, decode_peer
from tokenloom.router.sockets.backlog import Backlog
from tokenloom.router.sockets.workers import Watch


class _CallHead(Struct, array_like=True):
    kind: str
    call_id: int
    prompt: Raw = Raw()
    sampling: Raw = Raw()


class _Peer(NamedTuple):
    number: bytes
    identity: bytes
    connection: int
    public_key: object
    client_key: str  # a name for that, unless it is the cluster's own


_decode_head = Decoder[_CallHead](_CallHead)


class ClientSocket:
    """Passes messages between the state and the clients and detokenizers that connect."""

    def __init__(self, address: str, key: Key | None, state: RouterState, watch: Watch) -> None:
        self._address = address
        self._key = key
        self._state = state
        self._numbers = itertools.count()
        self._by_number: dict[bytes, _Peer] = {}
        self._by_identity: dict[bytes, _Peer] = {}
        # Several, if a closed one's last message came late.
        self._by_connection: dict[int, set[bytes]] = {}
        self._backlog = Backlog()
        self._socket = sockets.open_socket(zmq.ROUTER)
        self._socket.rcvhwm = limits.MAX_UNREAD_CALLS
        sockets.expect_heartbeats(self._socket, limits.SILENT_PEER_SECONDS)
        self._monitor = sockets.Monitor(self._socket)
        sockets.bind(self._socket, address, key, sockets.EVERYONE)
        watch(self._monitor.socket, self._on_disconnect)
        watch(self._socket, self._on_message)

    def send(self, number: bytes, payload: bytes) -> bool:
        """Sends to a peer without waiting, and returns whether that was possible."""
        peer = self._by_number.get(number)
        if peer is None:
            return False
        if number in self._state.detokenizers.members:  # one that does not read is soon dropped
            return sockets.try_send(self._socket, peer.identity, payload)
        return self._backlog.has_room(peer.identity) and sockets.try_send(
            self._socket, peer.identity, self._backlog.count(peer.identity, payload)
        )

    def drop(self, number: bytes) -> None:
        """Forgets a peer.

        If it speaks again it is a stranger, and learns that its calls must be resumed.
        """
        if peer := self._by_number.pop(number, None):
            del self._by_identity[peer.identity]
            self._backlog.forget(peer.identity)
            self._by_connection[peer.connection].remove(number)
            if not self._by_connection[peer.connection]:
                del self._by_connection[peer.connection]
        self._state.peer_lost(number)

    def close(self) -> None:
        """Closes the socket, and removes its file if it has one."""
        self._monitor.close()
        sockets.close(self._socket, self._address)

    def _on_message(self) -> None:
        identity, frame, *_ = sockets.receive(self._socket)
        was_known = identity.bytes in self._by_identity
        peer, payload, message = self._identify(identity.bytes, frame), frame.bytes, None
        try:
            message = self._read(peer, payload)
            if message:
                self._state.peer_message(peer.number, message, len(payload), peer.client_key)
        finally:
            # Its connection may have closed already, and only a reply would show that.
            if not was_known and (message is None or isinstance(message, Cancel)):
                self.drop(peer.number)

    def _read(self, peer: _Peer, payload: bytes) -> FromPeer | None:
        """Decodes a message, or refuses it. Raises `MalformedFrame`."""
        try:
            is_detokenizer = peer.number in self._state.detokenizers.members
            if len(payload) > limits.MAX_REQUEST_BYTES and not is_detokenizer:
                # Decoded, it could fill the memory. Only images and resumed answers may be large.
                head = _decode_head(payload)
                may_have_those = head.kind in ("Generate", "Tokenize")
                size = len(head.prompt) + len(head.sampling) if may_have_those else len(payload)
                validation.check_size(size)
            return decode_peer(payload)
        except InvalidRequest as error:
            self._refuse(peer, payload, error)
            return None
        except MalformedFrame as error:
            self._refuse(peer, payload, InvalidRequest(f"the request does not decode: {error}"))
            raise

    def _refuse(self, peer: _Peer, payload: bytes, error: InvalidRequest) -> None:
        with suppress(MalformedFrame):  # if it is a call at all, its sender is waiting
            self.send(peer.number, encode(Failure.of(_decode_head(payload).call_id, error)))

    def _identify(self, identity: bytes, frame: zmq.Frame) -> _Peer:
        origin = sockets.connection_of(frame), self._key and frame.get("User-Id")
        peer = self._by_identity.get(identity)
        if peer and (peer.connection, peer.public_key) == origin:
            return peer
        self._on_disconnect()  # first, because a closed connection's number is reused
        if peer:
            self.drop(peer.number)
        is_member = self._key is None or origin[1] == self._key.public
        client_key = "" if is_member else short_hash(str(origin[1]).encode())
        peer = _Peer(b"%x" % next(self._numbers), identity, *origin, client_key)
        self._by_number[peer.number] = self._by_identity[identity] = peer
        self._by_connection.setdefault(peer.connection, set()).add(peer.number)
        return peer

    def _on_disconnect(self) -> None:
        for _, connection in self._monitor.events():
            for number in list(self._by_connection.get(connection, ())):
                self.drop(number)
