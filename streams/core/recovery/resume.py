"""Rebuilding a partition from what Kafka holds: where to read on, and the unfinished work."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec

from ....schemas.errors import Fault, Refusal
from ....schemas.events import wire
from ....schemas.events.landmarks import Landmark
from ....schemas.events.records import CHILD_REPLY, Record, header
from ....schemas.planning.plan import Plan
from ....schemas.planning.planner import Planner
from ....schemas.stored.audit import DeadLetter, Outcome
from ..context import WorkerContext
from ..flights.flight import KEEPER, Flight, Waiter, body_check
from ..flights.table import UNKNOWN
from ..partition import FAILED, LOST, Partition
from ..state.bookmark import Bookmark, Commit
from ..state.journal import FlightEntry, Held, HeldEntry, RowData, WaiterEntry, held_record
from ..state.lanes import COLD

Records = Mapping[int, Record | None]


@dataclass(slots=True, kw_only=True)
class Stored:
    """What Kafka holds for one partition."""

    commit: Commit
    surviving: list[Landmark]  # Those of the commit's landmarks that `requests` still has.
    restart_at: int  # Where to read from if none of them will do.
    journal_end: int
    kept_end: int
    rows: Mapping[bytes, RowData]
    records: Records  # Those that `RowData.missing` and then `stand_ins` name.


def stand_ins(planner: Planner, rows: Iterable[RowData], records: Records) -> list[int]:
    """The offsets of those who wait for a flight whose body is lost. They may have it too."""
    return [
        waiter.offset
        for row in rows
        for entry in row.flights.values()
        if _body(planner, entry, row, records) is None
        for waiter in entry.waiters
    ]


def recover(world: WorkerContext, number: int, stored: Stored, now: float) -> Partition:
    """A cold partition with its work resumed. Recent `results` must have been loaded.

    It is not `owned` if a record raised meanwhile. The next try answers that one with an error.
    """
    partition = _positioned(world, number, stored, now)
    rows = stored.rows.values()
    entries = [(entry, row) for row in rows for entry in row.flights.values()]
    for entry, row in sorted(entries, key=lambda pair: pair[0].first):
        partition.attempt(entry.first, partial(_resume, partition, entry, row, stored.records), now)

    # A former owner may have journalled the same offset twice.
    parked = {offset: each.lane for row in rows for each in row.parked for offset in each.offsets}
    for offset in sorted(parked):
        if offset < partition.position:  # The rest will be read again, or are lost.
            partition.backlog.park(parked[offset], offset)
    partition.journal.replace(stored.rows)

    if stored.journal_end < Bookmark.of(stored.commit).journal_end:
        for flight in partition.flights.by_key.values():  # A later row may have said so.
            flight.acting |= flight.plan.changes_state and not flight.plan.is_ticket
    partition.launch_waiting(now)
    held = {(entry.offset, entry.timestamp): entry for row in rows for entry in row.held}
    for _, entry in sorted(held.items()):
        _resume_held(partition, entry, stored.records, now)
    return partition


def _positioned(world: WorkerContext, number: int, stored: Stored, now: float) -> Partition:
    """At the committed offset, or as far before it as Kafka's losses make necessary."""
    partition = Partition(world, number, stored.commit)
    lost_rows = stored.journal_end < partition.journal_end
    if stored.kept_end < partition.kept_end:
        world.warn("Kafka lost the end of results.kept", partition=number)
        partition.marks_since = now
    partition.journal_end, partition.kept_end = stored.journal_end, stored.kept_end
    partition.rewind(stored.surviving, stored.restart_at, now)
    if lost_rows:
        world.warn("Kafka lost the end of the journal; reading requests again", partition=number)
        covered = [
            each for each in partition.landmarks if (each.journal_end or 0) <= stored.journal_end
        ]
        partition.read_again_after(covered, stored.restart_at)
    return partition


def _resume(
    partition: Partition, entry: FlightEntry, row: RowData, records: Records, now: float
) -> None:
    offsets = {entry.first, *(each.offset for each in entry.waiters)}
    if any(map(partition.failures, offsets)):
        return _fail(partition, entry, row, entry.waiters, FAILED, now)
    if (body := _body(partition.world.planner, entry, row, records)) is None:
        return _resume_without_body(partition, entry, row, records, now)
    try:
        _resume_flight(partition, entry, row, body, now)
    except Refusal as refusal:  # The settings have changed since it was accepted.
        _fail(partition, entry, row, entry.waiters, refusal.fault, now)


