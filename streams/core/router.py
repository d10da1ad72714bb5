"""What becomes of a record of `requests`: it is answered, joined, forwarded, parked or refused."""

from __future__ import annotations

import re
from collections import OrderedDict

from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.errors import Fault, Refusal, fault
from ...schemas.events import wire
from ...schemas.events.records import CHILD_REPLY, FORWARDED, TRANSIENT, Record, header, piece_of
from ...schemas.events.topics import partition_of
from ...schemas.events.wire import TICKET, WireReply
from ...schemas.planning.plan import Ownership, Plan
from ...schemas.stored.audit import DeadLetter, Outcome
from .flights.flight import Waiter, lane_of
from .flights.jobs import Jobs
from .flights.responder import CANCELLED, Responder, expired_waiting_for
from .flights.table import Flights
from .sources.deliveries import Deliveries
from .state.lanes import ParkingLane, Unready
from .state.partition_state import PartitionState
from .state.publisher import PROBE

LOST = fault("lost", "Kafka lost this request before it was answered. Send it again")
_EXPIRED_UNREAD = expired_waiting_for("a worker to read it")
_EXPIRED_PARKED = expired_waiting_for("its turn, in a backlog that was left in Kafka")
_TICKET_CALLER = re.compile(rf"{TICKET}([0-9]{{1,6}}):([0-9a-f]{{64}})")
_MAX_QUOTED_BYTES = 100_000
_MAX_EARLY_CANCELS = 1000


class PlanningFailed(Exception):
    """A bug struck while a record was being understood. Nothing has been changed yet."""


