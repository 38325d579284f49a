"""The router's state and the detokenizer's, wired together without sockets."""

import hashlib
import itertools
from array import array
from collections import defaultdict, deque

from tokenloom.models.tokenizer import vocabulary_hash
from tokenloom.protocol.client_wire import (
    Chat,
    ChatPrompt,
    Chunks,
    Embed,
    Failure,
    Generate,
    Inputs,
    TextPrompt,
    ToClient,
    TokenPrompt,
)
from tokenloom.protocol.codec import Decoder, decode_abort, decode_request, encode
from tokenloom.protocol.detokenizer_wire import (
    VERSION,
    DetokenizerHello,
    ToDetokenizer,
    Vocabulary,
)
from tokenloom.protocol.engine.embeddings import EmbedRequest, PooledBatch
from tokenloom.protocol.engine.handshake import ReadyResponse, WorkerFacts
from tokenloom.protocol.engine.images import ImageLayout, MeasureImage
from tokenloom.protocol.engine.outputs import BatchTokenIDOutSlim, FinishDetails
from tokenloom.protocol.engine.reports import Speed, Totals, WorkerReport
from tokenloom.protocol.engine.requests import MessageType, SamplingParams
from tokenloom.protocol.launcher_wire import Demand
from tokenloom.protocol.options import CallOptions, EmbeddingOptions
from tokenloom.router.core.state import RouterState
from tokenloom.router.detokenizer.state import DetokenizerState
from tokenloom.router.records.prompts import decode_peer
from tokenloom.router.records.workers import WorkerKey
from tokenloom.router.tokenizer.jobs import PlacedImage, PromptParts
from tokenloom.runtime.prefix_tree import pack

VOCABULARY = Vocabulary(
    [b"<s>", b"</s>", b" Good", b" morning", b"["], [0, 1], [1], adds_space=True
)
LENGTH = FinishDetails("length", length=1)


