"""The events of webhooks and pipelines: drop redeliveries, let a burst settle, and ask once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from ....schemas.errors import Fault, Refusal
from ....schemas.events import wire
from ....schemas.events.public import Source
from ....schemas.events.records import PIECE_BYTES, Record
from ....schemas.events.wire import WireReply
from ....schemas.planning.plan import Plan
from ....schemas.settings.sources import EventSource
from ....schemas.sources.carried import read_carried
from ..flights.children import Children
from ..flights.flight import Waiter
from ..flights.responder import EXPIRED
from ..state.journal import Held
from ..state.lanes import ParkingLane, TicketLane, Unready
from ..state.partition_state import PartitionState
from ..state.rows import HeldEntry
from ..state.stops import Stops
from .entity import SOURCE_LANE, Delivery, Entity, child_id_of, lane_of_source
from .marks import Marks, Place, Receipt
from .refusals import Refusals, is_lasting
from .rendering import plan_of, read_again
from .results import Results

_REPEATED = Fault("duplicate", "This delivery was already received", retryable=False)
_SUPERSEDED = Fault(
    "superseded", "A later event for the same entity took its place", retryable=False
)
_DELIVERY_BYTES = 3000
_ASK_AGAIN_S = 5


class Deliveries:
    """Those of one partition, with entities as the tickets."""

    def __init__(self, state: PartitionState) -> None:
        self._state, self._context, self._timers = state, state.context, state.timers
        self._marks = Marks(state)
        self._results = Results(state, self._marks, on_delivered=self._advance)
        self.refusals = Refusals(state, ask_again=self._ask_again)
        self.entities: dict[str, Entity] = {}

    # Arriving

    def arrive(
        self,
        plan: Plan | None,
        request: Waiter,
        body: bytes,
        record: Record,
        now: float,
        *,
        came_from: ParkingLane | None,
        held: bool,
    ) -> None:
        """With no plan, `body` is `Carried`. `held`: it was admitted, and is in the journal."""
        source, settings = self._source_of(request)
        # Where every event counts, none may overtake another on its way here.
        in_line = bool(source.pipeline) or settings.burst != "latest"
        if not held and (lane := self._lane_to_wait_in(came_from, in_line=in_line)):
            return self._state.backlog.park(lane, record.offset)

        event_name, key = request.event_name(body), request.resolved.ticket
        record_name = f"{record.offset}:{event_name}"
        if (entity := self.entities.get(key)) and record_name in entity.deliveries:
            return  # Read twice.
        carried = None if plan else read_carried(body)
        if carried and bool(carried.origin) != bool(source.pipeline):
            raise Refusal("invalid_request", "body: Only a pipeline's event has an origin")
        asked = self._marks.asked(key)
        entity = entity or Entity(key, asked)
        rivals = [*entity.newest, asked.place] if asked else entity.newest
        if source.redrive_of is None:
            # A record in pieces is read only once it is whole, by when others may have passed it.
            whole = len(record.value or b"") <= PIECE_BYTES and came_from is not Unready.IN_PIECES
            first_read = came_from is None or isinstance(came_from, Unready)
            receipt = self._marks.receive(
                settings,
                request,
                record=record_name,
                rivals=rivals,
                in_order=(whole or in_line) and first_read and not held,
                now=now,
            )
        else:
            receipt = Receipt(Place(source.version, source.redrive_of), record_name)
        delivery = Delivery(
            request=request,
            body=body,
            plan=plan,
            carried=carried,
            source=source,
            settings=settings,
            lane=lane_of_source(source.name, settings.tenant),
            receipt=receipt,
            record=record_name,
            child_id=str(record.offset) if receipt.from_v1 else event_name,
        )
        backlog = self._state.backlog
        if why := self._reason_to_pass_over(delivery, entity, rivals, now):
            self._pass_over(delivery, why, now)
        elif in_line and not held and delivery.lane != came_from and delivery.lane in backlog.lanes:
            backlog.park(delivery.lane, record.offset)
        elif held or self._state.admit(delivery.lane, record.offset, came_from):
            self._admit(entity, delivery, record, now)

    def _source_of(self, request: Waiter) -> tuple[Source, EventSource]:
        source, settings = request.resolved.options.source, self._context.settings
        if source is None:
            raise Refusal("invalid_request", "source: An event needs one")
        found = settings.settings_of(source)
        if found is None or found.tenant != request.resolved.tenant:
            what = (
                f"pipeline {source.pipeline!r}" if source.pipeline else f"webhook {source.name!r}"
            )
            raise Refusal("invalid_request", f"This tenant has no {what}")
        if source.pipeline and request.resolved.options.kind != "event":
            raise Refusal("invalid_request", "kind: A pipeline takes only events")
        return source, found

    def _lane_to_wait_in(self, came_from: ParkingLane | None, *, in_line: bool) -> Unready | None:
        """Deliveries are marked as received in the order of the log, even those that are then
        parked. A redelivery that overtook its original would pass for the latest event."""
        lanes = self._state.backlog.lanes
        if in_line and came_from is None and Unready.IN_PIECES in lanes:
            return Unready.IN_PIECES
        is_behind = Unready.COLD in lanes and came_from in (None, Unready.IN_PIECES)
        return Unready.COLD if is_behind or not self._state.warm else None

    def _reason_to_pass_over(
        self, delivery: Delivery, entity: Entity, rivals: list[Place], now: float
    ) -> Fault | None:
        """A redelivery is dropped only if its original is accounted for: Kafka may have lost it."""
        place, receipt, asked = delivery.place, delivery.receipt, entity.asked
        is_redelivery = receipt.record != delivery.record
        if delivery.is_kept:
            finished = self._marks.is_finished(entity.key, receipt, now)
            is_stale = asked is not None and place.order < asked.deleted
        else:
            finished = (
                asked and asked.place == place and asked.finished_by not in ("", delivery.record)
            )
            is_stale = any(map(place.precedes, rivals))
        has_twin = finished or place in entity.places
        if (has_twin and delivery.source.redrive_of is None) or (is_redelivery and receipt.from_v1):
            return _REPEATED
        if is_stale:
            return _REPEATED if is_redelivery else _SUPERSEDED
        return None

    def _admit(self, entity: Entity, delivery: Delivery, record: Record, now: float) -> None:
        """An event that cannot be rendered is dead-lettered, and takes no other's place."""
        try:
            if delivery.carried and delivery.carried.unread:
                return read_again(self._state, delivery, now)
            if delivery.carried and not delivery.is_tombstone:
                delivery.plan = plan_of(self._context, [delivery])
                # After a change of its template, it must not take the reply to the old request.
                delivery.child_id += delivery.plan.fingerprint[:8]
        except Refusal as refusal:
            self._state.publisher.dead_letter(delivery.dead_letter("webhook", refusal.fault, now))
            return self._pass_over(delivery, refusal.fault, now, result="error")

        delivery.held = Held(HeldEntry.of(record))
        self._state.journal.add(delivery.held)
        rendered = delivery.plan.body if delivery.plan and delivery.carried else b""
        self._results.charge(delivery, _DELIVERY_BYTES + 2 * (len(delivery.body) + len(rendered)))
        self.entities[entity.key] = entity
        if not entity.settling:
            entity.burst_began = now
        while entity.settling and delivery.replaces(entity.settling[-1]):
            entity.remove(older := entity.settling.pop())
            self._pass_over(older, _SUPERSEDED, now)
        entity.add(delivery)
        own = delivery.settings
        settles_at = min(now + own.quiet_ms / 1000, entity.burst_began + own.max_wait_ms / 1000)
        entity.settles_at = settles_at if delivery.source.entity else now
        self._timers.add(entity.settles_at, self._advance, entity)
        if delivery.is_kept and entity.due(now):
            self._timers.add(now, self._advance, entity)

    def _pass_over(self, delivery: Delivery, why: Fault, now: float, result: str = "") -> None:
        outcome = delivery.request.outcome(result or why.code)
        self._state.audit.unanswered(delivery.settings.tenant, outcome, why, now, delivery.plan)
        self._results.release(delivery)

    # Asking

    def _advance(self, entity: Entity, now: float) -> None:
        """Publish the results that are next in order, and ask for what has settled."""
        if entity.advancing or entity.done:
            return  # A result came at once, and the loop below will find it.
        entity.advancing = True
        while True:
            while entity.asking and entity.asking[0].result:
                self._results.publish(entity, entity.asking.popleft(), now)
            if not (count := entity.due(now)):
                break
            delivery = self._begin_asking(entity, count, now)
            if not delivery.result and not delivery.child:
                self._child_of(entity, delivery).send(now)
        entity.advancing = False
        if not entity.deliveries:
            entity.done = True
            del self.entities[entity.key]

    def _begin_asking(self, entity: Entity, count: int, now: float) -> Delivery:
        """The last of these deliveries stands for them all. It may have its result at once."""
        burst = [entity.settling.popleft() for _ in range(count)]
        delivery = entity.last_asked = burst[-1]
        delivery.earlier, delivery.child_id = burst[:-1], child_id_of(burst)
        entity.asking.append(delivery)
        # Kafka has this before it has the result, so no crash lets an older result follow that.
        self._results.note_asked(entity, delivery, now)
        try:
            if delivery.earlier:
                delivery.plan = plan_of(self._context, burst)
        except Refusal as refusal:
            delivery.result, delivery.result_at = wire.failure(refusal.fault), now
        else:
            self._results.answer_at_once(entity, delivery, now)
        return delivery

    def _child_of(self, entity: Entity, delivery: Delivery) -> Children:
        assert delivery.plan is not None
        delivery.child = delivery.child or Children(
            self._state,
            _Parent(
                entity, delivery, self._results, self._context.stops, self.refusals, self._on_result
            ),
            ticket=entity.key,
            plan=delivery.plan,
            id=delivery.child_id,
            offset=delivery.offset,
            trace=delivery.request.trace,
            of_source_event=True,
            packed=delivery.is_packed,
        )
        return delivery.child

    def on_reply(
        self, entity: Entity, tenant: str, reply: WireReply, record: Record, now: float
    ) -> None:
        asked = next((each for each in entity.asking if each.child_id == reply.id), None)
        burst = [asked] if asked else entity.asked_as(reply.id)
        if not burst or tenant != (delivery := burst[-1]).settings.tenant or not delivery.plan:
            return
        if not asked and not entity.asking and burst[0] is entity.settling[0]:
            self._begin_asking(entity, len(burst), now)
        elif not asked and delivery.settings.burst == "all":
            return
        if delivery.result:
            return self._advance(entity, now)
        child = self._child_of(entity, delivery)
        if reply.error and is_lasting(delivery, reply):
            return self.refusals.add(entity, delivery, reply.error.message, now)
        self.refusals.let_through(delivery, now)
        child.on_reply(reply, record, now)

    def _ask_again(self, entity: Entity, delivery: Delivery, now: float) -> None:
        if delivery.child and not delivery.result:
            delivery.child.close()
            delivery.child = None
            self._child_of(entity, delivery).send(now)

    def _on_result(self, entity: Entity, now: float) -> None:
        if entity.settling and entity.settling[0].is_kept:
            # In a takeover the replies to those may be read next, and they need not be sent again.
            self._timers.add(now, self._advance, entity)
        else:
            self._advance(entity, now)

    def probe_children(self, now: float) -> None:
        for entity in self.entities.values():
            for delivery in entity.deliveries.values():
                if delivery.child:
                    delivery.child.probe_later(now)

    def stop(self, entity: Entity, now: float) -> None:
        """End what is being asked for, if an operator has cancelled it."""
        for delivery in list(entity.asking):
            child = None if delivery.result else delivery.child
            if child and (why := _reason_to_stop(self._context.stops, delivery)):
                child.cancel(now)
                child.done, delivery.result, delivery.result_at = True, wire.failure(why), now
        self._advance(entity, now)

    def unfinished(self) -> Counter[str]:
        """How many events are in memory or parked, by the name of their source."""
        counts = Counter[str]()
        for lane, parked in self._state.backlog.counts.items():
            if isinstance(lane, TicketLane):
                counts[lane.model.removeprefix(SOURCE_LANE)] += parked
        for entity in self.entities.values():
            for first in islice(entity.deliveries.values(), 1):
                counts[first.source.name] += len(entity.deliveries)
        return counts

    def disown(self) -> None:
        for entity in self.entities.values():
            for delivery in entity.deliveries.values():
                self._results.release(delivery)
        self.entities.clear()


