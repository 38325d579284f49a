"""Fitting a model into memory: where its layers go, its slots, and the size of its KV cache.

The model is not estimated. A trial has llama.cpp lay out the model and a context without allocating
them, and reads the sizes of the buffers. `doctor`, `serve` and the worker all ask here.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.models.llama.header import list_tensors
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.hardware import format_size
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.buffers import Buffers, Footprint, measure_buffers
from tokenloom.worker.llama.context import Context, ContextShape
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.placement import Placement, expert_layers, given_placement
from tokenloom.worker.llama.sizing import wanted_shape
from tokenloom.worker.startup.budget import Budget
from tokenloom.worker.startup.projection import find_projector
from tokenloom.worker.startup.proposers import load_draft, open_draft_context, rewind_needed

_GRAIN = 256  # llama.cpp rounds a cache up to this
_SLOTS_SHARE = 0.5  # of the state, for what slots take whatever their length
_KEPT_SHARE = 0.85  # of a small cache's tokens, however many slots they could buy
_QUICK_TRIAL_TOKENS = 1 << 16  # a trial takes time and memory for each token
_GOLDEN_RATIO = 0.618
_PROJECTOR_FILES = 2  # that are allowed for one: its weights, and as much again for its graph


class Size(NamedTuple):
    """A number of slots and of KV tokens to try a context with."""

    slots: int
    kv_tokens: int


BARE = Size(1, 512)
USEFUL = Size(4, 4096)  # weights leave the GPUs before the cache gets smaller than this
_ROOMY = Size(4, 16_384)  # once some have to leave, a few more make little difference


class Fit(NamedTuple):
    """The placement and context shape chosen for a model, and the memory that they take."""

    placement: Placement
    shape: ContextShape
    footprint: Footprint
    description: str  # of the placement
    uses_cpu: bool
    compromise: str | None  # what had to give way


class DoesNotFit(StartupError):
    """The model cannot fit in memory with these settings. It carries a `reason` and a `fix`."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(f"not enough memory: {reason}; {fix}")
        self.reason, self.fix = reason, fix


def fit(path: Path, config: WorkerConfig) -> Fit:
    """Chooses the placement, slots and KV tokens that `config` leaves open, to suit the memory.

    Raises `DoesNotFit` if no choice fits.
    """
    with closing(_Trials(path, config)) as trials:
        placement = trials.given
        if placement.gpus and config.gpu_layers is None and not trials.holds(placement, USEFUL):
            placement = _offload(trials, _ROOMY) or _offload(trials, USEFUL) or Placement()
        shape = _choose_shape(trials, placement)
        footprint, model = trials.measure(placement, shape), trials.outline(placement)
        compromise = None
        if placement != trials.given:
            compromise = "the model is too large for the GPU, and the CPU's part will slow it"
        elif shape.kv_tokens < trials.shape(placement, USEFUL).kv_tokens:
            compromise = f"there is room for only {shape.kv_tokens} KV tokens"
        description = model.describe_placement()
        return Fit(placement, shape, footprint, description, model.uses_cpu, compromise)


def fits_on_gpus(path: Path, config: WorkerConfig) -> bool:
    """Returns whether the whole model fits on the GPUs, beside a useful cache."""
    with closing(_Trials(path, config)) as trials:
        return not trials.outline(trials.given).uses_cpu and trials.holds(trials.given, USEFUL)