class Router:
    """`came_from` is the lane that a record was parked in. `held`: it comes from the journal."""

    def __init__(self, state: PartitionState) -> None:
        self._state, self._context = state, state.context
        self._partitions = state.context.planner.policy.partitions
        self._responder = Responder(state)
        self.flights = Flights(state, self._responder)
        self.jobs = Jobs(state, self.flights, self._responder)
        self.deliveries = Deliveries(state)
        # A cancel can overtake a request that is being forwarded or is parked.
        self._early_cancels: OrderedDict[tuple[str, str, str], int] = OrderedDict()

    def route(self, record: Record, now: float, came_from: ParkingLane | None, held: bool) -> None:
        """Raises PlanningFailed or IndexLost."""
        forwarded = False
        if record.headers:
            if piece := piece_of(record):
                _, index, count = piece
                if index + 1 == count:
                    self._state.backlog.park(Unready.IN_PIECES, record.offset)
                return
            if header(record, CHILD_REPLY) is not None:
                if reply := child_reply_in(record):
                    self.on_child_reply(reply, record, now, came_from, held)
                return
            forwarded = header(record, FORWARDED) is not None
        try:
            waiter, plan, body = self._understand(record, forwarded, now)
            if plan is None and waiter.resolved.options.kind != "event":
                return self._on_command(waiter, record, forwarded, now)
            state = self._state
            key = plan.key(waiter.caller, waiter.id) if plan else waiter.resolved.ticket
            if plan and (plan.ownership is Ownership.SHARED or plan.column):
                home = plan.partition
            else:
                home = partition_of(key, self._partitions)
            if home != state.number and not forwarded:
                state.publisher.forward(home, key, record.value or b"", record.timestamp)
            elif plan is None or plan.ownership is Ownership.SOURCE_EVENT:
                self.deliveries.arrive(
                    plan, waiter, body, record, now, came_from=came_from, held=held
                )
            elif plan.kept and not state.warm:
                state.backlog.park(Unready.COLD, record.offset)
            else:
                self._on_request(key, plan, waiter, record, now, came_from)
        except Refusal as refusal:
            self.refuse(record, refusal.fault, now)

    def _understand(
        self, record: Record, forwarded: bool, now: float
    ) -> tuple[Waiter, Plan | None, bytes]:
        """Its waiter, plan (only for a request) and body. Raises Refusal or PlanningFailed."""
        planner = self._context.planner
        try:
            request_id, caller, options, body, deadline, trace = wire.read_event(
                record.value or b""
            )
            if caller.startswith(TICKET) and not (forwarded and self._is_ticket(caller)):
                raise Refusal("invalid_request", f"caller: may not begin with {TICKET}")
            resolved, sent_at = planner.resolve_options(options), record.timestamp / 1000
            if deadline is None:
                # A producer's clock that runs ahead must not stretch the deadline.
                deadline = (sent_at if 0 < sent_at < now else now) + resolved.timeout_s
            else:
                planner.check_timeout(deadline - now)
                if resolved.options.timeout_s is not None:
                    deadline = min(deadline, sent_at + resolved.timeout_s)
            plan = planner.plan(options, body) if resolved.options.kind == "request" else None
        except Refusal:
            raise
        except Exception as error:
            raise PlanningFailed from error
        waiter = Waiter(
            offset=record.offset,
            caller=caller,
            id=request_id,
            deadline=deadline,
            resolved=resolved,
            shape=plan.shape if plan else "",
            trace=trace,
            sent_at=sent_at,
            transient=bool(record.headers) and header(record, TRANSIENT) is not None,
        )
        return waiter, plan, body

    def _is_ticket(self, caller: str) -> bool:
        found = _TICKET_CALLER.fullmatch(caller)
        return bool(found and int(found[1]) < self._partitions)

    # Requests

    def _on_request(
        self,
        key: str,
        plan: Plan,
        waiter: Waiter,
        record: Record,
        now: float,
        came_from: ParkingLane | None,
    ) -> None:
        responder, cancels, stops = self._responder, self._early_cancels, self._context.stops
        if waiter.deadline <= now:
            why = _EXPIRED_PARKED if came_from else _EXPIRED_UNREAD
            self._refuse_for_good(key, plan, waiter, why, now)
        elif cancels and cancels.pop(waiter.identity, -1) >= record.timestamp:
            responder.refuse(plan, waiter, CANCELLED, now)
        elif responder.answer_from_store(key, plan, waiter, now):
            return
        elif (
            stops.any
            and not _is_probe(record)  # It starts nothing, and its call may be running.
            and (why := stops.reason(plan.resolved, caller=waiter.caller, sent_at=waiter.sent_at))
        ):
            self._refuse_for_good(key, plan, waiter, why, now)
        elif record.headers and _is_probe(record) and not self._takes_probes(key):
            self._look_for_original(plan, waiter, came_from)
        elif self._state.admit(lane_of(plan), record.offset, came_from):
            self.flights.arrive(key, plan, waiter, now)

    def _refuse_for_good(
        self, key: str, plan: Plan, waiter: Waiter, why: Fault, now: float
    ) -> None:
        """If it is a job, its polls get the same error."""
        if plan.resolved.options.job:
            self.jobs.fail_unless_known(key, plan.resolved.tenant, why, now)
        self._responder.refuse(plan, waiter, why, now)

    def _takes_probes(self, key: str) -> bool:
        """A shared flight lingers once all have left it, and a probe would make it call again."""
        flight = self.flights.by_key.get(key)
        return flight is not None and bool(flight.count or flight.running or not flight.shared)

    def _look_for_original(self, plan: Plan, probe: Waiter, came_from: ParkingLane | None) -> None:
        """Wait behind it wherever it may be parked. A ticket that has its answer ignores LOST."""
        backlog, lane = self._state.backlog, lane_of(plan)
        if Unready.COLD in backlog.lanes and came_from in (None, Unready.IN_PIECES):
            backlog.park(Unready.COLD, probe.offset)
        elif lane in backlog.lanes and came_from != lane:
            backlog.park(lane, probe.offset)
        else:
            encoded = wire.encode_unaddressed(wire.failure(LOST))
            self._state.publisher.reply(probe.resolved.tenant, probe.caller, probe.id, encoded)

    def refuse(self, record: Record, why: Fault, now: float) -> None:
        """Tell its sender, as far as that can be read, and dead-letter it."""
        value, publisher = record.value or b"", self._state.publisher
        tenant, caller, request_id = wire.sender_of(value)
        if caller and (not caller.startswith(TICKET) or self._is_ticket(caller)):
            publisher.reply(tenant, caller, request_id, wire.encode_unaddressed(wire.failure(why)))
        outcome = Outcome(caller=caller, id=request_id, result="error", offset=record.offset)
        self._state.audit.unanswered(tenant, outcome, why, now)
        letter = DeadLetter(
            v=1,
            kind="malformed",
            at=now,
            reason=why,
            tenant=tenant,
            event=value[:_MAX_QUOTED_BYTES].decode(errors="replace"),
            offset=record.offset,
        )
        publisher.dead_letter(letter)

    # Cancels and polls

    def _on_command(self, asker: Waiter, record: Record, forwarded: bool, now: float) -> None:
        state, resolved, value = self._state, asker.resolved, record.value or b""
        if resolved.options.job:
            home = partition_of(resolved.ticket, self._partitions)
            if home != state.number and not forwarded:
                state.publisher.forward(home, resolved.ticket, value, record.timestamp)
            elif state.warm:
                self.jobs.answer_command(asker, now)
            else:
                state.backlog.park(Unready.COLD, record.offset)
        elif resolved.options.kind == "poll":
            raise Refusal("invalid_request", "job: a poll needs one")
        else:
            self._cancel(asker.identity, record.timestamp, now)
            # A cancel has no body to take a fingerprint of, so every partition must see it.
            for other in () if forwarded else set(range(self._partitions)) - {state.number}:
                state.publisher.forward(other, asker.caller, value, record.timestamp)

    def _cancel(self, identity: tuple[str, str, str], timestamp_ms: int, now: float) -> None:
        if waiter := self.flights.waiting.get(identity):
            return self.flights.leave(waiter, CANCELLED, now, urgent=True)
        self._early_cancels[identity] = timestamp_ms
        if len(self._early_cancels) > _MAX_EARLY_CANCELS:
            self._early_cancels.popitem(last=False)

    # Replies of children

    def on_child_reply(
        self,
        reply: WireReply,
        record: Record,
        now: float,
        came_from: ParkingLane | None,
        held: bool,
    ) -> None:
        state, ticket = self._state, ticket_of(reply)
        tenant = (header(record, CHILD_REPLY) or b"").decode(errors="replace")
        cold_ahead = Unready.COLD in state.backlog.lanes and came_from is not Unready.COLD
        if flight := self.flights.by_key.get(ticket):
            if flight.children and flight.plan.resolved.tenant == tenant:
                flight.children.on_reply(reply, record, now)
        elif entity := self.deliveries.entities.get(ticket):
            self.deliveries.on_reply(entity, tenant, reply, record, now)
        elif not held and (cold_ahead or not state.warm):
            state.backlog.park(Unready.COLD, record.offset)  # Its ticket may be parked there.


def child_reply_in(record: Record) -> WireReply | None:
    try:
        is_reply = header(record, CHILD_REPLY) is not None
        return wire.read_reply(record.value or b"") if is_reply else None
    except UNREADABLE:
        return None


def ticket_of(child_reply: WireReply) -> str:
    return child_reply.caller.rpartition(":")[2]


def _is_probe(record: Record) -> bool:
    return header(record, FORWARDED) == PROBE
