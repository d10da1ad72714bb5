"""Checking an answer against the shape that its request asked for."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.generation import Contract, Reading
from .checkers import Checkers
from .schema_check import Check, problems
from .schema_cost import weight

# A schema's weight times its text's length. Up to this, a check takes milliseconds at worst.
_MAX_COST_ON_THE_LOOP = 500_000
# Compiling a schema costs about as much as checking a text of this length.
_COMPILING = 200
# More than this would not fit in a checker's memory once it is parsed.
_MAX_CHECKED_BYTES = 8 * 2**20
_skim = msgspec.json.Decoder(msgspec.Raw).decode


async def violation(
    contract: Contract, reading: Reading, checkers: Checkers, tenant: str
) -> str | None:
    """What is wrong, or "" if nothing is. None if it could not be checked.

    It goes to audit, so it quotes nothing of the answer.
    """
    if contract.tools and any(name not in contract.tools for name, _ in reading.calls.values()):
        return "The model called a tool that was not offered"
    checks: list[Check] = []
    cost = size = 0
    for subject, text, schema in _parts(contract, reading):
        try:
            _skim(text)
        except (msgspec.DecodeError, RecursionError):
            return f"{subject} are not JSON"
        if schema and size <= _MAX_CHECKED_BYTES:
            checks.append(check := Check(subject, text, schema=msgspec.json.encode(schema)))
            cost += weight(check.schema) * (_COMPILING + len(text))
            size += len(check.schema) + len(text)
    if size > _MAX_CHECKED_BYTES:
        return None
    if cost > _MAX_COST_ON_THE_LOOP:
        return await checkers.problem(tenant, checks)
    try:
        return ["", *problems(checks)][-1]
    except (ValueError, RecursionError):
        return None


def _parts(contract: Contract, reading: Reading) -> Iterator[tuple[str, str, Json | None]]:
    """Each text that must be JSON: what it is, the text, and its schema."""
    for name, arguments in reading.calls.values():
        # Some servers give no arguments at all to a function that takes none.
        yield "The arguments of a tool call", arguments or "{}", contract.tools.get(name)
    if contract.json and not reading.calls and not reading.other_calls:
        for text in reading.texts.values() or [""]:
            yield "The contents of the answer", text, contract.schema