def footprints(path: Path, config: WorkerConfig) -> tuple[Footprint, Footprint]:
    """Returns what the model takes where it is asked to go: with a useful cache, and at most."""
    with closing(_Trials(path, config)) as trials:
        given, companions = trials.given, Buffers(weights=_companion_bytes(path, config))
        wanted = trials.shape(given)
        while wanted.kv_tokens > _QUICK_TRIAL_TOKENS and not config.kv_tokens:
            if trials.fits(given, wanted, trials.budget.could_allow):
                break
            wanted = replace(wanted, kv_tokens=wanted.kv_tokens // 2)
        place = next(iter(given.gpus), None)
        least, most = (trials.measure(given, e) for e in (trials.shape(given, USEFUL), wanted))
        return (
            least | {place: least[place].plus(companions)},
            most | {place: most[place].plus(companions)},
        )


class _Trials:
    """Measures placements and shapes. It keeps the outline of the latest placement."""

    def __init__(self, path: Path, config: WorkerConfig) -> None:
        self.config = config
        tensors = list_tensors(path)
        self.expert_layers = expert_layers(tensors)
        given = given_placement(config, tensors)
        self.budget = Budget(given.gpus, config)
        self.budget.set_aside(next(iter(given.gpus), None), _companion_bytes(path, config))
        if not given.shares and config.split_mode != "tensor":
            given = replace(given, shares=tuple(map(self.budget.weight_of, given.gpus)))
        self.given = given
        self._path = path
        self._outlines = ExitStack()
        self._latest: tuple[Model, Model | None] | None = None
        self._measured: dict[tuple[Placement, ContextShape], Footprint] = {}

    def outline(self, placement: Placement) -> Model:
        return self._load(placement)[0]

    def shape(self, placement: Placement, size: Size | None = None) -> ContextShape:
        """Returns the wanted shape, with whatever no flag has chosen cut down to `size`."""
        model, config = self.outline(placement), self.config
        if config.max_model_len == 0:  # all of the model's context
            config = replace(config, max_model_len=model.trained_context or None)
        shape = wanted_shape(model, config, rewind_needed(model, config))
        if size and not config.max_seqs:
            shape = replace(shape, slots=min(shape.slots, size.slots))
        if size and not config.kv_tokens:
            least = max(size.kv_tokens, config.max_model_len or 0)
            shape = replace(shape, kv_tokens=min(shape.kv_tokens, least))
        return shape

    def holds(self, placement: Placement, size: Size) -> bool:
        return self.fits(placement, self.shape(placement, size), self.budget.allows)

    def fits(
        self, placement: Placement, shape: ContextShape, test: Callable[[Footprint], bool]
    ) -> bool:
        smaller = replace(shape, kv_tokens=shape.kv_tokens // 4)
        if shape.kv_tokens > _QUICK_TRIAL_TOKENS and not self.fits(placement, smaller, test):
            return False
        return test(self.measure(placement, shape))

    def measure(self, placement: Placement, shape: ContextShape) -> Footprint:
        if (placement, shape) not in self._measured:
            model, draft = self._load(placement)
            with ExitStack() as cleanup:
                contexts = [cleanup.enter_context(closing(Context(model, shape)))]
                if second := open_draft_context(contexts[0], draft, self.config):
                    contexts.append(cleanup.enter_context(closing(second)))
                self._measured[placement, shape] = measure_buffers(*contexts)
        return self._measured[placement, shape]

    def close(self) -> None:
        self._outlines.close()

    def _load(self, placement: Placement) -> tuple[Model, Model | None]:
        if not self._latest or self._latest[0].placement != placement:
            self.close()
            model = Model(self._path, self.config, placement, is_outline=True)
            self._outlines.callback(model.close)
            model.check_generates_text()
            if draft := load_draft(model, self.config):
                self._outlines.callback(draft.close)
            self._latest = model, draft
        return self._latest


def _companion_bytes(model: Path, config: WorkerConfig) -> int:
    """Estimates what the adapters and the projector take, which no trial lays out."""
    adapters = [each.path for each in config.adapters]
    projectors = filter(None, [find_projector(model, config)] * _PROJECTOR_FILES)
    return sum(path.stat().st_size for path in (*adapters, *projectors) if path.is_file())


def _offload(trials: _Trials, size: Size) -> Placement | None:
    """Moves as little as will do to the CPU: experts, which a token reads few of, then layers."""
    given = trials.given
    # Every beginning of this order is spread evenly over the layers, and so over the GPUs.
    experts = sorted(trials.expert_layers, key=lambda layer: layer * _GOLDEN_RATIO % 1)
    steps = [
        replace(given, cpu_experts=given.cpu_experts.union(experts[: count + 1]))
        for count in range(len(experts))
    ]
    layers = range(trials.outline(given).layers - 1, 0, -1)
    steps += [replace(given, gpu_layers=n, cpu_experts=frozenset(experts)) for n in layers]

    def suits_gpus(step: Placement) -> bool:
        return trials.fits(step, trials.shape(step, size), trials.budget.allows_on_gpus)

    first = bisect_left(steps, True, key=suits_gpus)
    return steps[first] if first < len(steps) and trials.holds(steps[first], size) else None


def _choose_shape(trials: _Trials, placement: Placement) -> ContextShape:
    budget = trials.budget
    for size in (USEFUL, BARE):
        if trials.holds(placement, size):
            return _grow(trials, placement, trials.shape(placement, size))
    bare = trials.shape(placement, BARE)
    if trials.fits(placement, bare, budget.barely_allows):
        return bare
    raise _explain(trials, placement, bare)


def _grow(trials: _Trials, placement: Placement, least: ContextShape) -> ContextShape:
    """Adds slots and KV tokens to `least`, as far as they are wanted and there is room."""
    wanted = trials.shape(placement)

    def fits(slots: int, kv_tokens: int) -> bool:
        shape = replace(wanted, slots=slots, kv_tokens=kv_tokens)
        return trials.fits(placement, shape, trials.budget.allows_by_default)

    def state(slots: int, kv_tokens: int) -> int:
        footprint = trials.measure(placement, replace(wanted, slots=slots, kv_tokens=kv_tokens))
        return sum(buffers.state for buffers in footprint.values())

    if fits(wanted.slots, wanted.kv_tokens):
        return wanted
    sizes = _sizes(least.kv_tokens, wanted.kv_tokens)
    longest = _most(sizes, lambda kv_tokens: fits(least.slots, kv_tokens))

    shortest = max(least.kv_tokens, min(int(longest * _KEPT_SHARE), _ROOMY.kv_tokens))

    # Each slot of a hybrid or sliding-window model takes room from the tokens.
    def affords(slots: int) -> bool:
        most = state(least.slots, longest) * (1 + _SLOTS_SHARE)
        is_cheap = state(slots, longest) <= most and fits(slots, shortest)
        return is_cheap or fits(slots, longest)

    slots = _most(range(least.slots, wanted.slots + 1), affords)
    return replace(wanted, slots=slots, kv_tokens=_most(sizes, lambda size: fits(slots, size)))


def _explain(trials: _Trials, placement: Placement, bare: ContextShape) -> DoesNotFit:
    """Returns an error that says what does not fit, and which flag or model would."""
    config, budget = trials.config, trials.budget

    def fits(slots: int, kv_tokens: int) -> bool:
        shape = replace(bare, slots=slots, kv_tokens=kv_tokens)
        return trials.fits(placement, shape, budget.allows)

    kv_tokens = min(bare.kv_tokens, BARE.kv_tokens)
    if fits(bare.slots, kv_tokens):
        most = _most(_sizes(kv_tokens, bare.kv_tokens), lambda size: fits(bare.slots, size))
        flag = "--kv-tokens" if config.kv_tokens else "--max-model-len"
        return DoesNotFit(f"{bare.kv_tokens:,} KV tokens do not fit", f"use {flag} {most} or less")
    if fits(1, kv_tokens):
        most = _most(range(1, bare.slots), lambda slots: fits(slots, kv_tokens))
        return DoesNotFit(f"{bare.slots} slots do not fit", f"use --max-seqs {most} or less")
    footprint = trials.measure(placement, replace(bare, slots=1, kv_tokens=kv_tokens))
    place, needed, usable = budget.tightest(footprint)
    reason = (
        f"the weights and the least cache take {format_size(needed)} "
        f"{f'on {place.name}' if place else 'of host memory'}, and {format_size(usable)} is usable"
    )
    if place:
        return DoesNotFit(reason, "lower --gpu-layers, or leave it out to have the model fitted")
    return DoesNotFit(reason, "use a smaller model or quantisation")


def _sizes(least: int, most: int) -> list[int]:
    """Returns KV sizes from `least` to `most`, about 2% apart."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(min((int(sizes[-1] * 1.02) // _GRAIN + 1) * _GRAIN, most))
    return sizes


def _most(choices: Sequence[int], is_allowed: Callable[[int], bool]) -> int:
    """Returns the last of the ascending `choices` that is allowed, or else the first."""
    return choices[bisect_left(choices, True, lo=1, key=lambda each: not is_allowed(each)) - 1]
