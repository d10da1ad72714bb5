"""The reply to a column: binary, since only Carpool's own callers read it."""

from __future__ import annotations

from typing import Literal

import msgspec


class Cell(msgspec.Struct, array_like=True, gc=False):
    """How one input ended."""

    served: str
    packed: bytes
    tokens: int
    usd: float
    answered_at: float
    source: int  # Index into the reply's `sources`.


class ColumnReply(msgspec.Struct, gc=False, kw_only=True):
    """A column that fails as a whole, as when it expires, gets an ordinary reply instead."""

    v: Literal[1]
    id: str
    flight: str
    fingerprint: str  # Of its first input, under the worker's settings.
    cells: list[Cell]
    sources: list[Source]
    failures: dict[int, bytes]  # By index: the input's ordinary reply, in place of its cell.


class Source(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """What the vectors from one provider call have in common."""

    attempt: str
    route: str
    model: str  # As the provider reported it.
    provider_request_id: str


write_column_reply = msgspec.msgpack.Encoder().encode
read_column_reply = msgspec.msgpack.Decoder(ColumnReply).decode


def is_column_reply(value: bytes) -> bool:
    return not value.startswith(b"{")