class World:
    def __init__(self, workers=1, vocabulary=VOCABULARY, **settings):
        self.state = RouterState(self, "r", vocabulary, **settings)
        self.detokenizer = DetokenizerState()
        self.is_detokenizing = True
        self.mail = deque()
        self.replies = defaultdict(list)
        self.running, self.probes = {}, {}
        self.drained, self.ailments, self.loading = [], {}, {}
        self.liveness_checks, self.silent = deque(), set()
        self.measuring = []  # each worker that has been asked for a layout, with the size
        self.calls = 0
        self.foreseen = []
        self.keys = {}  # by peer, of those that have a client's
        self.vocabulary_hash = vocabulary_hash(VOCABULARY.pieces)
        self.refused, self.loaded, self.unloaded, self.jobs = [], [], [], {}
        self.tell(DetokenizerHello(VERSION), b"detokenizer")
        for index in range(workers):
            self.join(index)

    def send_peer(self, peer, payload):
        self.mail.append((peer, payload))

    def send_worker(self, worker, kind, payload):
        if kind in (MessageType.ADD, MessageType.EMBED):
            request = (decode_request if kind == MessageType.ADD else Decoder(EmbedRequest))(
                payload
            )
            (self.probes if "probe" in request.rid else self.running)[request.rid] = (
                worker.pair,
                request,
            )
        elif kind == MessageType.ABORT:
            for rid in decode_abort(payload):
                self.running.pop(rid, None)
        elif kind == MessageType.MEASURE_IMAGE:
            self.measuring.append((worker.pair, Decoder(MeasureImage)(payload)))
        elif kind == MessageType.DRAIN:
            self.drained.append(worker.pair)
        elif kind == MessageType.SET_ASIDE:
            self.ailments[worker.pair] = Decoder(str)(payload)
        elif kind == MessageType.REFUSE:
            self.refused.append(worker.pair)
        elif kind == MessageType.LIVENESS_CHECK and worker.pair not in self.silent:
            self.liveness_checks.append((worker.pair, Decoder(str)(payload)))

    def load_tokenizer(self, model, source):
        self.loaded.append(source.contents)
        self.loading[model] = source.contents

    def expect_loads(self, are_coming):
        pass

    def foresee_tokenizer(self, path):
        self.foreseen.append(path)

    def unload_tokenizer(self, model):
        self.unloaded.append(model)

    def tokenize(self, model, job, tenant, prompt, settings):
        self.jobs[job] = prompt

    def cancel_tokenize(self, model, job):
        del self.jobs[job]

    def join(self, index, max_model_len=100, **fields):
        ready = ReadyResponse(max_model_len, max_num_seqs=4, **fields)
        self.state.worker_joined(WorkerKey(index, b""), ready)
        self.settle()

    def tell(self, message, peer=b"client"):
        payload = encode(message)  # so that the router has objects of its own
        self.state.peer_message(peer, decode_peer(payload), len(payload), self.keys.get(peer, ""))
        self.settle()

    def ask(self, call_id, prompt=(2,), peer=b"client", fields=None, **sampling):
        prompt = TextPrompt(prompt) if isinstance(prompt, str) else TokenPrompt(list(prompt))
        self.tell(Generate(call_id, prompt, SamplingParams(**sampling), **fields or {}), peer)

    def embed(self, call_id, lengths, peer=b"client", task="embed", dimensions=None, **call):
        """Asks for the vectors of inputs of these lengths. Each one's tokens are its number."""
        options = EmbeddingOptions(dimensions=dimensions)
        self.tell(Embed(call_id, Inputs(["text"]), task, CallOptions(**call), options), peer)
        ids = [number for number, length in enumerate(lengths) for _ in range(length)]
        self.finish_tokenizing(ids, PromptParts(lengths=lengths))

    def show(self, call_id, file=b"a cat", size=(8, 8), **fields):
        """Asks about one image."""
        chat = Chat(ChatPrompt([{"role": "user", "content": "what is it?"}]))
        sampling = SamplingParams(max_new_tokens=16)
        self.tell(Generate(call_id, chat, sampling, images=(file,), **fields))
        image = PlacedImage(0, 1, MeasureImage(*size), hashlib.sha256(file).digest())
        self.finish_tokenizing([2, 3], PromptParts([image]))

    def finish_tokenizing(self, ids, parts):
        while self.jobs:
            self.state.prompt_encoded(self.jobs.popitem()[0], pack(ids), None, parts)
        self.settle()

    def lay_out(self, pieces=(4, -500)):
        """Answers the latest question about a layout."""
        index, size = self.measuring[-1]
        self.state.worker_layout(WorkerKey(index, b""), ImageLayout(0, size, list(pieces)))
        self.settle()

    def pool(self, rid):
        """Answers a part or a probe. An input's vector is its first token."""
        index, part = (self.probes if "probe" in rid else self.running).pop(rid)
        starts = itertools.accumulate(part.lengths[:-1], initial=0)
        vectors = array("f", [memoryview(part.tokens).cast("i")[start] for start in starts])
        self.state.worker_vectors(WorkerKey(index, b""), PooledBatch(0, [(rid, bytes(vectors))]))
        self.settle()

    def emit(self, tokens, finish=None, rid=None):
        rid = rid or next(iter(self.running))
        self.emit_rows(self.running.get(rid, [0])[0], [rid], tokens, finish)

    def emit_rows(self, index, rids, tokens, finish=None):
        frame = BatchTokenIDOutSlim.empty()
        for rid in rids:
            frame.add_row(rid, tokens, finish)
            if finish:
                del (self.probes if "probe" in rid else self.running)[rid]
        self.state.worker_frame(WorkerKey(index, b""), frame, encode(frame))
        self.settle()

    def on(self, index):
        return [rid for rid, (number, _) in self.running.items() if number == index]

    def answer_probes(self, finish=LENGTH):
        assert self.probes
        for rid, (index, _) in list(self.probes.items()):
            self.emit_rows(index, [rid], [], finish)

    def report(self, index, **fields):
        report = WorkerReport(0, [], [], Speed(), Totals(), **fields)
        self.state.worker_report(WorkerKey(index, b""), report)
        self.settle()

    def settle(self):
        while self.liveness_checks:
            index, rid = self.liveness_checks.popleft()
            self.report(index, liveness_checks=[rid])
        while self.mail:
            peer, payload = self.mail.popleft()
            if peer != b"detokenizer":
                self.replies[peer].append(Decoder(ToClient | Demand)(payload))
                continue
            reply = self.detokenizer.handle(Decoder(ToDetokenizer)(payload))
            if reply and self.is_detokenizing:
                self.state.peer_message(peer, reply, 0)

    def load_vocabularies(self):
        """Each spells token 2 as its own source."""
        while self.loading:
            key, source = self.loading.popitem()
            self.state.vocabulary_loaded(key, Vocabulary([b"", b"", source], [], [], False))
        self.settle()

    def lose(self, index):
        self.running = {rid: held for rid, held in self.running.items() if held[0] != index}
        self.state.worker_lost(WorkerKey(index, b""))
        self.settle()

    def wait(self, seconds):
        self.state.advance(seconds)
        self.state.tick()
        self.settle()

    def join_ours(self, index, max_model_len=10_000, **facts):
        facts = WorkerFacts(vocabulary_hash=self.vocabulary_hash, **facts)
        self.join(index, max_model_len, tokenloom=facts)

    @property
    def text(self):
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def chunks(self):
        batches = [reply for reply in self.replies[b"client"] if isinstance(reply, Chunks)]
        return [chunk for batch in batches for _, chunk in batch.rows]

    @property
    def failure(self):
        (failure,) = [reply for reply in self.replies[b"client"] if isinstance(reply, Failure)]
        return f"{failure.kind}: {failure.message}"

    def assert_nothing_is_left(self):
        status = self.state.status()
        assert not (
            status.open_requests
            or status.queued_requests
            or self.jobs
            or len(self.detokenizer.streams)
        )
        assert not any(worker.requests for worker in status.workers)
        assert not any(pool.placer.index for pool in self.state.models.pools.values())
