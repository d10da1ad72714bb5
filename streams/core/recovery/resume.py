"""Rebuilding a partition from what Kafka holds: where to read on, and the unfinished work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import msgspec

from ....schemas.errors import CONFLICT, Fault, Refusal
from ....schemas.events import wire
from ....schemas.events.records import CHILD_REPLY, header
from ....schemas.planning.plan import Plan
from ....schemas.stored.audit import DeadLetter, Outcome
from ..flights.flight import Flight, Waiter
from ..flights.table import UNKNOWN
from ..partition import FAILED, Partition
from ..router import LOST, child_reply_in, ticket_of
from ..state.context import WorkerContext
from ..state.journal import Held
from ..state.lanes import Unready, read_lane
from ..state.position import Commit
from ..state.rows import KEEPER, FlightEntry, HeldEntry, RowData, WaiterEntry
from .bodies import Records, body_of, is_still_there
from .logs import Survey


@dataclass(slots=True, kw_only=True)
class Stored:
    """What Kafka holds for one partition."""

    commit: Commit
    survey: Survey
    journal_end: int
    kept_end: int
    rows: Mapping[bytes, RowData]
    records: Records  # Those that the rows name, and their stand-ins.


def resume(context: WorkerContext, number: int, stored: Stored, now: float) -> Partition:
    """A cold partition with its work resumed. Recent `results` must have been loaded.

    It is not `owned` if a record raised meanwhile. The next try answers that one with an error.
    """
    partition, rows = Partition(context, number, stored.commit), stored.rows.values()
    lost_rows = partition.position.rows_lost or stored.journal_end < partition.position.journal_end
    _go_back_past_losses(partition, stored, lost_rows, now)

    entries = [(entry, row) for row in rows for entry in row.flights.values()]
    for entry, row in sorted(entries, key=lambda pair: pair[0].first):
        partition.attempt(entry.first, _StoredFlight(partition, entry, row, stored).resume, now)
    for flight in partition.flights.by_key.values() if lost_rows else ():
        # A later row, which is lost, may have said that its call had begun.
        flight.may_have_acted |= flight.plan.changes_state and not flight.plan.is_ticket

    # A former owner may have journalled the same offset twice.
    parked = {offset: each.lane for row in rows for each in row.parked for offset in each.offsets}
    for offset in sorted(parked):
        if offset < partition.position.next_offset:  # The rest will be read again, or are lost.
            partition.backlog.park(read_lane(parked[offset]), offset)
    # Before the flights start, so that each call finds the batch that has its row.
    for batch in partition.batches.restore(each for row in rows for each in row.batches):
        context.dispatcher.resume_batch(batch, partition.batches)
    partition.journal.replace(stored.rows)

    partition.start_flights(now)
    held = {(entry.offset, entry.timestamp): entry for row in rows for entry in row.held}
    for _, entry in sorted(held.items()):
        _resume_held(partition, entry, stored.records, now)
    return partition


def _go_back_past_losses(partition: Partition, stored: Stored, lost_rows: bool, now: float) -> None:
    position, warn = partition.position, partition.context.warn
    if stored.kept_end < position.kept_end:
        warn("Kafka lost the end of results.kept", partition=partition.number)
        position.marks_since = now
    position.journal_end, position.kept_end = stored.journal_end, stored.kept_end
    partition.rewind(stored.survey.surviving, stored.survey.restart_at, now)
    if lost_rows:
        why = "Kafka lost the end of the journal; reading requests again"
        warn(why, partition=partition.number)
        covered = [
            each for each in position.landmarks if (each.journal_end or 0) <= stored.journal_end
        ]
        partition.read_again_after(covered, stored.survey.restart_at)
        position.note_lost_rows()


class _StoredFlight:
    """One row's part of a flight. Other rows may hold more of its waiters."""

    def __init__(
        self, partition: Partition, entry: FlightEntry, row: RowData, stored: Stored
    ) -> None:
        self._partition, self._entry, self._row = partition, entry, row
        self._records, self._options = stored.records, row.options[entry.options]
        self._planner = partition.context.planner

    def resume(self, now: float) -> None:
        entry = self._entry
        offsets = {entry.first, *(each.offset for each in entry.waiters)}
        if any(map(self._partition.failures, offsets)):
            self._fail(entry.callers, FAILED, now)
        elif (body := body_of(self._planner, entry, self._row, self._records)) is None:
            self._resume_without_body(now)
        else:
            try:
                self._rejoin(self._planner.plan(self._options, body), now)
            except Refusal as refusal:  # The settings have changed since it was accepted.
                self._fail(entry.callers, refusal.fault, now)

    def _rejoin(self, plan: Plan, now: float) -> None:
        entry, flights = self._entry, self._partition.flights
        if entry.shared and plan.key(caller="", request_id="") != entry.key:
            # Under the new settings its waiters may not be asking the same, so each is read again.
            return self._read_again(entry.callers)
        waiters = [self._waiter(each) for each in entry.callers]
        flight = flights.by_key.get(entry.key)
        if flight and not entry.shared and flight.plan.fingerprint != plan.fingerprint:
            raise Refusal.of(CONFLICT)
        flight = flight or self._create(plan)
        flight.may_have_acted |= entry.may_have_acted
        if flight.may_have_acted and flight.id != entry.id:
            # Two owners each had a flight for it, and neither can say that the other did not act.
            flight.id = next(self._partition.context.ids)
        flight.lease_until = max(flight.lease_until, entry.lease_until)
        for waiter in waiters:
            flights.join(flight, plan, waiter, now)
        for keeper in (each for each in entry.waiters if each.caller == KEEPER):
            flights.keep(flight, until=keeper.deadline)

    def _waiter(self, entry: WaiterEntry) -> Waiter:
        return Waiter(
            offset=entry.offset,
            caller=entry.caller,
            id=entry.id,
            deadline=entry.deadline,
            resolved=self._planner.resolve_options(self._row.options[entry.options]),
            shape=entry.shape,
            trace=entry.trace,
            sent_at=entry.sent_at,
        )

    def _create(self, plan: Plan) -> Flight:
        entry = self._entry
        flight = self._partition.flights.create(
            entry.key,
            plan,
            id=entry.id,
            offset=entry.first,
            sent_at=entry.sent_at,
            began=entry.began,
            trace=entry.waiters[0].trace,
            child_id=entry.child_id or str(entry.first),  # As release 0.1 named them.
        )
        if children := flight.children:
            children.sent, children.fingerprint = True, entry.fingerprint
        return flight

    def _resume_without_body(self, now: float) -> None:
        entry, partition = self._entry, self._partition
        replaced = self._records.get(entry.first) and entry.first < partition.position.next_offset
        if replaced and not entry.check:
            # Release 0.1 committed bare offsets, so only this shows that the log has changed.
            partition.rewind([], entry.first, now)
        found, lost = list[WaiterEntry](), list[WaiterEntry]()
        for each in entry.callers:
            (found if is_still_there(each, self._row, self._records) else lost).append(each)
        self._read_again(found)
        self._fail(lost, LOST, now)

    def _read_again(self, waiters: list[WaiterEntry]) -> None:
        for each in waiters:
            if each.offset < self._partition.position.next_offset:
                self._partition.backlog.park(Unready.COLD, each.offset)

    def _fail(self, waiters: list[WaiterEntry], why: Fault, now: float) -> None:
        entry, partition = self._entry, self._partition
        why = UNKNOWN if entry.may_have_acted else why
        encoded, callers = wire.encode_unaddressed(wire.failure(why)), list[Outcome]()
        for each in waiters:
            partition.publisher.reply(entry.tenant, each.caller, each.id, encoded)
            outcome = Outcome(caller=each.caller, id=each.id, result=why.status, offset=each.offset)
            partition.audit.unanswered(entry.tenant, outcome, why, now)
            if not each.caller.startswith(wire.TICKET):
                callers.append(outcome)
        if callers:
            self._report(callers, why, now)
        if entry.may_have_acted or msgspec.json.decode(self._options).get("job"):
            # For a job's polls, and so that a retry cannot repeat a call that may have run.
            fail = partial(partition.jobs.fail_unless_known, entry.key, entry.tenant, why)
            partition.when_warm(entry.first, fail, now)

    def _report(self, callers: list[Outcome], why: Fault, now: float) -> None:
        entry, partition, first = self._entry, self._partition, callers[0]
        event = wire.write_event(first.id, first.caller, self._options, entry.body or b"null")
        letter = DeadLetter(
            v=1,
            kind="failed",
            at=now,
            reason=why,
            tenant=entry.tenant,
            event=event.decode(),
            flight=entry.id,
            waiters=callers,
            offset=entry.first,
        )
        partition.publisher.dead_letter(letter)
        partition.context.warn(
            "unfinished requests cannot be resumed",
            partition=partition.number,
            tenant=entry.tenant,
            ids=[each.id for each in callers[:10]],
            reason=why.message,
        )


def _resume_held(partition: Partition, entry: HeldEntry, records: Records, now: float) -> None:
    """Read a webhook's delivery, or a child's reply, once more."""
    record = as_journalled = entry.record(partition.number)
    if entry.value is None:
        record = records.get(entry.offset)
        if record is None or entry.timestamp not in (0, record.timestamp):
            # A ticket asks again for a reply that is lost, but nobody has a delivery any more.
            if entry.key and header(as_journalled, CHILD_REPLY) is None:
                partition.report_lost(entry.offset, now)
            return
    if (reply := child_reply_in(record)) and ticket_of(reply) in partition.flights.by_key:
        return partition.read(record, now)

    # A webhook needs its marks. Until they are loaded, this keeps the record in the journal.
    partition.journal.add(held := Held(entry))

    def read(now: float) -> None:
        partition.read(record, now, held=True)
        partition.journal.finish(held)

    partition.when_warm(record.offset, read, now)
