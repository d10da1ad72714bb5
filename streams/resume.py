"""Rebuilding a partition's unfinished work from the table's rows."""

from __future__ import annotations

from collections.abc import Mapping

from ..schemas import wire
from ..schemas.audit import Outcome
from ..schemas.errors import Refusal
from ..schemas.plan import Plan
from ..schemas.records import Record
from .flight import KEEPER, Flight, Waiter
from .journal import FlightEntry, RowData, held_record
from .lanes import COLD
from .partition import Partition

Records = Mapping[int, Record | None]


def resume(
    partition: Partition, rows: Mapping[bytes, RowData], records: Records, now: float
) -> None:
    """`records` has what the rows name by offset. Recent `results` must have been loaded."""
    entries = [(entry, row) for row in rows.values() for entry in row.flights.values()]
    for entry, row in sorted(entries, key=lambda pair: pair[0].first):
        try:
            _resume_flight(partition, entry, row, records, now)
        except Refusal as refusal:  # The settings have changed since it was accepted.
            _fail(partition, entry, refusal, now)
    # A former owner may have journalled the same offset twice.
    parked = {
        offset: each.lane for row in rows.values() for each in row.parked for offset in each.offsets
    }
    for offset in sorted(parked):
        partition.backlog.park(parked[offset], offset)
    partition.journal.replace(rows)

    launch_resumed(partition, now)
    held = {entry.offset: entry for row in rows.values() for entry in row.held}
    for offset, entry in sorted(held.items()):
        record = (
            records.get(offset) if entry.value is None else held_record(entry, partition.number)
        )
        if record:
            partition.read(record, now)


def launch_resumed(partition: Partition, now: float) -> None:
    """Those that may have a long-lived answer wait until the partition is warm."""
    flights = partition.flights
    for flight in list(flights.by_key.values()):
        if not flight.done and (partition.warm or not flight.kept):
            flights.launch(flight, now)


def _resume_flight(
    partition: Partition, entry: FlightEntry, row: RowData, records: Records, now: float
) -> None:
    planner, flights = partition.world.planner, partition.flights
    plan = planner.plan(row.options[entry.options], _body(entry, records))
    key = entry.key
    if entry.shared and plan.key("", "") != key:
        # Under the new settings its waiters may not be asking the same, so each is read again.
        for each in entry.waiters:
            partition.backlog.park(COLD, each.offset)
        return
    waiters = [
        Waiter(
            *(each.offset, each.caller, each.id, each.deadline),
            planner.terms(row.options[each.options]),
            *(each.shape, each.trace),
        )
        for each in entry.waiters
    ]
    flight = flights.by_key.get(key)
    if flight and not entry.shared and flight.plan.fingerprint != plan.fingerprint:
        raise Refusal("idempotency_conflict", "This key was already used for another request")
    flight = flight or _create(partition, key, entry, plan)
    flight.acting |= entry.acting
    if flight.acting and flight.id != entry.id:
        # Two owners each had a flight for it, and neither can say that the other did not act.
        flight.id = next(partition.world.ids)
    flight.lease_until = max(flight.lease_until, entry.lease_until)
    flight.trace = flight.trace or waiters[0].trace
    for waiter in waiters:
        flights.join(flight, plan, waiter, now)


def _create(partition: Partition, key: str, entry: FlightEntry, plan: Plan) -> Flight:
    flight = partition.flights.create(key, entry.id, plan, entry.first, entry.began)
    if plan.is_ticket:
        partition.tickets.expect(flight)  # Its children were sent before its row was written.
    return flight


def _body(entry: FlightEntry, records: Records) -> bytes:
    if entry.body is not None:
        return entry.body
    if record := records.get(entry.first):
        return wire.read_event(record.value or b"")[3]
    raise Refusal("expired", "The request is no longer in Kafka")


def _fail(partition: Partition, entry: FlightEntry, refusal: Refusal, now: float) -> None:
    why = refusal.fault
    for each in entry.waiters:
        if each.caller != KEEPER:
            partition.post.reply(entry.tenant, each.caller, each.id, wire.tails(wire.failure(why)))
            outcome = Outcome(each.caller, each.id, why.status, each.offset)
            partition.audit.unanswered(entry.tenant, outcome, why, now)
