"""Seeded hostile frames: valid messages with a value, a length or some bytes changed."""

from msgspec import msgpack

_ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 255, 2**31, 2**63 - 1, -(2**63), 2**64 - 1),
    *(0.0, 1e-300, 1e300, float("nan"), float("inf"), "", "x" * 300, "\x1b[2J\n", b"\xff"),
    *([], [[]], [None], [-1], [2**40], ["x"], {}, {"x": 1}, {"1": 1e300}, msgpack.Ext(1, b"")),
]


def mutated(rng, message):
    payload = msgpack.encode(message)
    choice = rng.random()
    if choice < 0.65:
        return msgpack.encode(_with_odd_value(rng, msgpack.decode(payload)))
    if choice < 0.75:
        return payload[: rng.randrange(len(payload))]
    if choice < 0.8:
        return rng.choice(
            [rng.randbytes(rng.randrange(40)), b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff"]
        )
    damaged = bytearray(payload)
    for _ in range(rng.randint(1, 3)):
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
    return bytes(damaged)


def _with_odd_value(rng, value):
    if not value or not isinstance(value, list | dict) or rng.random() < 0.05:
        return rng.choice(_ODD_VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    sizes = [1 + len(value[key]) if isinstance(value[key], list | dict) else 1 for key in keys]
    (key,) = rng.choices(keys, sizes)
    value[key] = _with_odd_value(rng, value[key])
    return value
