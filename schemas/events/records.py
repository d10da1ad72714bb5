"""Kafka records, and how a value that is too large for one travels in pieces."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Protocol

import msgspec

Headers = Sequence[tuple[str, bytes]]

# Leaves room for the key and the batch's header under Kafka's default limit of 1 MiB.
PIECE_BYTES = 950_000
PIECE = "carpool-piece"
FORWARDED = "carpool-forwarded"
CHILD_REPLY = "carpool-reply"
TRANSIENT = "carpool-transient"  # On a request whose caller also reads that topic.
COLUMN = b"column"  # Its value on a column, which is far more work than other records.


class Record(Protocol):
    partition: int
    offset: int
    timestamp: int  # Milliseconds.
    key: bytes | None
    value: bytes | None
    headers: Headers


class Made(msgspec.Struct, gc=False):
    """A record that was fetched, or rebuilt from pieces or from the journal."""

    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


def header(record: Record, name: str) -> bytes | None:
    for key, value in record.headers:
        if key == name:
            return value
    return None


def cut(value: bytes, headers: Headers) -> list[tuple[bytes, Headers]]:
    """The value in pieces that each fit in a record, with the headers that `Joiner` needs."""
    name = os.urandom(12).hex().encode()
    starts = range(0, len(value), PIECE_BYTES)
    return [
        (value[at : at + PIECE_BYTES], [*headers, (PIECE, b"%b %d %d" % (name, n, len(starts)))])
        for n, at in enumerate(starts)
    ]


def piece_of(record: Record) -> tuple[bytes, int, int] | None:
    """The value's name, this piece's index and the number of pieces."""
    if not (given := header(record, PIECE)):
        return None
    match given.split():
        case [name, index, count] if all(n.isdigit() and len(n) < 4 for n in (index, count)):
            return name, int(index), int(count)
        case _:
            return None


class Joiner:
    """Passes whole records through, and gives back a cut one at its last piece."""

    # A writer that died leaves pieces behind for ever.
    _MAX_OPEN = 64

    def __init__(self) -> None:
        self._open: dict[bytes, dict[int, bytes]] = {}

    def add(self, record: Record) -> Record | None:
        piece = piece_of(record) if record.headers else None
        if piece is None:
            return record
        name, index, count = piece
        pieces = self._open.setdefault(name, {})
        pieces[index] = record.value or b""
        if len(self._open) > self._MAX_OPEN:
            del self._open[next(iter(self._open))]
        if any(n not in pieces for n in range(count)):
            return None
        self._open.pop(name, None)
        value = b"".join(pieces[n] for n in range(count))
        headers = [pair for pair in record.headers if pair[0] != PIECE]
        return Made(
            partition=record.partition,
            offset=record.offset,
            timestamp=record.timestamp,
            key=record.key,
            value=value,
            headers=headers,
        )
