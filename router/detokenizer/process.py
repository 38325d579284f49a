"""The detokenizer process. It dials the router, and needs no model file."""

import zmq

from tokenloom.lifecycle import collect_garbage_rarely
from tokenloom.protocol import sockets
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.detokenizer_wire import (
    CloseStream,
    DetokenizerHello,
    OpenStream,
    ToDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import InvalidRequest, MalformedFrame
from tokenloom.protocol.outputs import BatchTokenIDOutSlim
from tokenloom.router.detokenizer.streams import Streams

_decode = Decoder[ToDetokenizer](ToDetokenizer)


def run_detokenizer(address: str) -> None:
    socket = sockets.open_socket(zmq.DEALER)
    monitor = sockets.Monitor(socket, zmq.EVENT_HANDSHAKE_SUCCEEDED)
    sockets.connect(socket, address)
    waiter = sockets.Waiter(socket, monitor.socket)
    collect_garbage_rarely()
    dropped = DroppedFrames()
    streams = Streams(Vocabulary([], [], [], adds_space=False))
    while True:
        for ready in waiter.wait():
            if ready is not socket:
                for _ in monitor.events():  # every connection is to a router that does not know us
                    socket.send(encode(DetokenizerHello()))
                continue
            try:
                match message := _decode(socket.recv()):
                    case BatchTokenIDOutSlim():
                        decoded = streams.decode(message)
                        if decoded.deliveries:
                            sockets.send(socket, encode(decoded))
                    case OpenStream():
                        streams.open(message)
                    case CloseStream():
                        streams.close(message.rid)
                    case Vocabulary():
                        streams = Streams(message)
            except (MalformedFrame, InvalidRequest) as error:
                dropped.record("the router", error)
