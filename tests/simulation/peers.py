"""A worker's links to its peers: production logic, with the simulated network for its sockets."""

import itertools
from functools import partial

from tests.simulation.network import End, connect
from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, decode_request, encode
from tokenloom.protocol.engine.adapter import names_a_peer
from tokenloom.protocol.engine.requests import MessageType
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.protocol.peer_wire import ToSource, Want
from tokenloom.worker.transfer.chunks import Assembler
from tokenloom.worker.transfer.network import Asked, Heard, SourceLost
from tokenloom.worker.transfer.transfers import Transfers

_CONNECT_SECONDS = 1.0

_decode = Decoder(ToSource)


def is_about_transfers(kind, payload):
    if kind == MessageType.ADD:
        return names_a_peer(decode_request(payload))
    return kind in (MessageType.HAND_OVER, MessageType.WARM_UP)


class PeerLinks:
    def __init__(self, worker, world, fingerprint, wake):
        self.is_firewalled = False
        self._worker, self._world, self._wake = worker, world, wake
        self._sources, self._fetchers = {}, {}
        self._numbers = itertools.count()
        stepper = worker.engine.stepper
        self.transfers = worker.engine.transfers = Transfers(
            fingerprint, stepper.scheduler, stepper.costs, self, lambda: worker.clock.now
        )
        world.sources[worker.name] = self

    def tally(self):
        counters = self._worker.engine.counters()
        return {f"fetches {outcome}": count for outcome, count in counters["fetches"].items()}

    def ask(self, address, message):
        if isinstance(message, Want) and address not in self._sources:
            self._dial(address)
        if address in self._sources:
            end, assembler = self._sources[address]
            assembler.note_sent(message)
            end.send(encode(message))

    def answer(self, fetcher, number, messages):
        if end := self._fetchers.get(fetcher):
            for payload in itertools.chain.from_iterable(map(self._world.tamper, messages)):
                end.send(payload)

    def withdraw(self, fetcher, number):
        pass  # all has been sent

    def _dial(self, address):
        source = self._world.sources[address]
        if source.is_firewalled or not source._worker.is_alive or source._worker.is_frozen:
            seconds = _CONNECT_SECONDS if source._worker.is_alive else 0.001
            self._worker.later(seconds, self._hear, SourceLost(address))
            return
        handlers = partial(self._read, address), partial(self._lose, address)
        ours = End(self._worker, limits.FROZEN_SECONDS, *handlers)
        self._sources[address] = connect(ours, source._accept()), Assembler()

    def _accept(self):
        fetcher = b"%d" % next(self._numbers)

        def on_close():
            del self._fetchers[fetcher]
            self._hear(Asked(fetcher, None))

        def on_message(payload):
            self._hear(Asked(fetcher, _decode(payload)))

        self._fetchers[fetcher] = End(self._worker, limits.FROZEN_SECONDS, on_message, on_close)
        return self._fetchers[fetcher]

    def _read(self, address, payload):
        try:
            all_news = self._sources[address][1].read(payload, self._worker.clock.now)
        except MalformedFrame:
            self._lose(address, is_damaged=True)
            return
        for news in all_news:
            self._hear(Heard(address, news))

    def _lose(self, address, is_damaged=False):
        self._sources.pop(address)[0].close()
        self._hear(SourceLost(address, is_damaged))

    def _hear(self, event):
        self.transfers.hear(event)
        self._wake()
