"""The JSON Schema that `carpool map` holds every answer to, and the columns that it gives."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, cast

import msgspec

from ...dispatch.contracts.schema_check import Check, flaw_in, problems
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.values import obj, objs
from ...schemas.errors import Refusal
from ...schemas.settings.environment import SetupError
from .formats.arrow import arrow

# A server that cannot enforce a schema often answers in a block of Markdown.
_FENCED = re.compile(r"\s*```(?:json)?\n(.*)```\s*", re.DOTALL)
_SCALARS = {
    "string": arrow.string(),
    "integer": arrow.int64(),
    "number": arrow.float64(),
    "boolean": arrow.bool_(),
}
_JSON_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
# A schema may refer to itself. Anything deeper than this is written as JSON text.
_MAX_DEPTH = 6


def read_schema(path: Path) -> Json:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not a JSON object in UTF-8: {error}") from None


class OutputSchema:
    def __init__(self, schema: Json) -> None:
        """Raises SetupError unless it is a valid schema of an object."""
        self.schema, self._encoded = schema, msgspec.json.encode(schema)
        fields = obj(self._resolved(schema).get("properties"))
        if not fields:
            raise SetupError(
                'The schema must describe an object, as in {"type": "object", "properties": '
                '{"topic": {"type": "string"}}}'
            )
        if flaw := flaw_in(self._encoded):
            raise SetupError(f"The schema is not valid JSON Schema: {flaw}")
        self.types = {name: self._type_of(each, depth=0) for name, each in fields.items()}

    def _problem(self, text: str) -> str | None:
        """Empty if there is none, and None if the text cannot be checked."""
        return ["", *problems([Check("The contents of the answer", text, self._encoded)])][-1]

    def fields_of(self, text: str) -> Json:
        """Raises Refusal unless the text fits the schema."""
        text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
        try:
            fields, problem = msgspec.json.decode(text, type=dict[str, Any]), self._problem(text)
        except (ValueError, RecursionError):
            raise Refusal("bad_answer", "The answer is not a JSON object") from None
        if problem != "":
            raise Refusal("bad_answer", problem or "The answer cannot be checked")
        return fields

    def _resolved(self, given: object) -> Json:
        schema = obj(given)
        if not (reference := str(schema.get("$ref", ""))).startswith("#/"):
            return schema
        target = self.schema
        for step in reference.split("/")[1:]:
            target = obj(target.get(step))
        return target

    def _type_of(self, given: object, *, depth: int) -> Any:
        """Arrow's type for the values of a schema. Where there is no one type, they are text."""
        schema = self._resolved(given)
        if depth > _MAX_DEPTH:
            return arrow.string()
        choices = [each for each in objs(schema.get("anyOf")) if each.get("type") != "null"]
        if len(choices) == 1:
            return self._type_of(choices[0], depth=depth + 1)
        allowed: list[object] = schema.get("enum", [])
        named = schema.get("type") or [_JSON_TYPES.get(type(each)) for each in allowed]
        kinds = set(cast(list[str | None], named if isinstance(named, list) else [named]))
        match list(kinds - {"null", None}):
            case ["array"]:
                return arrow.list_(self._type_of(schema.get("items"), depth=depth + 1))
            case ["object"] if fields := obj(schema.get("properties")):
                types = {name: self._type_of(own, depth=depth + 1) for name, own in fields.items()}
                return arrow.struct(types)
            case [str(kind)] if kind in _SCALARS:
                return _SCALARS[kind]
            case _:
                return arrow.string()
