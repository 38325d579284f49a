"""The worker process: load the model, join a frontend, and feed the device."""

import gc
import logging
import os
import secrets
import socket
import time
from pathlib import Path

from tokenloom.models.llama.header import without_tensors
from tokenloom.models.tokenizer import vocabulary_hash
from tokenloom.protocol.codec import Decoder, decode_abort, decode_request, encode
from tokenloom.protocol.dropped import DroppedFrames
from tokenloom.protocol.errors import MalformedFrame, StartupError
from tokenloom.protocol.handshake import HandshakeInit, ReadyResponse, WorkerFacts
from tokenloom.protocol.requests import MessageType
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.engine import Engine
from tokenloom.worker.link import Link, LinkLost
from tokenloom.worker.llama.model import Model, cpu_features
from tokenloom.worker.llama.sizing import open_context
from tokenloom.worker.request import ModelFacts
from tokenloom.worker.scheduler import Scheduler

log = logging.getLogger(__name__)

# Each frame wakes the router, the detokenizer and a client, and each of those stalls all of
# ggml's threads by taking a core from one. So steps that are quicker than this share a frame.
_CPU_FRAME_GAP_SECONDS = 0.04
_REJOIN_PAUSE_SECONDS = 0.2
_MESSAGES_PER_STEP = 256  # so that a flood cannot stall running requests

_decode_reason = Decoder[str](str)


class Worker:
    def __init__(self, path: Path, config: WorkerConfig, index: int | None) -> None:
        self._path = path
        # The wire cannot hand out indexes, and equal ones collide on the frontend's sockets.
        self._index = secrets.randbelow(1 << 16) if index is None else index
        self._model = model = Model(path, config.gpu_layers)
        context = open_context(model, config)
        self._shape = shape = context.shape
        self._max_model_len = config.max_model_len or min(
            model.trained_context or shape.kv_tokens, shape.kv_tokens
        )
        facts = ModelFacts(
            len(model.tokenizer.pieces),
            self._max_model_len,
            frozenset(model.tokenizer.end_ids),
            tuple(model.tokenizer.suppressed_ids),
        )
        self._engine = Engine(
            context, Scheduler(shape.slots, shape.kv_tokens, shape.batch_tokens), facts
        )
        self._dropped = DroppedFrames()
        self._frame_gap = 0.0 if model.gpu_layers == model.layers else _CPU_FRAME_GAP_SECONDS
        log.info(
            "%s: %s, %d threads, %d slots, %d KV tokens (%s), context %d",
            model.name,
            model.placement,
            shape.threads,
            shape.slots,
            shape.kv_tokens,
            shape.kv_type,
            self._max_model_len,
        )
        log.debug("%s", cpu_features())
        if 0 < model.trained_context < self._max_model_len:
            log.warning("the model was trained on only %d tokens of context", model.trained_context)

    def run(self, address: str) -> None:
        gc.freeze()  # a full collection over the vocabulary would stall a step
        while True:
            try:
                self._serve(Link(address, self._index, self._describe))
            except LinkLost as reason:
                log.warning("lost the router at %s: %s; joining again", address, reason)
                self._engine.abort_all()
                self._engine.take_frame()
                time.sleep(_REJOIN_PAUSE_SECONDS)

    def _serve(self, link: Link) -> None:
        next_frame = 0.0
        try:
            while True:
                if self._take_messages(link):
                    self._send_frame(link)  # nothing is held across a prefill, which may be long
                self._engine.step()
                now = time.monotonic()
                if self._send_frame(link, only_if_urgent=now < next_frame):
                    next_frame = now + self._frame_gap
        except LinkLost:
            raise
        except BaseException:
            link.say_goodbye()
            raise
        finally:
            link.close()

    def _send_frame(self, link: Link, only_if_urgent: bool = False) -> bool:
        frame = self._engine.take_frame(only_if_urgent)
        if frame:
            frame.engine_index = self._index
            link.send(encode(frame))
        return frame is not None

    def _take_messages(self, link: Link) -> int:
        for taken in range(_MESSAGES_PER_STEP):
            frames = link.receive(wait=not taken and not self._engine.has_work)
            if frames is None:
                return taken
            try:
                self._handle(frames)
            except MalformedFrame as error:
                self._dropped.record("the frontend", error)
        return _MESSAGES_PER_STEP

    def _handle(self, frames: list[bytes]) -> None:
        match frames:
            case [MessageType.ADD, payload, *_]:
                request = decode_request(payload)
                if request.rid is None:
                    raise MalformedFrame("a request has no id")
                self._engine.add(request.rid, request)
            case [MessageType.ABORT, payload]:
                self._engine.abort(decode_abort(payload))
            case [MessageType.REFUSE, payload]:
                raise StartupError(f"the router refused this worker: {_decode_reason(payload)}")
            case _:
                raise MalformedFrame("unknown message type")

    def _describe(self, init: HandshakeInit) -> ReadyResponse:
        shape = self._shape
        ready = ReadyResponse(
            max_model_len=self._max_model_len,
            num_gpu_blocks=shape.kv_tokens,
            dtype="float32" if shape.kv_type == "f32" else "float16",
            vllm_version="tokenloom",
            data_parallel_rank=self._index,
            max_num_seqs=shape.slots,
            max_num_batched_tokens=shape.batch_tokens,
            instance_id=f"{socket.gethostname()}-{os.getpid()}",
            kv_cache_size_tokens=shape.kv_tokens,
            kv_cache_max_concurrency=shape.kv_tokens / self._max_model_len,
        )
        if init.tokenloom:
            ready.tokenloom = WorkerFacts(
                model=self._model.name,
                device=self._model.placement,
                vocabulary_hash=vocabulary_hash(self._model.tokenizer.pieces),
                vocabulary=without_tensors(self._path) if init.tokenloom.needs_vocabulary else b"",
            )
        return ready
