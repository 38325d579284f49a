"""Dividing memory among models."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.launch.fleet.allotment import HOST, Need, allot, total


def need(least, wanted, is_on_demand=False):
    return Need({HOST: least}, {HOST: wanted}, is_on_demand)


def host_rooms(needs, size):
    return {name: room[HOST] for name, room in allot(needs, {HOST: size}).rooms.items()}


def test_caches_grow_alike_and_leave_room_for_all_or_else_for_any_one():
    needs = {"a": need(10, 30), "b": need(20, 40, True), "c": need(40, 60, True)}
    assert host_rooms(needs, 1000) == {"a": 30, "b": 40, "c": 60}
    assert host_rooms(needs, 100) == {"a": 20, "b": 30, "c": 50}
    assert host_rooms(needs, 60) == {"a": 15, "b": 25, "c": 45}


def test_a_model_that_can_never_fit_is_left_out():
    needs = {"large": need(95, 95, True), "a": need(10, 10), "b": need(20, 20, True)}
    rooms, too_large = allot(needs, {HOST: 100})
    assert (rooms.keys(), too_large) == ({"a", "b"}, {"large": (95, 90)})


def test_what_a_gpu_cannot_hold_goes_to_the_host():
    room = {HOST: 1, "gpu": 30}
    rooms, _ = allot(dict.fromkeys("ab", Need(room, room, False)), {HOST: 100, "gpu": 40})
    assert rooms["a"] == rooms["b"] == pytest.approx({HOST: 11, "gpu": 20})


def test_a_gpu_goes_to_embedders_then_to_models_that_are_always_loaded():
    def on_gpu(size, is_on_demand, can_be_split=True):
        return Need(*[{HOST: 1, "gpu": size}] * 2, is_on_demand, can_be_split)

    needs = {"rare": on_gpu(30, True), "chat": on_gpu(20, False), "embed": on_gpu(10, False, False)}
    rooms, _ = allot(needs | {"huge": on_gpu(35, True, False)}, {HOST: 100, "gpu": 40})
    assert [room["gpu"] for room in rooms.values()] == [10, 20, 10, 0]


SIZES = st.tuples(*[st.integers(1, 100)] * 4, st.booleans(), st.booleans())


@given(st.lists(SIZES, max_size=6), st.integers(1, 400), st.integers(1, 400))
def test_any_one_model_fits_beside_those_that_are_always_loaded(sizes, host, gpu):
    needs = {
        str(n): Need({HOST: a, "gpu": b}, {HOST: a + c, "gpu": b + d}, *kind)
        for n, (a, b, c, d, *kind) in enumerate(sizes)
    }
    rooms, too_large = allot(needs, {HOST: host, "gpu": gpu})
    assert sorted([*rooms, *too_large]) == sorted(needs)
    for name, room in rooms.items():
        taken = total(r for n, r in rooms.items() if n == name or not needs[n].is_on_demand)
        assert taken[HOST] <= host + 1e-6
        assert taken["gpu"] <= gpu + 1e-6
        assert sum(room.values()) >= sum(needs[name].least.values()) - 1e-6
