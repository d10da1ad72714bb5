"""Checking an answer against the shape that its request asked for."""

from __future__ import annotations

from functools import lru_cache

import jsonschema_rs
import msgspec

from ..schemas.dialects.base import Contract, Reading
from ..schemas.fingerprint import Json


def violation(contract: Contract, reading: Reading) -> str:
    """What is wrong, if anything. It goes to audit, so it quotes nothing of the answer."""
    for name, arguments in reading.calls.values():
        if contract.tools and name not in contract.tools:
            return "The model called a tool that was not offered"
        # Some servers give no arguments at all to a function that takes none.
        if problem := _problem(arguments or "{}", contract.tools.get(name)):
            return f"The arguments of a tool call {problem}"
    if contract.json and not reading.calls and not reading.other_calls:
        for text in reading.texts.values() or [""]:
            if problem := _problem(text, contract.schema):
                return f"The contents of the answer {problem}"
    return ""


def _problem(text: str, schema: Json | None) -> str:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return "are not JSON"
    if schema and (validator := _validator(msgspec.json.encode(schema))):
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return f"break the schema at /{'/'.join(map(str, error.schema_path))}"
        except ValueError:
            return "are nested too deeply to check"
    return ""


def _no_fetching(uri: str) -> None:
    raise ValueError("A schema may not refer to another document")


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> jsonschema_rs.Validator | None:
    try:
        return jsonschema_rs.validator_for(
            msgspec.json.decode(schema), validate_formats=False, retriever=_no_fetching
        )
    except (ValueError, jsonschema_rs.ReferencingError):
        return None  # The provider accepted a schema that we cannot read, which is no violation.
