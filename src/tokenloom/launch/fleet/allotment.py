"""Dividing memory among models. It is arithmetic alone.

The models that are always loaded keep their parts, and there is always room for any one of the
others. What is then left enlarges every cache by the same share of what it could use.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenloom.launch.fleet.site import Room

HOST = "host"

_Rooms = dict[str, dict[str, float]]


class Need(NamedTuple):
    """The room in which all of a model's workers are useful, and that which they could use."""

    least: Room
    wanted: Room
    is_on_demand: bool
    can_be_split: bool = True  # between a GPU and the host


class Allotment(NamedTuple):
    """The room of each model that fits. For each other, the host's that it needs and is left."""

    rooms: dict[str, dict[str, float]]
    too_large: dict[str, tuple[float, float]]


def allot(needs: Mapping[str, Need], capacity: Room) -> Allotment:
    """Gives each model its room. What a GPU cannot hold goes to the host."""
    rooms = {name: dict(need.least) for name, need in needs.items()}
    on_demand = {name for name, need in needs.items() if need.is_on_demand}
    for gpu in capacity.keys() - {HOST}:
        _spill(rooms, needs, gpu, capacity[gpu])
    too_large, left = {}, capacity[HOST]
    for name in sorted(rooms, key=on_demand.__contains__):
        if rooms[name][HOST] > left:
            too_large[name] = rooms.pop(name)[HOST], left
        elif name not in on_demand:
            left -= rooms[name][HOST]
    for place, size in capacity.items():
        extras = {n: needs[n].wanted.get(place, 0) - needs[n].least.get(place, 0) for n in rooms}
        _enlarge(rooms, on_demand, place, size, extras)
    return Allotment(rooms, too_large)


def total(rooms: Iterable[Room]) -> Counter[str]:
    """Returns the sum of some rooms, place by place."""
    sums = Counter[str]()
    for room in rooms:
        sums.update(room)
    return sums


def _spill(rooms: _Rooms, needs: Mapping[str, Need], gpu: str, size: float) -> None:
    """Gives a GPU to the models that cannot be split, then to those that are always loaded."""
    users = sorted((n for n in rooms if gpu in rooms[n]), key=lambda n: needs[n].is_on_demand)
    kept, left, largest = {}, size, 0.0
    for name in (name for name in users if not needs[name].can_be_split):
        kept[name] = rooms[name][gpu] * (rooms[name][gpu] <= left)
        left -= 0 if needs[name].is_on_demand else kept[name]
        largest = max(largest, kept[name] * needs[name].is_on_demand)
    always = [name for name in users if name not in kept and not needs[name].is_on_demand]
    share = min(1, (left - largest) / max(sum(rooms[name][gpu] for name in always), 1))
    kept |= {name: rooms[name][gpu] * share for name in always}
    left = max(left - sum(kept[name] for name in always), 0)
    for name in users:
        part = kept.get(name, min(rooms[name][gpu], left))
        rooms[name][HOST] += rooms[name][gpu] - part
        rooms[name][gpu] = part


def _enlarge(
    rooms: _Rooms,
    on_demand: set[str],
    place: str,
    size: float,
    extras: Mapping[str, float],
) -> None:
    users = [name for name in rooms if place in rooms[name]]
    together = [users]
    if sum(rooms[name][place] for name in users) > size:  # so the others take turns
        always = [name for name in users if name not in on_demand]
        together = [[*always, name] for name in users if name in on_demand]
    share = 1.0
    for names in together:
        spare = size - sum(rooms[name][place] for name in names)
        share = min(share, max(spare, 0) / max(sum(extras[name] for name in names), 1))
    for name in users:
        rooms[name][place] += share * extras[name]
