"""One partition of `requests`: each record is answered, joined, forwarded, parked or refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import msgspec

from ..schemas import wire
from ..schemas.answer import Answer
from ..schemas.audit import DeadLetter, Outcome
from ..schemas.cache import Cached
from ..schemas.errors import Fault, Refusal
from ..schemas.plan import Lane, Plan
from ..schemas.records import CHILD_REPLY, FORWARDED, Record, header, piece_of
from ..schemas.topics import partition_of
from ..schemas.wire import TICKET
from . import deliveries, flights
from .auditor import Auditor
from .flight import Waiter
from .journal import Journal
from .lanes import COLD, LARGE, Backlog
from .post import Post
from .tickets import Tickets
from .timers import Timers
from .world import World

_TICKET_CALLER = re.compile(rf"{TICKET}([0-9]{{1,6}}):([0-9a-f]{{64}})")
_MAX_QUOTED_BYTES = 100_000


class Partition:
    def __init__(self, world: World, number: int, position: int) -> None:
        self.world, self.number = world, number
        self.position = position  # The next offset to read.
        self.committed = position
        self.owned = True
        self.warm = True  # Long-lived answers have been loaded.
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
        return self.position > self.committed or self.journal.busy or bool(self.audit.records)

    def take(self, records: Iterable[Record], now: float) -> None:
        for record in records:
            if record.offset >= self.position:
                self.position = record.offset + 1
                self.read(record, now)

    def unpark(self, lane: Lane, records: Mapping[int, Record | None], now: float) -> None:
        self.backlog.remove(lane, records)
        for offset, record in records.items():
            if record:
                self.read(record, now, lane)
            else:
                why = Refusal("invalid_request", "The record, or a piece of it, is not in Kafka")
                self.post.dead_letter(DeadLetter(1, "malformed", now, why.fault, offset=offset))

    def read(self, record: Record, now: float, came_from: Lane | None = None) -> None:
        """Handle one record. One that comes back from a lane is not parked there again."""
        routed = False
        if record.headers:
            if piece := piece_of(record):
                if piece[1] + 1 == piece[2]:
                    self.backlog.park(LARGE, record.offset)
                return
            if (tenant := header(record, CHILD_REPLY)) is not None:
                return self._on_child_reply(tenant, record, now, came_from)
            routed = header(record, FORWARDED) is not None
        try:
            self._on_event(record, routed, now, came_from)
        except Refusal as refusal:
            self._refuse(record, refusal.fault, now)

    def _on_event(self, record: Record, routed: bool, now: float, came_from: Lane | None) -> None:
        value = record.value or b""
        request_id, caller, options, body, deadline, trace = wire.read_event(value)
        if caller.startswith(TICKET) and not (routed and self._is_ticket(caller)):
            raise Refusal("invalid_request", f"caller: may not begin with {TICKET}")
        terms = self._planner.terms(options)
        if deadline is None:
            # A producer's clock that runs ahead must not stretch the deadline.
            sent = record.timestamp / 1000
            deadline = (sent if 0 < sent < now else now) + terms.timeout_s
        else:
            self._planner.check_timeout(deadline - now)
            if terms.options.timeout_s is not None:
                deadline = min(deadline, record.timestamp / 1000 + terms.timeout_s)
        waiter = Waiter(record.offset, caller, request_id, deadline, terms, "", trace)
        if terms.options.kind != "request":
            return self._on_command(waiter, record, routed, now)

        plan = self._planner.plan(options, body)
        waiter.shape = plan.shape
        key = plan.key(caller, request_id)
        home = plan.partition if key is plan.fingerprint else partition_of(key, self._partitions)
        if home != self.number and not routed:
            self.post.forward(home, key, value, record.timestamp)
        elif plan.kept and not self.warm:
            self.backlog.park(COLD, record.offset)
        elif terms.options.source:
            self.deliveries.arrive(plan, waiter, record, now, came_from)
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
            own.refuse(plan, waiter, flights.EXPIRED, now)
            job = plan.terms.options.job
            if job and key not in own.by_key and not self.world.answers.find(key, kept=True):
                self.tickets.end(plan.terms, flights.EXPIRED, now)
        elif own.early_cancels and own.early_cancels.pop(waiter.identity, -1) >= record.timestamp:
            own.refuse(plan, waiter, flights.CANCELLED, now)
        elif not own.answer_at_once(key, plan, waiter, now) and self.admits(
            flights.lane_of(plan), record, came_from
        ):
            own.arrive(key, plan, waiter, now)

    def admits(self, lane: Lane, record: Record, came_from: Lane | None) -> bool:
        if lane == came_from or self.backlog.admits(lane):
            return True
        self.backlog.park(lane, record.offset)
        return False

    def _on_command(self, asker: Waiter, record: Record, routed: bool, now: float) -> None:
        terms, value = asker.terms, record.value or b""
        if terms.options.job:
            home = partition_of(terms.ticket, self._partitions)
            if home != self.number and not routed:
                self.post.forward(home, terms.ticket, value, record.timestamp)
            elif self.warm:
                self.tickets.ask(asker, now)
            else:
                self.backlog.park(COLD, record.offset)
        elif terms.options.kind == "poll":
            raise Refusal("invalid_request", "job: a poll needs one")
        else:
            self.flights.cancel(asker.identity, record.timestamp, now)
            # A cancel has no body to take a fingerprint of, so every partition must see it.
            for other in () if routed else set(range(self._partitions)) - {self.number}:
                self.post.forward(other, asker.caller, value, record.timestamp)

    def _is_ticket(self, caller: str) -> bool:
        found = _TICKET_CALLER.fullmatch(caller)
        return bool(found and int(found[1]) < self._partitions)

    def _on_child_reply(
        self, tenant: bytes, record: Record, now: float, came_from: Lane | None
    ) -> None:
        try:
            reply = wire.read_reply(record.value or b"")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        key = reply.caller.rpartition(":")[2]
        if flight := self.flights.by_key.get(key):
            if flight.plan.terms.tenant.encode() == tenant:
                self.tickets.on_reply(flight, reply, record, now)
        elif entity := self.deliveries.entities.get(key):
            self.deliveries.on_reply(entity, tenant.decode(errors="replace"), reply, record, now)
        elif COLD in self.backlog.lanes and came_from != COLD:
            self.backlog.park(COLD, record.offset)  # Its ticket may be there.

    def _refuse(self, record: Record, why: Fault, now: float) -> None:
        value = record.value or b""
        tenant, caller, request_id = wire.sender_of(value)
        if caller and (not caller.startswith(TICKET) or self._is_ticket(caller)):
            self.post.reply(tenant, caller, request_id, wire.tails(wire.failure(why)))
        outcome = Outcome(caller, request_id, "error", record.offset)
        self.audit.unanswered(tenant, outcome, why, now)
        event = value[:_MAX_QUOTED_BYTES].decode(errors="replace")
        letter = DeadLetter(1, "malformed", now, why, tenant, event, offset=record.offset)
        self.post.dead_letter(letter)

    def awaits(self, answer: Answer) -> bool:
        """Whether this is word of a flight that a former owner was left to finish."""
        flight = self.flights.by_key.get(answer.key)
        if flight is None or flight.launched:
            return False
        in_time = answer.partition == self.number and flight.first < answer.through
        return flight.id == answer.flight or in_time

    def on_result(self, answer: Answer, now: float) -> None:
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
