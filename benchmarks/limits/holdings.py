"""The bounds on what a process holds at once."""

import itertools
import json
import random
import select
import socket
from collections.abc import Callable
from functools import partial
from http.client import HTTPResponse

import zmq
from msgspec import UNSET

from benchmarks.floods import CHAT, UNIQUE, gbnf_chain
from benchmarks.limits.bounds import CONTEXT, Holding, real_model, refusal_of
from tests.support.plain_wire import PlainFrontend
from tests.support.processes import Cluster, wait_until
from tokenloom.models.llama.header import without_tensors
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Generate, GetStatus, Ping, ToClient, TokenPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.reports import Stored
from tokenloom.protocol.engine.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.router.placement.cache_index import CacheIndex
from tokenloom.runtime.tenants import OPEN_TO_ALL
from tokenloom.worker.cache.disk import Disk, Label
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.cache.store import Store
from tokenloom.worker.connection.link import Link

Add = Callable[[int], str]

_IDS = list(range(1000, 5000))
_EVICTED = "the oldest is evicted"


def _dealer(address: str, unread: int = 0) -> zmq.Socket:
    dealer = zmq.Context.instance().socket(zmq.DEALER)
    dealer.linger, dealer.rcvhwm = 0, unread
    dealer.connect(address)
    return dealer


def _refusal_on(connection: socket.socket) -> str:
    with HTTPResponse(connection) as reply:
        reply.begin()
        return reply.read().decode() * (reply.status != 200)


def _open_requests(ids: list[int], cluster: Cluster) -> Add:
    """Queues requests behind an engine that never answers. Each is of a tenant of its own."""
    cluster.router(f"--model={real_model()}")
    link = Link(cluster.handshake, 0, lambda _: ReadyResponse(CONTEXT, max_num_seqs=1))
    cluster.ready()
    dealer, decode, numbers = _dealer(cluster.listen), Decoder(ToClient), itertools.count()

    def add(_held: Link, count: int) -> str:
        for n in itertools.islice(numbers, count):
            dealer.send(encode(Generate(n, TokenPrompt(ids), SamplingParams(), tenant=f"t{n}")))
        dealer.send(encode(GetStatus(0)))
        replies = [decode(dealer.recv())]
        while not hasattr(replies[-1], "cluster"):
            replies.append(decode(dealer.recv()))
        return getattr(replies[0], "message", "")

    return partial(add, link)


