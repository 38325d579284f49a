"""What `tokenloom doctor --config` finds: the file's tenants, and the plan for the memory."""

import time
from contextlib import closing

from tokenloom.launch.cluster_file.contents import ClusterFile, ModelEntry
from tokenloom.launch.doctor import Finding
from tokenloom.launch.file_supervisor import check_servable
from tokenloom.launch.fleet.allotment import HOST, total
from tokenloom.launch.fleet.machine import Machine
from tokenloom.launch.fleet.site import ModelPlan, Plan, Room
from tokenloom.launch.supervisor import POLL_SECONDS
from tokenloom.protocol.rules import TenantRule
from tokenloom.runtime.hardware import format_size


def check_file(file: ClusterFile) -> list[Finding]:
    """Reports what `serve` would do with a file, by its own calculation. Raises `StartupError`."""
    check_servable(file)
    with closing(Machine()) as machine:
        plan = machine.plan(file)
        while machine.is_looking:
            time.sleep(POLL_SECONDS)
            plan = machine.plan(file)
    return [
        Finding("file", f"{file.path} is valid"),
        *(Finding("tenant", _tenant(name, rule)) for name, rule in file.rules.tenants.items()),
        *(_model(entry, plan.models[name]) for name, entry in file.models.items()),
        Finding("memory", _memory(file, plan)),
    ]


def _tenant(name: str, rule: TenantRule) -> str:
    facts = [f"API keys {len(rule.keys)}", f"client keys {len(rule.client_keys)}"]
    facts += [f"weight {rule.weight:g}"]
    facts += [f"{rule.tokens_per_minute:,} tokens a minute"] if rule.tokens_per_minute else []
    facts += [f"{rule.max_open_requests:,} open requests"] if rule.max_open_requests else []
    facts += [] if rule.models is None else [f"only {' and '.join(rule.models) or 'no model'}"]
    facts += ["an operator"] * rule.operator + ["shares the cache"] * rule.share_cache
    return f"{name}: {', '.join(facts)}"


def _model(entry: ModelEntry, plan: ModelPlan) -> Finding:
    if plan.problem:
        reason, _, fix = plan.problem.partition("; ")
        fix = fix or f"correct [models.{entry.name}]"
        return Finding("model", f"{entry.name} cannot load: {reason}", fix)
    when = "on demand" if entry.rule.is_on_demand else "always loaded"
    workers = "1 worker" if len(plan.workers) == 1 else f"{len(plan.workers)} workers"
    room = total([each.room for each in plan.workers])
    spill = "\nthe GPUs have too little room for it, and the CPU's part will slow it"
    text = f"{entry.name}: {when}, {workers}, with {_sizes(room)}{spill * plan.is_spilled}"
    return Finding("model", text)


def _memory(file: ClusterFile, plan: Plan) -> str:
    rooms = {name: total([w.room for w in each.workers]) for name, each in plan.models.items()}
    on_demand = [n for n, each in file.models.items() if each.rule.is_on_demand and rooms[n]]
    always = total([room for name, room in rooms.items() if name not in on_demand])
    lines = [f"there is {_sizes(plan.capacity)}"]
    lines += [f"the models that are always loaded take {_sizes(always)}"] if always else []
    if any(size > plan.capacity[place] + 1 for place, size in total([*rooms.values()]).items()):
        lines.append(f"{', '.join(on_demand)} do not all fit at once, and so take turns")
    else:
        lines.append("every model that can load fits at once")
    return "\n".join(lines)


def _sizes(room: Room) -> str:
    return ", ".join(
        f"{format_size(size)} {'of host memory' if place == HOST else f'on {place}'}"
        for place, size in room.items()
    )
