"""A case of `gpu_check`: where the time of a worker's step goes, with no sockets around it."""

import cProfile
import itertools
import pstats
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import cyclopts

from benchmarks.gpu_cases import report
from benchmarks.gpu_devices import endpoints, require_placed
from benchmarks.gpu_serving import noise
from tokenloom.protocol.engine.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.sampling.sampler import Logits
from tokenloom.worker.startup.loaded_model import LoadedModel

_SAMPLERS = {"default": {}, "top-k": {"temperature": 0.8, "top_k": 40, "top_p": 0.95}}
_PROMPT = 16
_SETTLING_STEPS, _STEPS = 3, 10  # a CUDA graph is captured on the second step of a shape
_PROFILED_STEPS, _PROFILED_FUNCTIONS = 32, 14
_REAL_WAIT_SECONDS = 2e-4  # asking an idle device for its logits takes less


class _Step(NamedTuple):
    """The seconds of a step."""

    whole: float
    decode: float  # in `llama_decode`, and from there to the logits while the device has work
    hidden: float  # the part of those in which the host did other work


class _Load:
    """Requests on an engine that is stepped by hand."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._decode_seconds = self._hidden_seconds = 0.0
        self._engine, self._decode = loaded.engine, loaded.context.decode
        self._frontend = self._engine.attach(takes_reports=False)
        self._numbers = itertools.count()
        loaded.context.decode = self._timed_decode
        if not loaded.context.model.uses_cpu:  # as in a worker
            self._engine.stepper.while_computing = self._take_frame

    def fill(self, streams: int, sampler: str, answers: range) -> None:
        """Add requests until there are `streams`."""
        for _ in range(streams - len(self._frontend.requests)):
            number = next(self._numbers)
            length = answers[number % len(answers)]
            params = SamplingParams(max_new_tokens=length, ignore_eos=True, **_SAMPLERS[sampler])
            message = TokenizedGenerateReqInput(
                input_ids=noise(number, _PROMPT), sampling_params=params, stream=True
            )
            self._engine.add(self._frontend, str(number), message)

    def prefill(self) -> None:
        while not all(each.generated for each in self._frontend.requests.values()):
            self.step()

    def step(self) -> _Step:
        self._decode_seconds = self._hidden_seconds = 0.0
        started = time.perf_counter()
        self._engine.step()
        if not self._engine.stepper.while_computing:
            self._take_frame()
        return _Step(time.perf_counter() - started, self._decode_seconds, self._hidden_seconds)

    def end(self, streams: int) -> None:
        if len(self._frontend.requests) != streams:
            raise RuntimeError("requests ended while they were being timed")
        self._engine.abort_all("timed")
        self._take_frame()

    def _take_frame(self) -> None:
        self._engine.take_frame(self._frontend)

    def _timed_decode(self, batch: Batch, meanwhile: Callable[[], object]) -> Logits:
        """The work of `meanwhile` is hidden only if the device is still busy at its end.

        Otherwise nothing tells when the device fell idle, so all of that work counts as outside.
        """
        times = [time.perf_counter()]

        def timed_meanwhile() -> None:
            times.append(time.perf_counter())
            meanwhile()
            times.append(time.perf_counter())

        logits = self._decode(batch, timed_meanwhile)
        times.append(time.perf_counter())
        launch, work, wait = (end - start for start, end in itertools.pairwise(times))
        hidden = work if wait > _REAL_WAIT_SECONDS else 0.0
        self._decode_seconds += launch + hidden + wait
        self._hidden_seconds += hidden
        return logits


def overhead(model: Path, part: Literal["host", "device", "profile"], *streams: int) -> None:
    """Time steps with sampling on the host or on the device, or profile them."""
    slots = max(streams)
    config = WorkerConfig(rpc=endpoints(), max_seqs=slots)
    if part != "profile":  # which keeps the default KV size, as some calls scan it
        on_device = part == "device"
        config = replace(config, kv_tokens=256 * slots, device_sampling=on_device, speculate="off")
    loaded = LoadedModel(model, config, 0)
    require_placed(loaded.context.model.describe_placement())
    load, shape = _Load(loaded), loaded.context.shape
    counts = [min(count, shape.slots) for count in streams]
    if part == "profile":
        for count in counts[-2:]:
            _profile(load, count, shape.kv_tokens)
        return
    # The first count comes again at the end, to show what a busy spell leaves behind.
    for sampler in _SAMPLERS if part == "host" else ["top-k"]:
        for count in (*counts, counts[0]):
            _time_steps(load, count, sampler)


def _time_steps(load: _Load, streams: int, sampler: str) -> None:
    started = time.perf_counter()
    load.fill(streams, sampler, range(200, 201))
    load.prefill()
    prefill_seconds = time.perf_counter() - started
    steps = [load.step() for _ in range(_SETTLING_STEPS + _STEPS)][_SETTLING_STEPS:]
    started = time.perf_counter()
    load.end(streams)
    report(
        streams=streams,
        sampler=sampler,
        step_ms=1000 * median(step.whole for step in steps),
        decode_ms=1000 * median(step.decode for step in steps),
        hidden_ms=1000 * median(step.hidden for step in steps),
        outside=median(1 - step.decode / step.whole for step in steps),
        prefill_ms=1000 * prefill_seconds,
        release_ms=1000 * (time.perf_counter() - started),
    )


def _profile(load: _Load, streams: int, kv_tokens: int) -> None:
    """Requests come and go here, so that admission and the prefix cache count too."""
    answers = range(8, 56)
    load.fill(streams, "default", answers)
    load.prefill()
    with cProfile.Profile() as profile:
        for _ in range(_PROFILED_STEPS):
            load.step()
            load.fill(streams, "default", answers)
    load.end(streams)
    stats = pstats.Stats(profile)
    own = {f"{Path(file).name}:{name}": row[2] for (file, _, name), row in stats.stats.items()}
    largest = sorted(own, key=own.__getitem__, reverse=True)[:_PROFILED_FUNCTIONS]
    report(
        streams=streams,
        kv_tokens=kv_tokens,
        step_ms=1000 * stats.total_tt / _PROFILED_STEPS,
        own_ms_a_step={name: round(1000 * own[name] / _PROFILED_STEPS, 2) for name in largest},
    )


if __name__ == "__main__":
    cyclopts.run(overhead)
