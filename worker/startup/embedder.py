"""Telling from its file that a model embeds or reranks, and putting its worker's parts together."""

import logging
import os
import time
from pathlib import Path

from tokenloom.models.llama.header import list_tensors, read_values
from tokenloom.models.llama.library import return_freed_memory
from tokenloom.protocol.engine.adapter import TENANT
from tokenloom.protocol.engine.handshake import HandshakeInit, ReadyResponse
from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.tasks import ModelTask
from tokenloom.runtime.hardware import decoding_threads
from tokenloom.runtime.lifecycle import worker_name
from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.worker.config import MAX_SEQS, NO_PROJECTOR, Pooling, WorkerConfig
from tokenloom.worker.embedding.engine import EmbedderShape, EmbeddingEngine
from tokenloom.worker.errors import DecodeError
from tokenloom.worker.llama.buffers import Buffers, Footprint, buffers_of
from tokenloom.worker.llama.context import ContextShape
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.pooling import POOLING_TYPES, PoolingContext
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.startup.identity import Identity

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 8192  # at most, since a step takes memory for the square of an input's length
_HEADS = {"cls.weight", "cls.output.weight"}
_TIMED_TOKENS = 32


def find_pooling(path: Path, config: WorkerConfig) -> Pooling | None:
    """Returns how the model pools its inputs, or None if it generates. Raises `StartupError`."""
    kind, stated, is_causal = read_values(
        path, "general.type", "{arch}.pooling_type", "{arch}.attention.causal"
    )
    if kind in ("adapter", "mmproj"):
        flag = "--lora" if kind == "adapter" else "--mmproj"
        raise StartupError(f"{path} is not a model by itself; give it as {flag} beside its model")
    if config.pooling == "off":
        return None
    pooling = config.pooling or next((p for p, n in POOLING_TYPES.items() if n == stated), None)
    if pooling is None and is_causal is False:
        if not _has_scoring_head(path):
            raise StartupError(
                f"{path} does not generate token by token, and does not say how it pools; to make "
                "embeddings, give --pooling mean or --pooling cls, as its model card says"
            )
        return "rank"
    if pooling == "rank" and not _has_scoring_head(path):
        raise StartupError(f"{path} has no head that scores; use a reranker, or another --pooling")
    return pooling


class LoadedEmbedder:
    """A model that embeds or reranks, loaded and measured, with the engine that runs it."""

    def __init__(self, path: Path, config: WorkerConfig, index: int, pooling: Pooling) -> None:
        started, self._index = time.monotonic(), index
        _check_flags(config)
        model = Model(path, config, is_encoder=True)
        self._identity = Identity(path, model, config, started, pooling)
        self.names = self._identity.names
        self.remote_gpus = [gpu for gpu in model.placement.gpus if gpu.is_remote]
        task: ModelTask = "rerank" if pooling == "rank" else "embed"
        self._shape = _embedder_shape(model, config, task)
        longest = self._shape.context
        shape = _context_shape(self._shape, config)
        self._context = context = PoolingContext(model, shape, pooling)
        self.description = (
            f"{model.describe_placement()}, {model.kernels.name} kernels, {shape.threads} threads; "
            f"it {'reranks' if task == 'rerank' else f'embeds in {context.width} dimensions'} "
            f"with {pooling} pooling, up to {longest} tokens at a time"
        )
        log.info("%s: %s", self.names.name or self.names.model, self.description)
        for warning in filter(None, (model.kernels.problem, model.amx_problem)):
            log.warning("%s", warning)
        speed = _measure_speed(context, min(_TIMED_TOKENS, longest))
        costs = CostModel(speed, config.max_pause_ms / 1000, model.cells_per_row, True)
        self.engine = EmbeddingEngine(context, self._shape, costs)
        return_freed_memory()

    def overlap(self, _work: object) -> bool:
        """Says that it does nothing beside a step: each result is sent as soon as it is made."""
        return False

    def ready_response(self, init: HandshakeInit | None = None) -> ReadyResponse:
        """Describes its capacity to a gateway, and adds our facts if that is our router."""
        shape = self._shape
        ready = ReadyResponse(
            max_model_len=shape.context,
            vllm_version="tokenloom",
            data_parallel_rank=self._index,
            max_num_seqs=shape.slots,
            max_num_batched_tokens=shape.batch_tokens,
            instance_id=worker_name(os.getpid()),
        )
        if init and init.tokenloom:
            ready.tokenloom = self._identity.facts_for(
                init.tokenloom, features=(TENANT,), task=shape.task, dimensions=self._context.width
            )
        return ready


def embedder_footprint(path: Path, config: WorkerConfig, pooling: Pooling) -> Footprint:
    """Returns what the model would take on each device, without allocating it."""
    _check_flags(config)
    model = Model(path, config, is_outline=True, is_encoder=True)
    shape = _context_shape(_embedder_shape(model, config, "embed"), config)
    footprint: Footprint = dict.fromkeys([*model.placement.gpus, None], Buffers())
    for place, part in buffers_of(model, PoolingContext(model, shape, pooling).handle):
        footprint[place] = footprint[place].plus(part)
    return footprint


def _embedder_shape(model: Model, config: WorkerConfig, task: ModelTask) -> EmbedderShape:
    slots = min(config.max_seqs or MAX_SEQS, config.batch_tokens)
    longest = _longest_input(model, config)
    return EmbedderShape(task, model.vocabulary_size, longest, config.batch_tokens, slots)


def _has_scoring_head(path: Path) -> bool:
    return any(tensor.name in _HEADS for tensor in list_tensors(path))


def _check_flags(config: WorkerConfig) -> None:
    has_projector = config.mmproj not in (None, NO_PROJECTOR)
    given = {"lora": config.lora, "mmproj": has_projector, "plugin": config.plugin}
    for flag in filter(given.get, given):
        raise StartupError(f"--{flag} needs a model that generates text; leave it out")


def _longest_input(model: Model, config: WorkerConfig) -> int:
    trained = model.trained_context
    if (config.max_model_len or 0) > trained:
        # An encoder may have no position beyond these, and llama.cpp would abort.
        log.warning("the model was trained on only %d tokens, so no input may have more", trained)
        return trained
    if config.max_model_len is None:
        return min(trained, _USUAL_CONTEXT)
    return config.max_model_len or trained


def _context_shape(shape: EmbedderShape, config: WorkerConfig) -> ContextShape:
    rows = max(shape.context, shape.batch_tokens)
    return ContextShape(
        kv_tokens=rows,
        slots=shape.slots,
        batch_tokens=rows,
        scored_rows=rows,
        threads=config.threads or decoding_threads(),
        kv_type=config.kv_type or "f16",
        flash_attention=config.flash_attention,
        unified=True,
        shares_cells=False,
        keeps_old_windows=True,
    )


def _measure_speed(context: PoolingContext, tokens: int) -> Speed:
    def seconds(length: int) -> float:
        started = time.perf_counter()
        context.pool(bytes(length * TOKEN_BYTES), [length])
        return time.perf_counter() - started

    try:
        one, several = (min(seconds(length) for _ in range(3)) for length in (1, tokens))
    except DecodeError as error:
        raise StartupError(f"the model cannot read an input: {error}") from None
    row = max((several - one) / tokens, several / tokens / 4)
    return Speed(one, row, row)
