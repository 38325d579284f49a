"""Putting a worker's parts together from a model file and its settings."""

import logging
import os
import socket
from pathlib import Path

from tokenloom.models.llama.header import without_tensors
from tokenloom.models.tokenizer import vocabulary_hash
from tokenloom.protocol.handshake import HandshakeInit, ReadyResponse, WorkerFacts
from tokenloom.worker.backend import Backend
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.engine import Engine
from tokenloom.worker.intake import Intake
from tokenloom.worker.llama.model import Model, cpu_features
from tokenloom.worker.llama.sizing import open_context
from tokenloom.worker.plugins.host import PluginHost, TensorTap
from tokenloom.worker.plugins.loading import load_plugin
from tokenloom.worker.request import Request
from tokenloom.worker.scheduler import Scheduler

log = logging.getLogger(__name__)


class LoadedModel:
    def __init__(self, path: Path, config: WorkerConfig, index: int) -> None:
        self._path = path
        self._index = index
        plugins = [load_plugin(spec) for spec in config.plugin]
        tap = TensorTap(plugins) if any(plugin.tensors for plugin in plugins) else None
        self._model = model = Model(path, config.gpu_layers)
        context = open_context(model, config, tap)
        self._shape = shape = context.shape
        self._max_model_len = config.max_model_len or min(
            model.trained_context or shape.kv_tokens, shape.kv_tokens
        )
        self.backend: Backend = (
            PluginHost(context, plugins, tap, model.is_recurrent) if plugins else context
        )
        scheduler = Scheduler[Request](
            shape.slots, shape.kv_tokens, shape.batch_tokens, shape.scored_rows
        )
        intake = Intake(model.tokenizer, self._max_model_len, index)
        self.engine = Engine(self.backend, scheduler, intake)
        self.uses_cpu = model.gpu_layers < model.layers
        self._announce()

    def ready_response(self, init: HandshakeInit | None = None) -> ReadyResponse:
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
        if init and init.tokenloom:
            ready.tokenloom = WorkerFacts(
                model=self._model.name,
                device=self._model.placement,
                vocabulary_hash=vocabulary_hash(self._model.tokenizer.pieces),
                vocabulary=without_tensors(self._path) if init.tokenloom.needs_vocabulary else b"",
            )
        return ready

    def _announce(self) -> None:
        model, shape = self._model, self._shape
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
