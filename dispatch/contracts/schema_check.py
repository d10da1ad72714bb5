"""Checking JSON against a schema. As a program, it does so within limits for `checkers.py`."""

from __future__ import annotations

import resource
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import jsonschema_rs
import msgspec

# The program reads lists of checks, each after its length. For each list it writes lines of JSON:
# ever more exact accounts of the first problem, if there is one, and then "". An account
# of null takes the others back: the check could not be made.
LENGTH = struct.Struct("!I")
_CPU_S = 1
_MEMORY_BYTES = 192 * 2**20
# At its own limit the library calls a pattern unmatched, so the limit on time must come first.
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**31)
_GAVE_UP = ("BacktrackLimitExceeded", "RegexEngineFailure")
_UNREADABLE = (ValueError, jsonschema_rs.ReferencingError)


class Check(msgspec.Struct, array_like=True):
    subject: str  # What the text is, to begin a sentence.
    text: str
    schema: bytes


def problems(checks: list[Check]) -> Iterator[str | None]:
    """Nothing if all pass. Finding where one fails can cost far more than finding that it does.

    The last account counts. Raises ValueError or RecursionError if a text cannot be checked.
    """
    for check in checks:
        validator, value = _validator(check.schema), msgspec.json.decode(check.text)
        if validator is None:
            yield None
            return
        if not validator.is_valid(value):
            yield f"{check.subject} break the schema"
            try:
                validator.validate(value)
            except jsonschema_rs.ValidationError as error:
                path = "/".join(map(str, error.schema_path))
                gave_up = type(error.kind).__name__ in _GAVE_UP
                yield None if gave_up else f"{check.subject} break the schema at /{path[:500]}"
            return


def _no_fetching(uri: str) -> None:
    raise ValueError("A schema may not refer to another document")


def _compiled(schema: bytes) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(
        msgspec.json.decode(schema),
        validate_formats=False,
        retriever=_no_fetching,
        pattern_options=_PATTERNS,
    )


def flaw_in(schema: bytes) -> str | None:
    """Why nothing can be checked against this schema, if so."""
    try:
        _compiled(schema)
    except jsonschema_rs.ValidationError as error:
        place = "/".join(map(str, error.instance_path))
        return f"at /{place}, {error.message}" if place else error.message
    except _UNREADABLE as error:
        return str(error)
    return None


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> jsonschema_rs.Validator | None:
    try:
        return _compiled(schema)
    except _UNREADABLE:
        return None  # The provider accepted a schema that we cannot read, which is no violation.


def _serve() -> None:
    """Any failure ends the process, which tells the worker that the check did not finish."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    source, sink = sys.stdin.buffer, sys.stdout.buffer

    def say(problem: str | None) -> None:
        sink.write(msgspec.json.encode(problem) + b"\n")
        sink.flush()

    while head := source.read(LENGTH.size):
        checks = msgspec.msgpack.decode(source.read(LENGTH.unpack(head)[0]), type=list[Check])
        # The signal kills, even inside the validator or after the worker has died. It counts
        # processor time, so a busy machine does not change what can be checked.
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)
        for problem in problems(checks):
            say(problem)
        signal.setitimer(signal.ITIMER_PROF, 0)
        say("")


if __name__ == "__main__":
    _serve()
