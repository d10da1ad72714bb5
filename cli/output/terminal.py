"""Showing records to people, and to programs."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from ...schemas.events.wire import encode
from ...workflows.text import printable


def clock(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().isoformat(" ", "milliseconds")


def dollars(usd: float) -> str:
    if usd < 0:  # A saving can be a loss, as when a cache was written and never read.
        return f"-{dollars(-usd)}"
    return f"${usd:,.2f}" if usd >= 1 else f"${usd:.4f}"


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Nothing is cut to fit, since a shortened id cannot be looked up."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    for line in table_lines(rows):
        print(indent + line)
    sys.stdout.flush()


def print_json(values: Iterable[object]) -> None:
    print_bytes(b"".join(encode(value) + b"\n" for value in values))


def print_bytes(data: bytes) -> None:
    rest = memoryview(data)
    while rest:  # With PYTHONUNBUFFERED, a write may take only a part.
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    """For what is not the command's output."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr, flush=True)
