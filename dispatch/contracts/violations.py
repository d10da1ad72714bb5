"""Checking an answer against the shape that its request asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import NOT_JSON, read_json, well_formed
from ...schemas.dialects.generation import Contract, Reading
from .checkers import Checkers
from .provider_schemas import as_read
from .schema_check import Check, problems
from .schema_cost import weight

# A schema's weight times its text's length. Up to this, a check takes milliseconds at worst.
_MAX_COST_ON_THE_LOOP = 500_000
# Compiling a schema costs about as much as checking a text of this length.
_COMPILING = 200
# More than this would not fit in a checker's memory once it is parsed.
_MAX_CHECKED_BYTES = 8 * 2**20
_skim = msgspec.json.Decoder(msgspec.Raw).decode


class _Part(NamedTuple):
    """A text that should be JSON."""

    subject: str  # What it is, to begin a sentence.
    text: str
    schema: Json | None
    promised: bool


async def violation(
    contract: Contract, reading: Reading, checkers: Checkers, tenant: str
) -> str | None:
    """The promise that the answer breaks, or "" if it is all that was asked for.

    None if it could not be checked, or breaks only what the provider never promised.
    It goes to audit, so it quotes nothing of the answer.
    """
    parts = list(_parts(contract, reading))

    def as_the_provider_reads(part: _Part, *, only_enforced: bool) -> _Part:
        schema = part.schema and as_read(part.schema, contract.rules, only_enforced=only_enforced)
        return part._replace(schema=schema)

    # Most answers fit the schema as it was written, which saves rewriting it.
    problem = await _problem(parts, checkers, tenant)
    if problem:
        read = [as_the_provider_reads(part, only_enforced=False) for part in parts]
        if read != parts:
            problem = await _problem(read, checkers, tenant)
        promised = [
            as_the_provider_reads(part, only_enforced=True) for part in parts if part.promised
        ]
        if problem and promised != read:
            problem = await _problem(promised, checkers, tenant) or None
    if contract.tools and any(name not in contract.tools for name, _ in reading.calls.values()):
        return problem or None  # It may be one of the provider's own, such as a computer's click.
    return problem


async def _problem(parts: list[_Part], checkers: Checkers, tenant: str) -> str | None:
    """What is wrong, or "" if nothing is. None if it could not be checked."""
    checks: list[Check] = []
    cost = size = 0
    for subject, text, schema, _ in parts:
        try:
            _skim(text)
        except (msgspec.DecodeError, RecursionError):
            return None if _callers_may_read(text) else f"{subject} are not JSON"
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


def _callers_may_read(text: str) -> bool:
    """For text that the validator cannot take, such as JSON with NaN or half an emoji."""
    if len(text) > _MAX_CHECKED_BYTES:
        return True
    try:
        read_json(text.encode())
    except NOT_JSON:
        return False
    return True


def _parts(contract: Contract, reading: Reading) -> Iterator[_Part]:
    for name, arguments in reading.calls.values():
        yield _Part(
            subject="The arguments of a tool call",
            # Some servers give no arguments at all to a function that takes none.
            text=well_formed(arguments) or "{}",
            schema=contract.tools.get(name),
            promised=name in contract.strict_tools,
        )
    if contract.json and not reading.calls and not reading.other_calls:
        for text in reading.texts.values():
            yield _Part(
                subject="The contents of the answer",
                text=well_formed(text),
                schema=contract.schema,
                promised=contract.strict,
            )
