"""The stored form of the table's rows."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from ....schemas.events.records import Made, Record
from ....schemas.settings.environment import SetupError
from ....schemas.stored.discounts import BatchEntry

# Larger bodies and records are named by their offset in `requests`.
INLINE_BYTES = 4096
# A ticket's keeper is stored as a waiter with this caller, which no request can have.
KEEPER = ""


class WaiterEntry(msgspec.Struct, array_like=True, gc=False):
    offset: int
    caller: str
    id: str
    deadline: float
    options: int  # Index into the row's `options`.
    shape: str
    trace: str
    sent_at: float = 0  # Its record's timestamp. Earlier releases left it out.


class FlightEntry(msgspec.Struct, omit_defaults=True, kw_only=True):
    key: str
    id: str
    tenant: str
    first: int  # The offset of the request that began it.
    began: float
    options: int
    waiters: list[WaiterEntry]
    body: bytes | None = None
    shared: bool = False  # Its key is its fingerprint.
    may_have_acted: bool = msgspec.field(default=False, name="acting")
    lease_until: float = 0  # A former owner is finishing its attempt.
    # Rows of release 0.1 lack the rest.
    sent_at: float = 0  # The timestamp of the request that began it.
    check: str = ""  # In place of a large body: tells it from others that come to be at `first`.
    child_id: str = ""  # For a ticket.
    fingerprint: str = ""  # For a ticket: the one that it had when its children were sent.

    @property
    def callers(self) -> list[WaiterEntry]:
        return [each for each in self.waiters if each.caller != KEEPER]


class HeldEntry(msgspec.Struct, array_like=True):
    """A record of `requests`. Without a value, it must be fetched by its offset."""

    offset: int
    timestamp: int = 0
    key: bytes | None = None
    value: bytes | None = None
    headers: list[tuple[str, Any]] = []  # A header's value may be null.

    @classmethod
    def of(cls, record: Record) -> HeldEntry:
        return cls(
            offset=record.offset,
            timestamp=record.timestamp,
            key=record.key,
            value=record.value if len(record.value or b"") <= INLINE_BYTES else None,
            headers=list(record.headers),
        )

    def record(self, partition: int) -> Record:
        return Made(
            partition=partition,
            offset=self.offset,
            timestamp=self.timestamp,
            key=self.key,
            value=self.value,
            headers=self.headers,
        )


class ParkedEntry(msgspec.Struct, array_like=True):
    lane: tuple[str, str, str, int]  # See `lanes.stored_form`.
    offsets: list[int]


class RowData(msgspec.Struct, omit_defaults=True):
    v: Literal[1]
    options: list[bytes] = []
    flights: dict[str, FlightEntry] = {}
    held: list[HeldEntry] = []
    parked: list[ParkedEntry] = []
    batches: list[BatchEntry] = []

    def option_index(self, options: bytes) -> int:
        # Neighbours mostly have the same options, so a short look back is enough.
        for back, known in enumerate(self.options[:-5:-1], 1):
            if known == options:
                return len(self.options) - back
        self.options.append(options)
        return len(self.options) - 1

    def named_offsets(self) -> list[int]:
        """The records that must be read from `requests` to resume."""
        bodies = [each.first for each in self.flights.values() if each.body is None]
        return bodies + [each.offset for each in self.held if each.value is None]


_decode_row = msgspec.msgpack.Decoder(RowData).decode
write_row = msgspec.msgpack.Encoder().encode


def read_row(value: bytes) -> RowData:
    """Raises SetupError."""
    try:
        return _decode_row(value)
    except msgspec.DecodeError as error:
        raise SetupError(f"The table holds a row from a newer Carpool: {error}") from None