def _reason_to_stop(stops: Stops, delivery: Delivery) -> Fault | None:
    request = delivery.request
    return stops.reason(request.resolved, caller=request.caller, sent_at=request.sent_at)


@dataclass(slots=True)
class _Parent:
    """Of one delivery's child."""

    entity: Entity
    delivery: Delivery
    results: Results
    stops: Stops
    refusals: Refusals
    on_result: Callable[[Entity, float], None]

    def retry_after_s(self, ticket: str, code: str) -> float | None:
        # The sender was told 202, or the offset was committed, so nobody else will try again.
        return _ASK_AGAIN_S if code in ("shed", "lost") else None

    def deadline_of(self, ticket: str, now: float) -> float | None:
        why, request = _reason_to_stop(self.stops, self.delivery), self.delivery.request
        if not why and request.deadline > now:
            return request.deadline
        if not why and self.refusals.may_outlast_deadline(self.entity, self.delivery):
            return now + request.resolved.timeout_s
        self.on_child_result(ticket, wire.failure(why or EXPIRED), at=now, now=now)
        return None

    def charge_ticket(self, ticket: str, size: int) -> None:
        self.results.charge(self.delivery, size)

    def on_child_part(self, ticket: str, attempt: str, data: bytes) -> None:
        """A result is delivered whole."""

    def on_child_result(self, ticket: str, result: WireReply, at: float, now: float) -> None:
        delivery, entity = self.delivery, self.entity
        if delivery.child:
            delivery.child.done = True
        delivery.result, delivery.result_at = result, at
        self.on_result(entity, now)
