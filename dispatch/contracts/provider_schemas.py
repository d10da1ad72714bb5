"""A caller's schema, rewritten so that a JSON Schema validator reads it as the provider does."""

from __future__ import annotations

from typing import cast

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.generation import SchemaRules
from ...schemas.dialects.values import obj

# These check nothing themselves, and references need them.
_STRUCTURE = frozenset({"$schema", "$id", "$anchor", "$defs", "definitions"})
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Each of these may refuse null, whatever `type` says.
_BEYOND_TYPE = ("$ref", "const", "anyOf", "oneOf", "allOf", "not")


def as_read(schema: Json, rules: SchemaRules, *, only_enforced: bool) -> Json:
    """`only_enforced` also leaves out each keyword that the provider is not known to enforce."""

    def rewrite(value: object) -> object:
        if isinstance(value, list):
            return [rewrite(each) for each in cast(list[object], value)]
        if isinstance(value, dict):
            return as_read(cast(Json, value), rules, only_enforced=only_enforced)
        return value

    read = dict(schema)
    if rules.one_of_is_any_of and "oneOf" in read:
        read["anyOf"] = read.pop("oneOf")
    if only_enforced:
        read = {k: v for k, v in read.items() if k in rules.enforced or k in _STRUCTURE}
        if "patternProperties" in schema:  # Without it, the names that it allows would be extra.
            read.pop("additionalProperties", None)
    for keyword, value in read.items():
        if keyword in _SCHEMAS_BY_NAME:
            read[keyword] = {name: rewrite(each) for name, each in obj(value).items()}
        elif keyword in _SCHEMAS:
            read[keyword] = rewrite(value)
    return _or_null(read) if schema.get("nullable") is True else read


def _or_null(schema: Json) -> Json:
    if any(keyword in schema for keyword in _BEYOND_TYPE):
        outer = {keyword: schema.pop(keyword) for keyword in _STRUCTURE if keyword in schema}
        return outer | {"anyOf": [schema, {"type": "null"}]}
    # In place where that will do, since a reference may point inside this schema.
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in schema:
            given = schema[keyword]
            allowed = cast(list[object], given) if isinstance(given, list) else [given]
            schema[keyword] = allowed if null in allowed else [*allowed, null]
    return schema
