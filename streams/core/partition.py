"""One partition of `requests` as its owner runs it: the core's way in.

Every piece of work is done on behalf of some record. If it raises, the partition stops there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ...schemas.errors import Fault, Refusal, fault
from ...schemas.events import landmarks, wire
from ...schemas.events.landmarks import Landmark
from ...schemas.events.records import Record
from ...schemas.events.topics import partition_of
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import DeadLetter
from ...schemas.stored.results import Release
from .changes import Changes
from .flights.leases import Leases
from .router import PlanningFailed, Router, child_reply_in
from .sources.entity import SOURCE_LANE
from .state.context import WorkerContext
from .state.lanes import ParkingLane, TicketLane, Unready
from .state.partition_state import PartitionState
from .state.position import Commit
from .state.store import IndexLost

FAILED = fault("internal", "Carpool failed on this request. The worker's log has the reason")
_MAX_FAILURES_KEPT = 10_000
# A record that has raised more often than this raises even while it is being refused.
_MAX_REFUSALS = 2

Work = Callable[[float], None]  # Takes the time.


class Partition(PartitionState):
    def __init__(self, context: WorkerContext, number: int, commit: Commit) -> None:
        super().__init__(context, number, commit)
        self._router = router = Router(self)
        self.flights, self.jobs, self.deliveries = router.flights, router.jobs, router.deliveries
        self.leases = Leases(self, self.flights)
        self.changes = Changes(self, self.flights, self.deliveries)
        self.disturbed = False  # `after_disturbance` is due once Kafka answers again.
        self._when_warm: deque[tuple[int, Work]] = deque()

    @property
    def needs_checkpoint(self) -> bool:
        moved = self.position.landmarks != self.position.committed_landmarks
        return moved or self.journal.busy or bool(self.audit.records)

    # Records

    def take(self, run: Sequence[Record], now: float) -> None:
        """Handle the next records of the log."""
        position = self.position
        if run[-1].offset >= position.next_offset:
            landmarks.extend(position.landmarks, run[-1])
        for record in run:
            if record.offset >= position.next_offset:
                position.next_offset = record.offset + 1
                self.read(record, now)

    def may_unpark(self, lane: ParkingLane) -> bool:
        """Events that were read while it is cold would be parked again, behind later ones."""
        has_events = isinstance(lane, TicketLane) and lane.model.startswith(SOURCE_LANE)
        return self.warm or not (lane is Unready.COLD or has_events)

    def unpark(self, lane: ParkingLane, records: Mapping[int, Record | None], now: float) -> None:
        """Handle records that were parked in a lane. None stands for one that Kafka lacks."""
        self.backlog.remove(lane, records)
        for offset, record in records.items():
            if offset >= self.position.next_offset:
                continue  # The partition went back while this was being fetched.
            if record:
                self.read(record, now, lane)
            else:
                self.report_lost(offset, now)

    def read(
        self, record: Record, now: float, came_from: ParkingLane | None = None, held: bool = False
    ) -> None:
        """`held`: it comes from the journal, and may be gone from the log."""
        if not self.owned:
            return
        try:
            if self.context.failures and self.failures(record.offset):
                return self._refuse_failed(record, now, came_from)
            try:
                self._router.route(record, now, came_from, held)
            except PlanningFailed as error:
                self._warn_of(record.offset, error.__cause__)
                self._refuse_failed(record, now, came_from)
        except IndexLost:
            if held:
                raise
            self.backlog.park(Unready.COLD, record.offset)
        except Exception as error:
            self._fail(record.offset, error, now)

    # Time and warmth

    def tick(self, now: float) -> None:
        """Do whatever has become due."""
        for action, subject in self.timers.due(now):
            self.attempt(subject.offset, partial(action, subject), now)

    def when_warm(self, offset: int, work: Work, now: float) -> None:
        if self.warm:
            self.attempt(offset, work, now)
        else:
            self._when_warm.append((offset, work))

    def warm_up(self, now: float) -> None:
        """Long-lived answers have been loaded. What was resumed goes before anything parked."""
        self.warm = True
        while self._when_warm and self.warm:
            offset, work = self._when_warm.popleft()
            self.attempt(offset, work, now)
        self.start_flights(now)

    def start_flights(self, now: float) -> None:
        for flight in list(self.flights.by_key.values()):
            self.attempt(flight.offset, partial(self.flights.start, flight), now)
        self.apply_stops(now)

    def apply_stops(self, now: float) -> None:
        """End the work that the context's `stops` forbid, unless its call is running."""
        for offset, stop in self.changes.stops():
            self.attempt(offset, stop, now)

    # Moves between workers

    def on_result(self, result: Answer | Release, now: float) -> None:
        """Take in what a former owner has finished, or given up."""
        if flight := self.leases.awaiting(result):
            self.attempt(flight.offset, partial(self.leases.take_result, flight, result), now)

    def disown(self, now: float) -> None:
        self.owned = False
        self.leases.disown(now)
        self.deliveries.disown()

    # Logs that lose their ends

    def rewind(self, surviving: list[Landmark], or_else_to: int, now: float) -> None:
        """Go back to the last landmark that the log still has, unless that is the last of all."""
        position = self.position
        # Not by their number: a checkpoint may have thinned ours while the log was being checked.
        if _last_offset(surviving) == _last_offset(position.landmarks):
            return
        had_read_to = position.next_offset
        self.read_again_after(surviving, or_else_to)
        for number, offset in list(self.context.failures):
            if number == self.number and offset >= position.next_offset:
                del self.context.failures[number, offset]
        what = f"some or all of the offsets {position.next_offset} to {had_read_to - 1}"
        self.context.warn("Kafka lost the end of requests", partition=self.number, lost=what)
        why = fault("lost", f"Kafka lost the end of partition {self.number} of requests: {what}")
        self._dead_letter_offset(position.next_offset, why, now)

    def read_again_after(self, read: list[Landmark], or_else_to: int) -> None:
        self.position.go_back(read, or_else_to)
        self.backlog.forget_from(self.position.next_offset)

    def report_lost(self, offset: int, now: float) -> None:
        self.context.warn("a request is no longer in Kafka", partition=self.number, offset=offset)
        why = fault("lost", "The record, or a piece of it, is not in Kafka")
        self._dead_letter_offset(offset, why, now)

    def after_disturbance(self, now: float) -> None:
        """Kafka may have lost marks, and children or their replies on any partition."""
        self.position.marks_since, self.disturbed = now, False
        self.flights.probe_children(now)
        self.deliveries.probe_children(now)

    def _dead_letter_offset(self, offset: int, why: Fault, now: float) -> None:
        """For a record of which only the offset is known, so that nobody can be told."""
        letter = DeadLetter(v=1, kind="malformed", at=now, reason=why, offset=offset)
        self.publisher.dead_letter(letter)

    # Records that raise

    def attempt(self, offset: int, work: Work, now: float) -> None:
        """Do some work on behalf of the record at this offset."""
        try:
            if self.owned:
                work(now)
        except IndexLost:
            self._when_warm.appendleft((offset, work))
        except Exception as error:
            self._fail(offset, error, now)

    def failures(self, offset: int) -> int:
        return self.context.failures.get((self.number, offset), 0)

    def _fail(self, offset: int, error: Exception, now: float) -> None:
        """The record may have left anything half done, so nothing more is committed from here.

        The partition is taken over again from its last checkpoint, and the record is then refused.
        """
        failures = self.context.failures
        failures[self.number, offset] = self.failures(offset) + 1
        if len(failures) > _MAX_FAILURES_KEPT:
            del failures[next(iter(failures))]
        self._warn_of(offset, error)
        self.leases.grant(now + self.context.settings.grace_s)
        self.disown(now)
        self.context.on_failure()

    def _warn_of(self, offset: int, error: BaseException | None) -> None:
        self.context.warn("a record failed", partition=self.number, offset=offset, exc_info=error)

    def _refuse_failed(self, record: Record, now: float, came_from: ParkingLane | None) -> None:
        if self.failures(record.offset) > _MAX_REFUSALS:
            self._dead_letter_offset(record.offset, FAILED, now)
        elif reply := child_reply_in(record):
            failure = wire.failure(FAILED)
            failure.id, failure.caller = reply.id, reply.caller
            self._router.on_child_reply(failure, record, now, came_from, held=False)
        else:
            self._router.refuse(record, FAILED, now)
            self._fail_job(record, now)

    def _fail_job(self, record: Record, now: float) -> None:
        """If the record is a job's, its polls must hear of the failure too."""
        planner = self.context.planner
        try:
            _, _, options, _, _, _ = wire.read_event(record.value or b"")
            resolved = planner.resolve_options(options)
        except Refusal:
            return
        is_job = resolved.options.job and resolved.options.kind == "request"
        if is_job and partition_of(resolved.ticket, planner.policy.partitions) == self.number:
            fail = partial(self.jobs.fail_unless_known, resolved.ticket, resolved.tenant, FAILED)
            self.when_warm(record.offset, fail, now)


def _last_offset(read: list[Landmark]) -> int | None:
    return read[-1].offset if read else None
