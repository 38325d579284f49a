"""From what is known of each model to the flags and the memory of each of its workers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.launch.cluster_file.contents import ModelEntry
from tokenloom.launch.commands import as_flags
from tokenloom.launch.fleet.allotment import HOST, Need, allot
from tokenloom.launch.fleet.site import ModelPlan, Plan, Room, WorkerPlan
from tokenloom.launch.roles import with_roles
from tokenloom.protocol.survey import Sizes, Survey
from tokenloom.runtime.hardware import MOST_HOST_CACHE_BYTES, format_size

_PROCESS_BYTES = 192 << 20  # of a worker and its tokenizer, beside llama.cpp's buffers
_HOST_CACHES_SHARE = 0.25
_LEAST_GPU_SHARE = 0.001


def plan_memory(
    entries: Mapping[str, ModelEntry],
    surveys: Mapping[str, Survey | str | None],
    capacity: Room,
    threads: int,
) -> Plan:
    """Divides the memory among the models that have been surveyed.

    Each model may use all the `threads`, because most are idle at any one time.
    """
    known = {name: each for name, each in surveys.items() if isinstance(each, Survey)}
    workers = sum(len(each.devices) for each in known.values() if each.task == "generate")
    cache = min(capacity[HOST] * _HOST_CACHES_SHARE / max(workers, 1), MOST_HOST_CACHE_BYTES)
    needs = {name: _need(entries[name], each, cache) for name, each in known.items()}
    rooms, too_large = allot(needs, capacity)
    models = {}
    for name, survey in surveys.items():
        if not isinstance(survey, Survey):
            models[name] = ModelPlan(problem=survey or "")
        elif name in too_large:
            needed, left = map(format_size, too_large[name])
            problem = (
                f"not enough memory: it needs {needed}, and {left} is left beside the models that "
                'are always loaded; use fewer workers or a smaller model, or load = "on-demand"'
            )
            models[name] = ModelPlan(problem=problem, task=survey.task)
        else:
            plans = _worker_plans(entries[name], survey, needs[name], rooms[name], cache, threads)
            is_spilled = any(rooms[name][p] < size - 1 for p, size in needs[name].least.items())
            models[name] = ModelPlan(
                plans, "", survey.task, survey.takes_images, is_spilled, survey.path
            )
    return Plan(capacity, models)


def _need(entry: ModelEntry, survey: Survey, cache: float) -> Need:
    given, default = _host_caches(entry, survey, cache)

    def room(sizes: Sizes, cache_bytes: float) -> Room:
        parts = Counter[str]()
        for names in survey.devices:
            whole = max(sum(survey.gpu_memory[name][1] for name in names), 1)
            own = {name: sizes.gpus * survey.gpu_memory[name][1] / whole for name in names}
            parts.update({HOST: sizes.host + _PROCESS_BYTES + cache_bytes, **own})
        return parts

    least, wanted = room(survey.least, given), room(survey.wanted, given + default)
    return Need(least, wanted, entry.rule.is_on_demand, survey.task == "generate")


def _host_caches(entry: ModelEntry, survey: Survey, cache: float) -> tuple[float, float]:
    """Returns a worker's host cache as its settings give it, and as it is if they do not."""
    config = entry.worker
    if survey.task != "generate" or not config.prefix_cache:
        return 0, 0
    return (0, cache) if config.kv_host_mb is None else (config.kv_host_mb << 20, 0)


def _worker_plans(
    entry: ModelEntry, survey: Survey, need: Need, room: Room, cache: float, threads: int
) -> tuple[WorkerPlan, ...]:
    count, sharers = len(survey.devices), Counter(n for names in survey.devices for n in names)
    given, default = _host_caches(entry, survey, cache)
    extra = max(need.wanted[HOST] - need.least[HOST], 1)
    host_cache = given + default * min((room[HOST] - need.least[HOST]) / extra, 1)
    host_mb = int(room[HOST] / count - _PROCESS_BYTES - host_cache) >> 20
    plans = []
    shared = replace(entry.worker, threads=entry.worker.threads or max(1, threads // count))
    configs = with_roles([shared] * count, entry.keys.prefill_workers)
    for names, config in zip(survey.devices, configs, strict=True):
        if names and not (config.tensor_split or config.split_mode == "none"):
            config = replace(config, device=",".join(names), main_gpu=0)
        identity = repr((survey.path, survey.stamps, config))
        own = {name: room[name] / sharers[name] for name in names}
        if names and min(own.values()) < 1 and config.gpu_layers is None:
            config = replace(config, gpu_layers=0)
        shares = (size / max(survey.gpu_memory[name][1], 1) for name, size in own.items())
        config = replace(
            config,
            kv_host_mb=int(host_cache) >> 20,
            host_memory_mb=config.host_memory_mb or host_mb + 1,
            gpu_share=max(min([config.gpu_share, *shares]), _LEAST_GPU_SHARE),
        )
        arguments = f"--drain-seconds={entry.keys.drain_seconds}", *as_flags(config)
        whole = {HOST: room[HOST] / count, **own}
        plans.append(WorkerPlan((*arguments, "--", survey.path), whole, identity))
    return tuple(plans)
