"""How many of each model's workers a Ray cluster's CPUs and GPUs hold."""

from collections.abc import Sequence

from tokenloom import ray_workers
from tokenloom.launch.cluster_file.contents import ModelEntry
from tokenloom.launch.fleet.allotment import total
from tokenloom.launch.fleet.site import Room

CPU, GPU = "CPU", "GPU"  # as Ray names them
ROUNDING = 1e-6


def room_of(entry: ModelEntry) -> Room:
    """Returns what each of a model's workers asks of Ray."""
    keys = entry.keys
    _, cpus = ray_workers.confine(entry.worker, keys.cpus, keys.gpus)
    return {CPU: cpus, GPU: float(keys.gpus)} if keys.gpus else {CPU: cpus}


def count_workers(entries: Sequence[ModelEntry], nodes: Sequence[Room]) -> dict[str, int]:
    """Returns how many workers each model can have.

    Each model that is always loaded gets one, and then its others. Any one on-demand model may
    have what is left.
    """
    left, counts = total(nodes), dict.fromkeys((each.name for each in entries), 0)
    always = [each for each in entries if not each.rule.is_on_demand]
    on_demand = [each for each in entries if each.rule.is_on_demand]
    turns = [(each, 1) for each in always] + [(e, e.keys.workers) for e in always + on_demand]
    for entry, wanted in turns:
        room, held = room_of(entry), counts[entry.name]
        on_nodes = sum(_times(room, node) for node in nodes)
        counts[entry.name] = count = min(wanted, on_nodes, held + _times(room, left))
        if not entry.rule.is_on_demand:
            left.subtract({place: size * (count - held) for place, size in room.items()})
    return counts


def _times(room: Room, whole: Room) -> int:
    """Returns how often a worker's room goes into another."""
    return min(int(whole.get(place, 0) / size + ROUNDING) for place, size in room.items())


def lack_of_room(room: Room, nodes: Sequence[Room]) -> str:
    """Says why not even one worker fits, with the fix."""
    if not any(_times(room, node) for node in nodes):
        return f"no Ray node has {describe_room(room)}; add one, or lower its cpus or gpus"
    return (
        f"it needs {describe_room(room)}, and the models that are always loaded leave less of "
        'the Ray cluster; add a node, or give one of them fewer workers or load = "on-demand"'
    )


def describe_room(room: Room) -> str:
    """Returns a room in words."""
    return " and ".join(f"{size:g} {place}{'s' * (size != 1)}" for place, size in room.items())
