"""Proving that a schema is cheap to check. Whatever is not known to be cheap is taken as costly."""

from __future__ import annotations

from functools import lru_cache
from math import inf
from typing import cast

import msgspec

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.values import descend, obj

_MAX_SCHEMA_BYTES = 2**16
_MAX_WEIGHT = 2000
_MAX_DEPTH = 24

_DEFINITIONS = ("$defs", "definitions")
_ONE_SCHEMA = {"items", "additionalProperties", "additionalItems", "propertyNames", "not"}
_MANY_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_LISTS = {"enum", "required", "type", "const"}
# Each is one comparison, or no check at all.
_PLAIN = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "format", "$schema", "$comment"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("nullable", "discriminator", "propertyOrdering"),
}
# They change what a reference means.
_SCOPES = ("$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")


class _Costly(Exception):
    pass


def weight(schema: bytes) -> float:
    """The most checks that any one value of an answer can meet. Infinite if that is unknown."""
    return _weight(schema) if len(schema) <= _MAX_SCHEMA_BYTES else inf


@lru_cache(maxsize=256)
def _weight(schema: bytes) -> float:
    try:
        root = obj(msgspec.json.decode(schema))
        if any(name in node for node in descend(root) for name in _SCOPES):
            return inf
        return _Scale(root).weigh(root, depth=0)
    except (_Costly, RecursionError):
        return inf


class _Scale:
    """Counts a schema's parts as if each reference were written out, so a cycle is too deep."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._total = 0

    def weigh(self, schema: object, depth: int) -> int:
        self._add(1)
        if depth > _MAX_DEPTH or not isinstance(schema, dict | bool):
            raise _Costly
        for keyword, value in obj(cast(object, schema)).items():
            for part in self._parts(keyword, value):
                self.weigh(part, depth + 1)
        return self._total

    def _parts(self, keyword: str, value: object) -> list[object]:
        """The schemas that a keyword applies."""
        if keyword in _PLAIN or keyword in _DEFINITIONS:
            return []
        if keyword in _LISTS:
            self._add(len(msgspec.json.encode(value)) // 32)
            return []
        if keyword in _ONE_SCHEMA:
            return [value]
        if keyword in _MANY_SCHEMAS and isinstance(value, list):
            return cast(list[object], value)
        if keyword == "properties":
            return list(obj(value).values())
        if keyword == "$ref" and isinstance(value, str) and "%" not in value and "~" not in value:
            match value.split("/"):
                case ["#", place, name] if place in _DEFINITIONS:
                    return [obj(self._root.get(place)).get(name)]
                case _:
                    pass
        raise _Costly

    def _add(self, amount: int) -> None:
        self._total += amount
        if self._total > _MAX_WEIGHT:
            raise _Costly
