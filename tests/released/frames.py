"""Golden frames: a value of each of our messages, made from its type, with every field distinct."""

import enum
import importlib
import itertools

import msgspec
from msgspec import inspect as types

# The modules that a release's manual gives as the wire's reference.
WIRE_MODULES = (
    *("client_wire", "control", "detokenizer_wire", "handshake", "model_info"),
    *("outputs", "reports", "requests", "status"),
)


def wire_types():
    """Every message, part of a message and enum on any socket, by module and name."""
    found = {}
    for name in WIRE_MODULES:
        module = importlib.import_module(f"tokenloom.protocol.{name}")
        for kind in vars(module).values():
            is_type = isinstance(kind, msgspec.StructMeta | enum.EnumMeta)
            if is_type and kind.__module__ == module.__name__ and kind.__name__[0] != "_":
                found[f"{name}.{kind.__name__}"] = kind
    return found


def make_frames():
    frames = {}
    for name, kind in wire_types().items():
        if isinstance(kind, enum.EnumMeta):
            frames[name] = {"members": {member.name: member.value.hex() for member in kind}}
            continue
        full = _example(types.type_info(kind), itertools.count(1))
        required = [field.name for field in msgspec.structs.fields(kind) if field.required]
        least = kind(**{field: getattr(full, field) for field in required})
        frames[name] = {
            form: {"hex": msgspec.msgpack.encode(value).hex(), "fields": by_name(value)}
            for form, value in (("full", full), ("least", least))
        }
    return frames


def by_name(value):
    """A message as JSON's values, with each struct as a map of its fields' names."""
    match value:
        case msgspec.Struct():
            return {field: by_name(getattr(value, field)) for field in value.__struct_fields__}
        case dict():
            return {str(key): by_name(item) for key, item in value.items()}
        case list() | tuple() | frozenset():
            return [by_name(item) for item in value]
        case bytes():
            return value.hex()
    return None if value is msgspec.UNSET else value


def assert_extends(new, old, renamed):
    """Arrays may have gained a tail and maps keys, but all that was there stands where it did."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_extends(new[renamed.get(key, key)], value, renamed)
    elif isinstance(old, list):
        for place, value in enumerate(old):
            assert_extends(new[place], value, renamed)
    else:
        assert new == old, f"{old!r} has become {new!r}"


def _example(kind, numbers):
    match kind:
        case types.StructType():
            return kind.cls(**{each.name: _example(each.type, numbers) for each in kind.fields})
        case types.UnionType():
            choices = [each for each in kind.types if not isinstance(each, types.NoneType)]
            return _example(choices[next(numbers) % len(choices)], numbers)
        case types.ListType():
            return [_example(kind.item_type, numbers)]
        case types.VarTupleType():
            return (_example(kind.item_type, numbers),)
        case types.FrozenSetType():
            return frozenset([_example(kind.item_type, numbers)])
        case types.TupleType():
            return tuple(_example(item, numbers) for item in kind.item_types)
        case types.DictType():
            return {_example(kind.key_type, numbers): _example(kind.value_type, numbers)}
        case types.LiteralType():
            return kind.values[-1]
        case types.BoolType():
            return next(numbers) % 2 == 0
        case types.IntType():
            return next(numbers)
        case types.FloatType():
            return next(numbers) + 0.5
        case types.BytesType():
            return b"b%d" % next(numbers)
    return f"s{next(numbers)}"
