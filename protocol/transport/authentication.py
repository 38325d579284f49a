"""Who may connect: libzmq asks here about each key (the ZAP protocol)."""

from collections.abc import Callable, Container

import zmq
from zmq.utils import z85

from tokenloom.protocol.transport import sockets
from tokenloom.protocol.transport.keys import Key


class Authenticator:
    """Lets in the cluster's key, and its clients' keys on the clients' socket.

    It must exist before any socket of its context binds, or libzmq lets every key in.
    """

    def __init__(
        self,
        key: Key,
        clients: Callable[[], Container[str]] = tuple,
        context: sockets.Context | None = None,
    ) -> None:
        self._key, self._clients = key, clients
        self.socket = sockets.open_socket(zmq.REP, context)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        """Answers libzmq's next question about a connection."""
        version, request_id, domain, _, _, mechanism, *credentials = self.socket.recv_multipart()
        public = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        is_client = domain == sockets.EVERYONE and public.decode() in self._clients()
        is_allowed = is_client or public.decode() == self._key.public
        verdict = [b"200", b"OK"] if is_allowed else [b"400", b"No"]
        self.socket.send_multipart([version, request_id, *verdict, public, b""])