def _resume_flight(
    partition: Partition, entry: FlightEntry, row: RowData, body: bytes, now: float
) -> None:
    planner, flights = partition.world.planner, partition.flights
    plan = planner.plan(row.options[entry.options], body)
    key = entry.key
    if entry.shared and plan.key("", "") != key:
        # Under the new settings its waiters may not be asking the same, so each is read again.
        return _read_again(partition, entry.waiters)
    waiters = [
        Waiter(
            offset=each.offset,
            caller=each.caller,
            id=each.id,
            deadline=each.deadline,
            resolved=planner.resolve_options(row.options[each.options]),
            shape=each.shape,
            trace=each.trace,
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
    flight.sent_at = entry.sent_at
    if plan.is_ticket:
        child_id = entry.child_id or str(entry.first)  # As release 0.1 named them.
        partition.tickets.expect(flight, child_id, entry.fingerprint).sent = True
    return flight


def _read_again(partition: Partition, waiters: list[WaiterEntry]) -> None:
    for each in waiters:
        if each.offset < partition.position:
            partition.backlog.park(COLD, each.offset)


def _body(planner: Planner, entry: FlightEntry, row: RowData, records: Records) -> bytes | None:
    """The flight's own body. Whatever else has come to be at its offset is not it."""
    if entry.body is not None:
        return entry.body
    if (event := _event(records.get(entry.first))) is None:
        return None
    request_id, caller, options, body, _, _ = event
    if options != row.options[entry.options]:
        return None
    if entry.check:
        return body if body_check(body) == entry.check else None
    # Release 0.1 wrote no check, but its first waiter or its key names the request.
    firsts = [
        each for each in entry.waiters if each.offset == entry.first and each.caller != KEEPER
    ]
    if firsts:
        return (
            body if any((each.caller, each.id) == (caller, request_id) for each in firsts) else None
        )
    try:
        return body if planner.plan(options, body).key(caller, request_id) == entry.key else None
    except Refusal:
        return None


def _event(record: Record | None) -> wire.Event | None:
    try:
        return wire.read_event(record.value or b"") if record else None
    except Refusal:
        return None


def _resume_without_body(
    partition: Partition, entry: FlightEntry, row: RowData, records: Records, now: float
) -> None:
    if not entry.check and records.get(entry.first) and entry.first < partition.position:
        # Release 0.1 committed bare offsets, so only this shows that the log has changed.
        partition.rewind([], entry.first, now)

    def is_still_there(waiter: WaiterEntry) -> bool:
        event = _event(records.get(waiter.offset))
        own = waiter.id, waiter.caller, row.options[waiter.options]
        return event is not None and event[:3] == own

    _read_again(partition, [each for each in entry.waiters if is_still_there(each)])
    lost = [each for each in entry.waiters if not is_still_there(each)]
    _fail(partition, entry, row, lost, LOST, now)


def _fail(
    partition: Partition,
    entry: FlightEntry,
    row: RowData,
    waiters: list[WaiterEntry],
    why: Fault,
    now: float,
) -> None:
    why = UNKNOWN if entry.acting else why
    told: list[Outcome] = []
    for each in waiters:
        if each.caller != KEEPER:
            partition.post.reply(
                entry.tenant, each.caller, each.id, wire.encode_unaddressed(wire.failure(why))
            )
            told.append(
                Outcome(caller=each.caller, id=each.id, result=why.status, offset=each.offset)
            )
            partition.audit.unanswered(entry.tenant, told[-1], why, now)
    if callers := [each for each in told if not each.caller.startswith(wire.TICKET)]:
        first, options = callers[0], row.options[entry.options]
        event = wire.write_event(first.id, first.caller, options, entry.body or b"null")
        letter = DeadLetter(v=1, kind="failed", at=now, reason=why, tenant=entry.tenant)
        letter.event, letter.flight, letter.offset = event.decode(), entry.id, entry.first
        letter.waiters = callers
        partition.post.dead_letter(letter)
        partition.world.warn(
            "unfinished requests cannot be resumed",
            partition=partition.number,
            tenant=entry.tenant,
            ids=[each.id for each in callers[:10]],
            reason=why.message,
        )
    if entry.acting or msgspec.json.decode(row.options[entry.options]).get("job"):
        # For a job's polls, and so that a retry cannot repeat a call that may have changed state.
        end = partial(partition.tickets.end_unless_known, entry.key, entry.tenant, why)
        partition.when_warm(entry.first, end, now)


def _resume_held(partition: Partition, entry: HeldEntry, records: Records, now: float) -> None:
    record = named = held_record(entry, partition.number)
    if entry.value is None:
        record = records.get(entry.offset)
        if record is None or entry.timestamp not in (0, record.timestamp):
            # A ticket asks again for a reply that is lost, but nobody has a delivery any more.
            if entry.key and header(named, CHILD_REPLY) is None:
                partition.report_lost(entry.offset, now)
            return
    if header(record, CHILD_REPLY) is not None and partition.has_ticket_for(record):
        return partition.read(record, now)

    # A webhook needs its marks. Until they are loaded, this keeps the record in the journal.
    partition.journal.add(held := Held(entry))

    def read(now: float) -> None:
        partition.read(record, now, held=True)
        partition.journal.finish(held)

    partition.when_warm(record.offset, read, now)
