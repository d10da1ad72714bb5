"""One partition of `requests`: each record is answered, joined, forwarded, parked or refused."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from ...schemas.errors import Fault, Refusal, fault
from ...schemas.events import landmarks, wire
from ...schemas.events.landmarks import Landmark
from ...schemas.events.records import CHILD_REPLY, FORWARDED, Record, header, piece_of
from ...schemas.events.topics import partition_of
from ...schemas.events.wire import TICKET
from ...schemas.planning.plan import Lane, Plan
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import DeadLetter, Outcome
from ...schemas.stored.cache import Cached
from .context import WorkerContext
from .flights import table as flights
from .flights.children import PROBE, Tickets
from .flights.flight import Waiter
from .state.answers import IndexLost
from .state.auditor import Auditor
from .state.bookmark import Bookmark, Commit
from .state.journal import Journal
from .state.lanes import COLD, LARGE, Backlog
from .state.publisher import Post
from .state.timers import Timers
from .webhooks import deliveries

_TICKET_CALLER = re.compile(rf"{TICKET}([0-9]{{1,6}}):([0-9a-f]{{64}})")
_MAX_QUOTED_BYTES = 100_000
_MAX_FAILURES_KEPT = 10_000
FAILED = fault("internal", "Carpool failed on this request. The worker's log has the reason")
LOST = fault("lost", "Kafka lost this request before it was answered. Send it again")


class Partition:
    def __init__(self, world: WorkerContext, number: int, commit: Commit) -> None:
        bookmark = Bookmark.of(commit)
        self.world, self.number = world, number
        self.position = commit.offset  # The next offset to read.
        self.landmarks = bookmark.landmarks  # The last is the record before `position`.
        self.committed, self.saved = commit, list(self.landmarks)  # And its landmarks.
        self.journal_end, self.kept_end = bookmark.journal_end, bookmark.kept_end
        self.marks_since = bookmark.marks_since
        # The offset and time that it had come to, if a loss has made it go back.
        self._handled_to = 0, 0.0
        self.owned = True
        self.disturbed = False  # `after_disturbance` is due once Kafka answers again.
        self.warm = False  # Long-lived answers have been loaded.
        self._when_warm: deque[tuple[int, Callable[[float], None]]] = deque()
        self.timers = Timers()
        self.journal = Journal(world.ids)
        self.backlog = Backlog(world.memory, self.journal)
        self.post = Post(world, number)
        self.audit = Auditor(world, number)
        self.flights = flights.Flights(self)
        self.tickets = Tickets(self)
        self.deliveries = deliveries.Deliveries(self)
        self._planner = world.planner
        self._partitions = world.planner.policy.partitions

    @property
    def unsaved(self) -> bool:
        return self.landmarks != self.saved or self.journal.busy or bool(self.audit.records)

    # Reading

    def take(self, run: Sequence[Record], now: float) -> None:
        """Handle the next records of the log."""
        if run[-1].offset >= self.position:
            landmarks.extend(self.landmarks, run[-1])
        for record in run:
            if record.offset >= self.position:
                self.position = record.offset + 1
                self.read(record, now)

    def unpark(self, lane: Lane, records: Mapping[int, Record | None], now: float) -> None:
        self.backlog.remove(lane, records)
        for offset, record in records.items():
            if offset >= self.position:
                continue  # The partition went back while this was being fetched.
            if record:
                self.read(record, now, lane)
            else:
                self.report_lost(offset, now)

    def read(
        self, record: Record, now: float, came_from: Lane | None = None, held: bool = False
    ) -> None:
        """Handle one record. One that comes back from a lane is not parked there again.

        `held`: it comes from the journal, and may be gone from the log.
        """
        if not self.owned:
            return
        try:
            if self.world.failures and self.failures(record.offset):
                self._refuse_failed(record, now, came_from)
            else:
                self._read(record, now, came_from, held)
        except IndexLost:
            if held:
                raise
            self.backlog.park(COLD, record.offset)
        except Exception as error:
            self._fail(record.offset, error, now)

    def _read(self, record: Record, now: float, came_from: Lane | None, held: bool) -> None:
        routed = False
        if record.headers:
            if piece := piece_of(record):
                if piece[1] + 1 == piece[2]:
                    self.backlog.park(LARGE, record.offset)
                return
            if header(record, CHILD_REPLY) is not None:
                return self._on_child_reply(record, _reply_in(record), now, came_from, held)
            routed = header(record, FORWARDED) is not None
        try:
            waiter, plan = self._understand(record, routed, now)
            if plan is None:
                self._on_command(waiter, record, routed, now)
            else:
                self._on_event(plan, waiter, record, routed, now, came_from, held)
        except Refusal as refusal:
            self._refuse(record, refusal.fault, now)
            if refusal.fault == FAILED:
                self._end_failed_job(record, now)

    def _understand(self, record: Record, routed: bool, now: float) -> tuple[Waiter, Plan | None]:
        """Changes nothing, so whatever goes wrong here can be the request's failure alone."""
        try:
            request_id, caller, options, body, deadline, trace = wire.read_event(
                record.value or b""
            )
            if caller.startswith(TICKET) and not (routed and self._is_ticket(caller)):
                raise Refusal("invalid_request", f"caller: may not begin with {TICKET}")
            resolved, sent_at = self._planner.resolve_options(options), record.timestamp / 1000
            if deadline is None:
                # A producer's clock that runs ahead must not stretch the deadline.
                deadline = (sent_at if 0 < sent_at < now else now) + resolved.timeout_s
            else:
                self._planner.check_timeout(deadline - now)
                if resolved.options.timeout_s is not None:
                    deadline = min(deadline, sent_at + resolved.timeout_s)
            waiter = Waiter(
                offset=record.offset,
                caller=caller,
                id=request_id,
                deadline=deadline,
                resolved=resolved,
                shape="",
                trace=trace,
            )
            waiter.sent_at = sent_at
            if resolved.options.kind != "request":
                return waiter, None
            plan = self._planner.plan(options, body)
        except Refusal:
            raise
        except Exception as error:
            self._warn_of(record.offset, error)
            raise Refusal(FAILED.code, FAILED.message) from error
        waiter.shape = plan.shape
        return waiter, plan

    def _on_event(
        self,
        plan: Plan,
        waiter: Waiter,
        record: Record,
        routed: bool,
        now: float,
        came_from: Lane | None,
        held: bool,
    ) -> None:
        key = plan.key(waiter.caller, waiter.id)
        home = plan.partition if key is plan.fingerprint else partition_of(key, self._partitions)
        if home != self.number and not routed:
            self.post.forward(home, key, record.value or b"", record.timestamp)
        elif plan.kept and not self.warm:
            self.backlog.park(COLD, record.offset)
        elif waiter.resolved.options.source:
            self.deliveries.arrive(plan, waiter, record, now, came_from, held)
        else:
            self._on_request(key, plan, waiter, record, now, came_from)

    def _on_request(
        self,
        key: str,
        plan: Plan,
        waiter: Waiter,
        record: Record,
        now: float,
        came_from: Lane | None,
    ) -> None:
        own = self.flights
        if waiter.deadline <= now:
            if plan.resolved.options.job:
                self.tickets.end_unless_known(key, plan.resolved.tenant, flights.EXPIRED, now)
            own.refuse(plan, waiter, flights.EXPIRED, now)
        elif own.early_cancels and own.early_cancels.pop(waiter.identity, -1) >= record.timestamp:
            own.refuse(plan, waiter, flights.CANCELLED, now)
        elif own.answer_at_once(key, plan, waiter, now):
            return
        elif record.headers and header(record, FORWARDED) == PROBE and key not in own.by_key:
            self._look_for_original(flights.lane_of(plan), waiter, came_from)
        elif self.admits(flights.lane_of(plan), record, came_from):
            own.arrive(key, plan, waiter, now)

    def _look_for_original(self, lane: Lane, probe: Waiter, came_from: Lane | None) -> None:
        """Wait behind it wherever it may be parked. A ticket with its answer ignores LOST."""
        if COLD in self.backlog.lanes and came_from in (None, LARGE):
            self.backlog.park(COLD, probe.offset)
        elif lane in self.backlog.lanes and came_from != lane:
            self.backlog.park(lane, probe.offset)
        else:
            tails = wire.encode_unaddressed(wire.failure(LOST))
            self.post.reply(probe.resolved.tenant, probe.caller, probe.id, tails)

    def admits(self, lane: Lane, record: Record, came_from: Lane | None) -> bool:
        if lane == came_from or self.backlog.admits(lane):
            return True
        self.backlog.park(lane, record.offset)
        return False

    def _on_command(self, asker: Waiter, record: Record, routed: bool, now: float) -> None:
        resolved, value = asker.resolved, record.value or b""
        if resolved.options.job:
            home = partition_of(resolved.ticket, self._partitions)
            if home != self.number and not routed:
                self.post.forward(home, resolved.ticket, value, record.timestamp)
            elif self.warm:
                self.tickets.ask(asker, now)
            else:
                self.backlog.park(COLD, record.offset)
        elif resolved.options.kind == "poll":
            raise Refusal("invalid_request", "job: a poll needs one")
        else:
            self.flights.cancel(asker.identity, record.timestamp, now)
            # A cancel has no body to take a fingerprint of, so every partition must see it.
            for other in () if routed else set(range(self._partitions)) - {self.number}:
                self.post.forward(other, asker.caller, value, record.timestamp)

    def _is_ticket(self, caller: str) -> bool:
        found = _TICKET_CALLER.fullmatch(caller)
        return bool(found and int(found[1]) < self._partitions)

    def has_ticket_for(self, child_reply: Record) -> bool:
        reply = _reply_in(child_reply)
        return reply is not None and reply.caller.rpartition(":")[2] in self.flights.by_key

    def _on_child_reply(
        self,
        record: Record,
        reply: wire.WireReply | None,
        now: float,
        came_from: Lane | None,
        held: bool = False,
    ) -> None:
        if reply is None:
            return
        tenant = (header(record, CHILD_REPLY) or b"").decode(errors="replace")
        key = reply.caller.rpartition(":")[2]
        if flight := self.flights.by_key.get(key):
            if flight.plan.resolved.tenant == tenant:
                self.tickets.on_reply(flight, reply, record, now)
        elif entity := self.deliveries.entities.get(key):
            self.deliveries.on_reply(entity, tenant, reply, record, now)
        elif not held and (not self.warm or (COLD in self.backlog.lanes and came_from != COLD)):
            self.backlog.park(COLD, record.offset)  # Its ticket may be waiting for the warmth.

    def _refuse(self, record: Record, why: Fault, now: float) -> None:
        value = record.value or b""
        tenant, caller, request_id = wire.sender_of(value)
        if caller and (not caller.startswith(TICKET) or self._is_ticket(caller)):
            self.post.reply(tenant, caller, request_id, wire.encode_unaddressed(wire.failure(why)))
        outcome = Outcome(caller=caller, id=request_id, result="error", offset=record.offset)
        self.audit.unanswered(tenant, outcome, why, now)
        event = value[:_MAX_QUOTED_BYTES].decode(errors="replace")
        letter = DeadLetter(
            v=1,
            kind="malformed",
            at=now,
            reason=why,
            tenant=tenant,
            event=event,
            offset=record.offset,
        )
        self.post.dead_letter(letter)

    # Records that raise

    def attempt(self, offset: int, work: Callable[[float], None], now: float) -> None:
        """Do some work on behalf of the record at this offset."""
        try:
            if self.owned:
                work(now)
        except IndexLost:
            self._when_warm.appendleft((offset, work))
        except Exception as error:
            self._fail(offset, error, now)

    def failures(self, offset: int) -> int:
        return self.world.failures.get((self.number, offset), 0)

    def _fail(self, offset: int, error: Exception, now: float) -> None:
        """The record may have left anything half done, so nothing more is committed from here.

        The partition is taken over again from its last checkpoint, and the record is then refused.
        """
        failures = self.world.failures
        failures[self.number, offset] = self.failures(offset) + 1
        if len(failures) > _MAX_FAILURES_KEPT:
            del failures[next(iter(failures))]
        self._warn_of(offset, error)
        self.lease(now + self.world.settings.grace_s)
        self.disown()
        self.world.on_failure()

    def _warn_of(self, offset: int, error: Exception) -> None:
        self.world.warn("a record failed", partition=self.number, offset=offset, exc_info=error)

    def _refuse_failed(self, record: Record, now: float, came_from: Lane | None) -> None:
        if self.failures(record.offset) > 2:  # Even refusing it raises, so it is not looked at.
            letter = DeadLetter(v=1, kind="malformed", at=now, reason=FAILED, offset=record.offset)
            self.post.dead_letter(letter)
        elif header(record, CHILD_REPLY) is None:
            self._refuse(record, FAILED, now)
            self._end_failed_job(record, now)
        elif reply := _reply_in(record):
            failure = wire.failure(FAILED)
            failure.id, failure.caller = reply.id, reply.caller
            self._on_child_reply(record, failure, now, came_from)

    def _end_failed_job(self, record: Record, now: float) -> None:
        try:
            resolved = self._planner.resolve_options(wire.read_event(record.value or b"")[2])
        except Refusal:
            return
        home = partition_of(resolved.ticket, self._partitions)
        if resolved.options.job and resolved.options.kind == "request" and home == self.number:
            end = partial(self.tickets.end_unless_known, resolved.ticket, resolved.tenant, FAILED)
            self.when_warm(record.offset, end, now)

    # Logs that lose their ends

    def rewind(self, surviving: list[Landmark], restart_at: int, now: float) -> None:
        """Go back to the last landmark that the log still has, or else to `restart_at`."""
        # Not by their number: a checkpoint may have thinned ours while the log was being checked.
        if [each.offset for each in surviving[-1:]] == [
            each.offset for each in self.landmarks[-1:]
        ]:
            return
        read_to = self.position
        self.read_again_after(surviving, restart_at)
        for number, offset in list(self.world.failures):
            if number == self.number and offset >= self.position:
                del self.world.failures[number, offset]
        what = f"some or all of the offsets {self.position} to {read_to - 1}"
        self.world.warn("Kafka lost the end of requests", partition=self.number, lost=what)
        why = fault("lost", f"Kafka lost the end of partition {self.number} of requests: {what}")
        letter = DeadLetter(v=1, kind="malformed", at=now, reason=why, offset=self.position)
        self.post.dead_letter(letter)

    def may_have_been_handled(self, request: Waiter) -> bool:
        """Whether it is being read again after a loss, which may have taken its outcome too."""
        offset, at = self._handled_to
        return request.offset < offset and request.sent_at <= at

    def read_again_after(self, read: list[Landmark], restart_at: int) -> None:
        # No call changes state before a commit has covered its request.
        committed_at = Bookmark.of(self.committed).at
        offset, at = self._handled_to
        self._handled_to = max(offset, self.committed.offset), max(at, committed_at)
        self.position = read[-1].offset + 1 if read else min(restart_at, self.position)
        self.landmarks = list(read) or Bookmark.of(Commit(self.position)).landmarks
        self.backlog.forget_from(self.position)

    def report_lost(self, offset: int, now: float) -> None:
        """For a record of which only the offset is known, so that nobody can be told."""
        self.world.warn("a request is no longer in Kafka", partition=self.number, offset=offset)
        why = fault("lost", "The record, or a piece of it, is not in Kafka")
        self.post.dead_letter(DeadLetter(v=1, kind="malformed", at=now, reason=why, offset=offset))

    def after_disturbance(self, now: float) -> None:
        """Kafka may have lost marks, and children or their replies on any partition."""
        self.marks_since, self.disturbed = now, False
        for flight in self.flights.by_key.values():
            if flight.children and flight.launched:
                self.tickets.resend_soon(flight, now)
        self.deliveries.resend_soon(now)

    # Time, warmth and ownership

    def tick(self, now: float) -> None:
        for action, subject in self.timers.due(now):
            self.attempt(subject.offset, partial(action, subject), now)

    def when_warm(self, offset: int, work: Callable[[float], None], now: float) -> None:
        if self.warm:
            self.attempt(offset, work, now)
        else:
            self._when_warm.append((offset, work))

    def warm_up(self, now: float) -> None:
        """Long-lived answers have been loaded. What was resumed goes before anything parked."""
        self.warm = True
        while self._when_warm and self.warm:
            self.attempt(*self._when_warm.popleft(), now)
        self.launch_waiting(now)

    def launch_waiting(self, now: float) -> None:
        for flight in list(self.flights.by_key.values()):
            if not flight.done:
                self.attempt(flight.first, partial(self.flights.launch, flight), now)

    def awaits(self, answer: Answer) -> bool:
        """Whether this is word of a flight that a former owner was left to finish."""
        flight = self.flights.by_key.get(answer.key)
        if flight is None or flight.launched or not self.owned:
            return False
        if answer.form == "released" and not answer.until == flight.lease_until > 0:
            return False  # It was released in an earlier move, and may be leased again since.
        return flight.id == answer.flight or self.flights.was_in_time(flight, answer)

    def on_result(self, answer: Answer, now: float) -> None:
        if self.awaits(answer):
            blamed = self.flights.by_key[answer.key].first
            self.attempt(blamed, partial(self._take_result, answer), now)

    def _take_result(self, answer: Answer, now: float) -> None:
        flight = self.flights.by_key[answer.key]
        if answer.form == "released":
            self.flights.mark(flight, acting=False)
            self.flights.launch(flight, now)
        else:
            self.flights.adopt(flight, Cached(answer), now)

    def lease(self, until: float) -> None:
        """Journal that running attempts will be finished here if the partition moves."""
        for flight in self.flights.by_key.values():
            if flight.running or (flight.launched and flight.lease_until):
                self.flights.mark(flight, lease_until=until if flight.running else 0)

    def disown(self) -> None:
        self.owned = False
        self.flights.disown()
        self.deliveries.disown()


def _reply_in(record: Record) -> wire.WireReply | None:
    try:
        return wire.read_reply(record.value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
