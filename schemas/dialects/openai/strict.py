"""Asking for an answer that fits a schema, in strict mode wherever OpenAI would accept that."""

from __future__ import annotations

from ...bodies.fingerprint import Json
from ..values import obj, objs

# Strict mode refuses a schema with a keyword that it does not support.
_SUPPORTED = {
    *("type", "enum", "const", "properties", "required", "additionalProperties", "anyOf"),
    *("$ref", "$defs", "$schema", "items", "minItems", "maxItems", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "title", "description"),
}


class _NotStrict(Exception):
    pass


def response_format(schema: Json) -> Json:
    try:
        wanted = {"schema": _closed(schema), "strict": True}
    except _NotStrict:
        wanted = {"schema": schema}
    return {"type": "json_schema", "json_schema": {"name": "answer", **wanted}}


def _closed(schema: Json) -> Json:
    """The schema with no room for other fields. Strict mode also needs every field required."""
    is_typed = "type" in schema or "anyOf" in schema or schema.keys() == {"$ref"}
    if not is_typed or not _SUPPORTED.issuperset(schema):
        raise _NotStrict
    closed, kinds = dict(schema), schema.get("type", "")
    if "object" in kinds:
        names = obj(schema.get("properties")).keys()
        is_open = schema.get("additionalProperties", False) is not False
        if is_open or not names or names != set(schema.get("required", ())):
            raise _NotStrict
        closed["additionalProperties"] = False
    if "array" in kinds:
        closed["items"] = _closed(obj(schema.get("items")))
    for keyword in {"properties", "$defs"}.intersection(schema):
        closed[keyword] = {name: _closed(obj(own)) for name, own in obj(schema[keyword]).items()}
    if "anyOf" in schema:
        closed["anyOf"] = [_closed(each) for each in objs(schema["anyOf"])]
    return closed
