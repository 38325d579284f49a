"""Putting a worker's parts together from a model file and its settings."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tokenloom.models.llama.library import return_freed_memory
from tokenloom.models.template_file import read_template
from tokenloom.protocol.engine.adapter import FEATURES
from tokenloom.protocol.engine.handshake import HandshakeInit, ReadyResponse
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.lifecycle import worker_name
from tokenloom.worker.backend import Backend, Memory
from tokenloom.worker.cache.events import CacheEvents
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.engine.engine import Engine
from tokenloom.worker.engine.request_factory import RequestFactory
from tokenloom.worker.engine.step import Stepper
from tokenloom.worker.images.encoding import ImageEncodings
from tokenloom.worker.images.mrope import MropePositions
from tokenloom.worker.llama.adapters import Adapters
from tokenloom.worker.llama.buffers import describe_footprint
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.device_sampling import TopTokensOnDevice
from tokenloom.worker.llama.devices import cpu_features
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sampler import open_sampler
from tokenloom.worker.plugins.host import PluginHost, TensorTap
from tokenloom.worker.plugins.loading import load_plugin
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.pace import Pace
from tokenloom.worker.scheduling.request import Request
from tokenloom.worker.scheduling.scheduler import Scheduler
from tokenloom.worker.scheduling.turns import Turns
from tokenloom.worker.speculation.speculator import Speculator
from tokenloom.worker.startup.adapting import give_adapters
from tokenloom.worker.startup.caches import keeps_idle_cells, open_cache, transfer_fingerprint
from tokenloom.worker.startup.calibration import has_own_attention, measure_speed, warm_up
from tokenloom.worker.startup.fitting import BARE, Fit, fit
from tokenloom.worker.startup.identity import Identity
from tokenloom.worker.startup.projection import open_projector
from tokenloom.worker.startup.proposers import open_proposer
from tokenloom.worker.transfer.network import Network
from tokenloom.worker.transfer.transfers import Transfers

log = logging.getLogger(__name__)


class LoadedModel:
    """A model that generates, loaded and measured, with the engine that runs it."""

    def __init__(self, path: Path, config: WorkerConfig, index: int) -> None:
        started = time.monotonic()
        self._index = index
        self._config = config
        self._template = read_template(config.chat_template) if config.chat_template else None
        plugins = [load_plugin(spec) for spec in config.plugin]
        tap = TensorTap(plugins) if any(plugin.tensors for plugin in plugins) else None
        fitted = fit(path, config)
        return_freed_memory()
        self._model = model = Model(path, config, fitted.placement)
        adapters = Adapters(model, config.adapters) if config.lora else None
        self._adapters = adapters.offered if adapters else ()
        always = sorted((a.digest, a.default_scale) for a in self._adapters if a.default_scale)
        self._identity = Identity(path, model, config, started, repr(always) if always else "")
        self.names = self._identity.names
        self._projector = projector = open_projector(model, config, fitted.shape.threads)
        with ThreadPoolExecutor(1) as thread:  # llama.cpp clears the cache on one core
            reading = thread.submit(lambda: model.tokenizer)
            self.context = context = _open_context(model, fitted.shape, config, tap)
        tokenizer = reading.result()
        self._shape = shape = context.shape
        self._max_model_len = _longest_request(model, shape, config)
        self.remote_gpus = [gpu for gpu in model.placement.gpus if gpu.is_remote]
        self._announce(fitted)

        if tap and (model.is_recurrent or not shape.unified) and config.has_head:
            raise StartupError(
                "tensor callbacks on this model need --speculate off, ngram or draft"
            )
        if model.gpu_layers:
            warm_up(context)
        speed = measure_speed(context)
        if tap:
            tap.check_patterns()  # against the nodes that it has just seen
        takes_turns = bool(adapters and not give_adapters(context, adapters, config.adapters))
        own_attention = has_own_attention(context)
        pooled = keeps_idle_cells(context, config, own_attention)
        proposer, head = open_proposer(context, config, speed)
        events = CacheEvents()
        backend: Backend = context
        memory: Memory = context.memory
        if projector and projector.uses_mrope:
            backend = memory = MropePositions(backend, memory)
        cache = open_cache(context, head, config, pooled, events, memory)
        self.kv_fingerprint = ""  # unless it can exchange state with peers
        if config.kv_transfer:
            sample = self._identity.sample
            self.kv_fingerprint = transfer_fingerprint(context, head, cache, memory, sample)
        if plugins:
            backend = PluginHost(backend, plugins, tap, model.is_recurrent or not shape.unified)
        pause = config.max_pause_ms / 1000
        stepper = Stepper(
            backend,
            Scheduler[Request](
                cache, shape.slots, shape.kv_tokens, shape.batch_tokens, shape.scored_rows
            ),
            CostModel(speed, pause, model.cells_per_row, own_attention),
            open_sampler(context, context.vocabulary_size),
            Speculator(proposer, speed, config.draft_tokens) if proposer else None,
            TopTokensOnDevice(context) if config.device_sampling else None,
        )
        stepper.pace = Pace(is_calibrated=not plugins)
        if takes_turns or projector:
            stepper.scheduler.turns = Turns(pause, by_adapters=takes_turns)
        if projector:
            stepper.images = ImageEncodings(projector, pause, shape.batch_tokens, time.perf_counter)
        factory = RequestFactory(
            tokenizer, self._max_model_len, index, self._adapters, bool(projector)
        )
        self.engine = Engine(stepper, factory, events)
        return_freed_memory()

    def start_transfers(self, network: Network) -> Transfers:
        """Has the engine exchange KV state with its peers. It must have a `kv_fingerprint`."""
        stepper = self.engine.stepper
        transfers = Transfers(self.kv_fingerprint, stepper.scheduler, stepper.costs, network)
        self.engine.transfers = transfers
        return transfers

    def overlap(self, work: Callable[[], object]) -> bool:
        """Has `work` done while a GPU computes each step, or returns False if the CPU does that.

        Either way, it is done before streams have to wait for their turn.
        """
        self.engine.stepper.before_turn = work
        if not self._model.uses_cpu:
            self.engine.stepper.while_computing = work
        return not self._model.uses_cpu

    def ready_response(self, init: HandshakeInit | None = None) -> ReadyResponse:
        """Describes its capacity to a gateway, and adds our facts if that is our router."""
        shape = self._shape
        ready = ReadyResponse(
            max_model_len=self._max_model_len,
            num_gpu_blocks=shape.kv_tokens,
            dtype="float32" if shape.kv_type == "f32" else "float16",
            vllm_version="tokenloom",
            data_parallel_rank=self._index,
            max_num_seqs=shape.slots,
            max_num_batched_tokens=shape.batch_tokens,
            instance_id=worker_name(os.getpid()),
            kv_cache_size_tokens=shape.kv_tokens,
            kv_cache_max_concurrency=shape.kv_tokens / self._max_model_len,
        )
        if init and init.tokenloom:
            tokenizer = self._model.tokenizer
            ready.tokenloom = self._identity.facts_for(
                init.tokenloom,
                chat_template=self._template,
                chat_format=self._config.chat_format or "",
                sampling_defaults=self._config.sampling_defaults(tokenizer.sampling_defaults),
                template_args=self._config.template_args,
                features=tuple(sorted(FEATURES)),
                adapters=self._adapters,
                projector=self._projector.digest if self._projector else "",
                role=self._config.role,
                kv_fingerprint=self.kv_fingerprint,
            )
        return ready

    def _announce(self, fitted: Fit) -> None:
        model, shape = self._model, self._shape
        log.info(
            "%s: %s, %s kernels, %d threads, %d slots, %d KV tokens (%s), context %d",
            self.names.name or self.names.model,
            fitted.description,
            model.kernels.name,
            shape.threads,
            shape.slots,
            shape.kv_tokens,
            shape.kv_type,
            self._max_model_len,
        )
        log.info("memory: %s", describe_footprint(fitted.footprint))
        for warning in filter(None, (fitted.compromise, model.kernels.problem, model.amx_problem)):
            log.warning("%s", warning)
        is_on_cuda = any(gpu.backend == "CUDA" for gpu in model.placement.gpus)
        if is_on_cuda and shape.unified and shape.kv_type in ("q8_0", "q4_0"):
            log.warning(
                "CUDA converts a pooled %s cache to f16 at every step, which is slower than f16; "
                "leave --kv-type out, or add --kv-layout per-slot",
                shape.kv_type,
            )
        log.debug("%s", cpu_features())
        if 0 < model.trained_context < self._max_model_len:
            log.warning("the model was trained on only %d tokens of context", model.trained_context)


def _open_context(
    model: Model, shape: ContextShape, config: WorkerConfig, tap: TensorTap | None
) -> Context:
    """Halves a default cache that the device refuses: others may have taken memory meanwhile."""
    least = config.kv_tokens or config.max_model_len or BARE.kv_tokens
    while True:
        try:
            return Context(model, shape, tap)
        except StartupError:
            if shape.kv_tokens <= least:
                raise
            log.warning("the device refused %d KV tokens; trying half", shape.kv_tokens)
            shape = replace(shape, kv_tokens=max(shape.kv_tokens // 2, least))


def _longest_request(model: Model, shape: ContextShape, config: WorkerConfig) -> int:
    room = shape.kv_tokens if shape.unified else shape.kv_tokens // shape.slots
    if (config.max_model_len or 2) > room:
        raise StartupError(
            f"with --kv-layout per-slot, a request has {room} KV tokens; raise --kv-tokens, "
            "or lower --max-seqs or --max-model-len"
        )
    return config.max_model_len or min(model.trained_context or room, room)
