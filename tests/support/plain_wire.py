"""Both ends of the plain engine wire, written from its description with none of our structs."""

import itertools

import zmq
from msgspec.msgpack import decode, encode

from tokenloom.protocol.codec import decode_output

_PATIENCE_MS = 60_000


class _Peer:
    def __init__(self):
        self._context = zmq.Context()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)

    def _socket(self, kind):
        socket = self._context.socket(kind)
        socket.rcvtimeo = _PATIENCE_MS
        return socket


class PlainFrontend(_Peer):
    """Drives one real worker."""

    def __init__(self, cluster, model, *flags):
        super().__init__()
        handshake = self._socket(zmq.ROUTER)
        handshake.bind(cluster.handshake)
        self._input, self._output = self._socket(zmq.ROUTER), self._socket(zmq.PULL)
        for socket in (self._input, self._output):
            socket.bind("tcp://127.0.0.1:*")
        self.process = cluster.worker(model, *flags)
        self._engine, _ = handshake.recv_multipart()
        inputs, outputs = ([s.last_endpoint.decode()] for s in (self._input, self._output))
        init = {"addresses": {"inputs": inputs, "outputs": outputs}, "parallel_config": {}}
        handshake.send_multipart([self._engine, encode(init)])
        self.ready = decode(self._input.recv_multipart()[1])
        self._call_ids = itertools.count()
        self.rows = []

    def send(self, *frames):
        self._input.send_multipart([self._engine, *frames])

    def add(self, message):
        self.send(b"\x00", encode(message))

    def reply(self):
        """The next control reply. Frames that come before it go to `rows`."""
        while (message := self._receive()) is None:
            pass
        return message

    def control(self, *message):
        self.send(b"\x02", encode(message))
        return self.reply()

    def call(self, method, arguments=None):
        call_id = next(self._call_ids)
        tag, echoed, success, message, _ = self.control(call_id, method, arguments)
        assert (tag, echoed) == ("ControlReplySlim", call_id)
        return success, message

    def state(self):
        return self.control("GetInternalStateReq", None, None)[3]

    def finished(self, rid):
        """Read until `rid` has ended, and give its rows."""
        while not any(row.rid == rid and row.finish_reason for row in self.rows):
            self._receive()
        return [row for row in self.rows if row.rid == rid]

    def _receive(self):
        payload = self._output.recv()
        message = decode(payload)
        if message[0] != "BatchTokenIDOutSlim":
            return message
        self.rows += decode_output(payload).outputs()
        return None


class PlainEngine(_Peer):
    """Joins a router. The test decides what it answers."""

    def __init__(self, address, index=0, before_ready=lambda _: None, **ready):
        super().__init__()
        handshake, self.input = self._socket(zmq.DEALER), self._socket(zmq.DEALER)
        handshake.identity = self.input.identity = index.to_bytes(2, "little")
        self.handshake, self.output = handshake, self._socket(zmq.PUSH)
        handshake.connect(address)
        handshake.send(encode({"status": "HELLO", "local": True, "headless": True}))
        addresses = decode(handshake.recv())["addresses"]
        handshake.send(encode({"status": "READY", "local": True, "headless": True}))
        self.input.connect(addresses["inputs"][0])
        self.output.connect(addresses["outputs"][0])
        before_ready(self)
        self.input.send(encode({"max_model_len": 512, "num_gpu_blocks": 64, **ready}))

    def receive(self):
        kind, payload = self.input.recv_multipart()
        return kind, decode(payload)

    def emit(self, rid, tokens, finish="", prompt_tokens=0):
        """The oldest form of the frame: the tag and eight columns."""
        row = [rid, tokens, finish, prompt_tokens, len(tokens), 0, [], []]
        self.output.send(encode(["BatchTokenIDOutSlim", *([cell] for cell in row)]))