def _frontend_memory(cluster: Cluster) -> Add:
    cluster.router("--expect=absent")
    cluster.frontend()
    values = {"x": [{"a": 1}] * 2000}
    body = json.dumps(
        {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": values}
    )
    request = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    held, answered = {}, select.poll()

    def add(count: int) -> str:
        for _ in range(count):
            connection = socket.create_connection(("127.0.0.1", cluster.port))
            connection.sendall(request.encode())
            held[connection.fileno()] = connection
            answered.register(connection, select.POLLIN)
        while cluster.client.status().open_requests < len(held):
            for descriptor, _ in answered.poll(1):
                return _refusal_on(held[descriptor])
        return ""

    return add


def _connections(cluster: Cluster) -> Add:
    cluster.router()
    cluster.frontend()
    held = []

    def add(count: int) -> str:
        for _ in range(count):
            source = f"127.0.0.{1 + len(held) % 16}", 0  # the kernel is slow to find a last port
            held.append(socket.create_connection(("127.0.0.1", cluster.port), None, source))
        held[-1].sendall(b"GET /status HTTP/1.1\r\nHost: a\r\n\r\n")
        return _refusal_on(held[-1])

    return add


def _unsent(ids: int, cluster: Cluster) -> Add:
    """Asks for replies of so many ids, and reads none. A lost client's calls are ended."""
    cluster.router()
    cluster.wait_for(lambda status: status.detokenizers)
    deaf, ping, numbers = (
        _dealer(cluster.listen, 1),
        encode(Ping([1 << 20] * ids)),
        itertools.count(),
    )

    def add(count: int) -> str:
        before = cluster.client.status().open_requests
        for _ in range(count):
            deaf.send(ping)
        deaf.send(encode(Generate(next(numbers), TokenPrompt([1]), SamplingParams())))
        while (now := cluster.client.status().open_requests) == before:
            pass
        return "the peer is lost" * (now < before)

    return add


def _workers(facts_of: Callable[[int], dict] | None, cluster: Cluster) -> Add:
    """Joins engines that send the real model's vocabulary, or else plain ones of one index."""
    cluster.router()
    header, links = without_tensors(real_model()), []

    def join() -> None:
        given = facts_of(len(links)) if facts_of else {}
        facts = WorkerFacts(vocabulary=header, vocabulary_hash="a", **given) if given else UNSET
        ready, index = ReadyResponse(CONTEXT, tokenloom=facts), len(links) if given else 0
        links.append(Link(cluster.handshake, index, lambda _: ready, names=WorkerFacts()))
        wait_until(lambda: "refused" in cluster.log or len(status().workers) == len(links))
        if "refused" in cluster.log:
            raise ConnectionRefusedError(links[-1].receive(-1)[1])
        if given:
            cluster.client.tokenize("Hi", model=given["name"])

    status = cluster.client.status
    return lambda count: "".join(refusal_of(join) for _ in range(count))


def _in_worker(options_of: Callable[[int], dict], cluster: Cluster) -> Add:
    gateway = PlainFrontend(cluster, real_model(), "--max-seqs=1", f"--kv-tokens={CONTEXT}")
    numbers = itertools.count()

    def add(count: int) -> str:
        for n in itertools.islice(numbers, count):
            options = SamplingParams(ignore_eos=True, **options_of(n))
            gateway.add(
                TokenizedGenerateReqInput(rid=str(n), input_ids=_IDS[:100], sampling_params=options)
            )
        gateway.state()
        return "".join(
            row.finish_details.message or "" for row in gateway.rows if row.finish_reason
        )

    return add


def _long_grammar(number: int) -> dict:
    return {"ebnf": gbnf_chain(limits.MAX_GRAMMAR_LENGTH).replace(UNIQUE, str(number))}


def _tier(is_on_disk: bool, cluster: Cluster) -> Add:
    disk = Disk(cluster.folder, bytes(16), 1 << 40) if is_on_disk else None
    store, rng = Store(CacheEvents(), 0 if disk else 1 << 40, disk), random.Random(0)
    labels = []

    def add(count: int) -> str:
        for _ in range(count):
            labels.append(Label(bytes(16), rng.randbytes(400), 0))
            store.put(labels[-1], rng.randbytes(10_000))
        if disk:
            disk.delete(disk.write(labels[-1], b"", wait=True))  # so all before it are written
        return "" if store.tree.match(*labels[0][:2]) else _EVICTED

    return add


def _index(tokens: int, _: Cluster) -> Add:
    index, rng, numbers = CacheIndex(), random.Random(0), itertools.count()
    first = random.Random(0).randbytes(4 * tokens)

    def add(count: int) -> str:
        for n in itertools.islice(numbers, count):
            index.update("worker", [Stored(n, bytes(16), rng.randbytes(4 * tokens), 0)], [])
        return "" if index._tree.match(bytes(16), first) else _EVICTED

    return add


HOLDINGS = {
    "open requests": Holding(limits.MAX_OPEN_REQUESTS, partial(_open_requests, _IDS[:100])),
    "router's memory": Holding(
        limits.MAX_OPEN_REQUEST_BYTES, partial(_open_requests, _IDS), 11_700
    ),
    "frontend's memory": Holding(
        limits.MAX_HTTP_MEMORY_BYTES, _frontend_memory, int(1043 * OPEN_TO_ALL)
    ),
    "connections": Holding(limits.MAX_HTTP_CONNECTIONS, _connections),
    "unsent messages": Holding(limits.MAX_UNSENT_MESSAGES, partial(_unsent, 400), past="lost"),
    "unsent bytes": Holding(limits.MAX_UNSENT_BYTES, partial(_unsent, 210_000), 255, "lost"),
    "models": Holding(limits.MAX_MODELS, partial(_workers, lambda n: {"name": f"m{n}"})),
    "revisions": Holding(
        limits.MAX_REVISIONS, partial(_workers, lambda n: {"name": "m", "weights_hash": str(n)})
    ),
    "workers of one index": Holding(limits.MAX_WORKERS_PER_INDEX, partial(_workers, None)),
    "requests in a worker": Holding(limits.MAX_WORKER_REQUESTS, partial(_in_worker, lambda _: {})),
    "grammars waiting": Holding(limits.MAX_COMPILING_GRAMMARS, partial(_in_worker, _long_grammar)),
    "host tier's entries": Holding(limits.MAX_ENTRIES_PER_TIER, partial(_tier, False), 0, _EVICTED),
    "disk tier's entries": Holding(limits.MAX_ENTRIES_PER_TIER, partial(_tier, True), 0, _EVICTED),
    "index's entries": Holding(limits.MAX_INDEXED_ENTRIES, partial(_index, 100), 0, _EVICTED),
    "index's tokens": Holding(limits.MAX_INDEXED_TOKENS, partial(_index, 8192), 2048, _EVICTED),
}
