"""A caller's type as a JSON schema, and an answer as a value of that type.

A pydantic model is known by its methods, so that the client does not depend on pydantic.
"""

from typing import Any, TypeVar

import msgspec

from tokenloom.protocol.errors import InvalidRequest, one_line

Value = TypeVar("Value")


def json_schema_of(kind: Any) -> dict[str, Any]:
    """Returns the schema of a pydantic model, or of any type that msgspec decodes."""
    try:
        is_pydantic = hasattr(kind, "model_json_schema")
        schema: dict[str, Any] = (
            kind.model_json_schema() if is_pydantic else msgspec.json.schema(kind)
        )
    except (TypeError, NameError, RuntimeError) as error:
        raise InvalidRequest(
            "schema must be a pydantic model, a msgspec struct or another type that msgspec "
            f"decodes; give a JSON schema as json_schema ({one_line(str(error))})"
        ) from None
    # Both would ignore other keys, and a model that may write them can do so for ever.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def parse_as(kind: type[Value], text: str) -> Value:
    """Decodes JSON as `kind`. If the value is not valid, the type's own library raises."""
    validate = getattr(kind, "model_validate_json", None)
    value: Value = validate(text) if validate else msgspec.json.decode(text, type=kind)
    return value
