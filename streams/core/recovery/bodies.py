"""Finding the large bodies that rows name by their offsets, and nothing else in their place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ....schemas.errors import Refusal
from ....schemas.events import wire
from ....schemas.events.records import Record
from ....schemas.planning.planner import Planner
from ..flights.flight import body_check
from ..state.rows import FlightEntry, RowData, WaiterEntry

Records = Mapping[int, Record | None]  # By offset. None stands for one that Kafka lacks.


def body_of(planner: Planner, entry: FlightEntry, row: RowData, records: Records) -> bytes | None:
    """The flight's own body, or None if it is lost."""
    if entry.body is not None:
        return entry.body
    if (event := _event_in(records.get(entry.first))) is None:
        return None
    request_id, caller, options, body, _, _ = event
    if options != row.options[entry.options]:
        return None
    if entry.check:
        return body if body_check(body) == entry.check else None
    # Release 0.1 wrote no check, but its first waiter or its key names the request.
    if firsts := [(each.caller, each.id) for each in entry.callers if each.offset == entry.first]:
        return body if (caller, request_id) in firsts else None
    try:
        return body if planner.plan(options, body).key(caller, request_id) == entry.key else None
    except Refusal:
        return None


def stand_ins(planner: Planner, rows: Iterable[RowData], records: Records) -> list[int]:
    """The offsets of those who wait for a flight whose body is lost. They may have it too."""
    return [
        waiter.offset
        for row in rows
        for entry in row.flights.values()
        if body_of(planner, entry, row, records) is None
        for waiter in entry.callers
    ]


def is_still_there(waiter: WaiterEntry, row: RowData, records: Records) -> bool:
    event = _event_in(records.get(waiter.offset))
    own = waiter.id, waiter.caller, row.options[waiter.options]
    return event is not None and event[:3] == own


def _event_in(record: Record | None) -> wire.Event | None:
    try:
        return wire.read_event(record.value or b"") if record else None
    except Refusal:
        return None
