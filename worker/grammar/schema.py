"""How JSON is laid out under a schema."""

from typing import Any


def with_fixed_spacing(schema: Any) -> dict[str, Any]:
    """Returns `schema` with fixed JSON spacing, unless it has `x-guidance` options of its own.

    Free white space lets a model idle for ever, and keeps punctuation from being forced.
    """
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise ValueError("a JSON schema must be an object")
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {**schema, "x-guidance": schema.get("x-guidance") or spacing}
