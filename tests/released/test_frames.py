"""Each release's frames mean today what they meant then, and today's only add to them."""

import enum
import json

import msgspec
import pytest

from tests.released import FOLDER, RELEASES
from tests.released.frames import assert_extends, by_name, wire_types

# Names in Python that have changed. None of them is on the wire.
RENAMED = {"ROLL_CALL": "LIVENESS_CHECK", "called_for": "liveness_checks", "salt": "namespace"}
FRAMES = [
    pytest.param(name, recorded, id=f"{release} {name}")
    for release in RELEASES
    for name, recorded in json.loads((FOLDER / release / "frames.json").read_text()).items()
]


@pytest.mark.parametrize(("name", "recorded"), FRAMES)
def test_a_released_frame(name, recorded):
    kind = wire_types()[name]
    if isinstance(kind, enum.EnumMeta):
        members = {member.name: member.value.hex() for member in kind}
        assert_extends(members, recorded["members"], RENAMED)
        return
    for form in recorded.values():
        frame = bytes.fromhex(form["hex"])
        message = msgspec.msgpack.decode(frame, type=kind)
        assert_extends(by_name(message), form["fields"], RENAMED)
        again = msgspec.msgpack.encode(message)
        assert_extends(msgspec.msgpack.decode(again), msgspec.msgpack.decode(frame), {})
        if name.startswith(("requests.", "outputs.", "control.")):  # their tails are upstream's
            assert again == frame
