"""Seeded JSON schemas whose documents are all short, so that even a random model ends them."""

import random

_KEYS = ["name", "age", "größe", "tags", "ok", "a b", 'q"uote', "nested", "id"]


def random_schema(seed):
    rng = random.Random(seed)
    schema = _schema(rng, depth=3)
    if rng.random() < 0.2:
        pair = {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 2, "maxItems": 2}
        return {"$defs": {"item": schema}, **pair}
    return schema


def _schema(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return _scalar(rng)
    match rng.choice(["object", "object", "array", "tuple", "anyOf"]):
        case "object":
            keys = rng.sample(_KEYS, rng.randint(1, 3))
            return {
                "type": "object",
                "properties": {key: _schema(rng, depth - 1) for key in keys},
                "required": keys[: rng.randint(1, len(keys))],
                "additionalProperties": False,
            }
        case "array":
            least = rng.randint(0, 2)
            items = _schema(rng, depth - 1)
            return {"type": "array", "items": items, "minItems": least, "maxItems": least + 1}
        case "tuple":
            items = [_schema(rng, depth - 1) for _ in range(2)]
            return {"type": "array", "prefixItems": items, "items": False, "minItems": 2}
    return {"anyOf": [_schema(rng, depth - 1) for _ in range(2)]}


def _scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 1000)},
            {"type": "integer", "exclusiveMinimum": 0, "maximum": 90, "multipleOf": 7},
            {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 6)},
            {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
            {"type": "string", "format": "ipv4"},
            {"type": ["boolean", "null"]},
            {"enum": rng.sample(["red", "grün", "🙂", 3, 2.5, None, [1]], 3)},
            {"const": {"version": low}},
        ]
    )
