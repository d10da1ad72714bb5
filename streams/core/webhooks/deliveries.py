"""Webhook deliveries: drop redeliveries, let a burst settle, ask once, and deliver the result."""

from __future__ import annotations

from functools import partial

import msgspec

from ....schemas.errors import Fault, Refusal, fault
from ....schemas.events import wire
from ....schemas.events.records import PIECE_BYTES, Record
from ....schemas.events.wire import WireReply
from ....schemas.planning.plan import Plan
from ....schemas.stored.answer import from_reply
from ....schemas.stored.audit import AuditRecord
from ..flights.children import Children
from ..flights.flight import Waiter
from ..flights.responder import EXPIRED
from ..state.context import Callback
from ..state.journal import Held
from ..state.lanes import ParkingLane, Unready
from ..state.partition_state import PartitionState
from ..state.rows import HeldEntry
from .entity import Delivery, Entity
from .marks import Asked, Marks, Place, Receipt

_REPEATED = Fault("duplicate", "This delivery was already received", retryable=False)
_SUPERSEDED = Fault(
    "superseded", "A later event for the same entity took its place", retryable=False
)
_DELIVERY_BYTES = 3000
_ASK_AGAIN_S = 5
_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 600


class Deliveries:
    """Those of one partition. It is the parent of their children, with entities as the tickets."""

    def __init__(self, state: PartitionState) -> None:
        self._state, self._context = state, state.context
        self._publisher, self._timers = state.publisher, state.timers
        self._marks = Marks(state)
        self.entities: dict[str, Entity] = {}

    # Arriving

    def arrive(
        self,
        plan: Plan,
        request: Waiter,
        record: Record,
        now: float,
        *,
        came_from: ParkingLane | None,
        held: bool,
    ) -> None:
        """`held`: it comes from the journal, having been admitted before."""
        source, state = plan.resolved.options.source, self._state
        assert source is not None
        hook = self._context.settings.webhooks.get(source.webhook)
        if hook is None or hook.tenant != plan.resolved.tenant:
            raise Refusal("invalid_request", f"This tenant has no webhook {source.webhook!r}")
        # Deliveries are marked as received in the order of the log, even those that are then
        # parked. A redelivery that overtook its original would pass for the latest event.
        if Unready.COLD in state.backlog.lanes and came_from is not Unready.COLD and not held:
            return state.backlog.park(Unready.COLD, record.offset)

        event_name = request.event_name(plan)
        record_name = f"{record.offset}:{event_name}"
        entity = self.entities.get(plan.resolved.ticket) or Entity(plan.resolved.ticket)
        if any(each.record == record_name for each in entity.deliveries):
            return  # Read twice.
        asked = self._marks.asked(entity.key)
        if source.redrive_of is None:
            # A record in pieces is read only once it is whole, by when others have passed it.
            whole = len(record.value or b"") <= PIECE_BYTES
            receipt = self._marks.receive(
                hook,
                request,
                record=record_name,
                rivals=_rivals(entity, asked),
                in_order=whole and not held and came_from in (None, Unready.COLD),
                now=now,
            )
        else:
            receipt = Receipt(Place(source.version, source.redrive_of), record_name)
        delivery = Delivery(
            plan=plan,
            request=request,
            source=source,
            hook=hook,
            receipt=receipt,
            record=record_name,
            child_id=str(record.offset) if receipt.from_v1 else event_name,
        )
        if why := _reason_to_pass_over(delivery, entity, asked):
            self._pass_over(delivery, why, now)
        elif held or state.admit(delivery.lane, record.offset, came_from):
            self._join_burst(entity, delivery, record, now)

    def _join_burst(self, entity: Entity, delivery: Delivery, record: Record, now: float) -> None:
        delivery.held = Held(HeldEntry.of(record))
        self._state.journal.add(delivery.held)
        self._charge(delivery, _DELIVERY_BYTES + 2 * len(delivery.plan.body))
        self.entities[entity.key] = entity
        if entity.settling:
            self._pass_over(entity.settling, _SUPERSEDED, now)
        else:
            entity.burst_began = now
        entity.settling, hook = delivery, delivery.hook
        settles_at = min(now + hook.quiet_ms / 1000, entity.burst_began + hook.max_wait_ms / 1000)
        entity.settles_at = settles_at if delivery.source.entity else now
        self._timers.add(entity.settles_at, self._advance, entity)

    # Asking

    def _advance(self, entity: Entity, now: float) -> None:
        """Ask for the next delivery if its burst has settled and the last has its result."""
        if entity.settling and not entity.asking and now >= entity.settles_at:
            self._begin_asking(entity, entity.settling, now).send(now)
        elif not entity.deliveries:
            entity.done = True
            del self.entities[entity.key]

    def _begin_asking(self, entity: Entity, delivery: Delivery, now: float) -> Children:
        entity.asking, entity.last_asked, entity.settling = delivery, delivery, None
        # Kafka has this before it has the result, so no crash lets an older result follow that.
        self._marks.note_asked(entity.key, Asked(delivery.place), delivery.hook, now)
        delivery.child = Children(
            self._state,
            self,
            ticket=entity.key,
            plan=delivery.plan,
            id=delivery.child_id,
            offset=delivery.offset,
            trace=delivery.request.trace,
        )
        return delivery.child

    def on_reply(
        self, entity: Entity, tenant: str, reply: WireReply, record: Record, now: float
    ) -> None:
        delivery = entity.asking or entity.settling
        if delivery and tenant == delivery.hook.tenant and reply.id == delivery.child_id:
            # If it is still settling here, a former owner had already asked.
            child = delivery.child or self._begin_asking(entity, delivery, now)
            child.on_reply(reply, record, now)

    def probe_children(self, now: float) -> None:
        for entity in self.entities.values():
            if entity.asking and entity.asking.child:
                entity.asking.child.probe_later(now)

    def stop(self, entity: Entity, now: float) -> None:
        """End what is being asked for, if an operator has cancelled it."""
        delivery = entity.asking
        if delivery and delivery.child and (why := self._reason_to_stop(delivery)):
            delivery.child.cancel(now)
            self.on_child_result(entity.key, wire.failure(why), at=now, now=now)

    def _reason_to_stop(self, delivery: Delivery) -> Fault | None:
        request, stops = delivery.request, self._context.stops
        return stops.reason(request.resolved, caller=request.caller, sent_at=request.sent_at)

    # As the parent of children

    def retry_after_s(self, ticket: str, code: str) -> float | None:
        # The sender was told 202, and will not try again itself.
        return _ASK_AGAIN_S if code in ("shed", "lost") else None

    def deadline_of(self, ticket: str, now: float) -> float | None:
        why = self._reason_to_stop(delivery := self._asking(ticket))
        if not why and delivery.request.deadline > now:
            return delivery.request.deadline
        self.on_child_result(ticket, wire.failure(why or EXPIRED), at=now, now=now)
        return None

    def charge_ticket(self, ticket: str, size: int) -> None:
        self._charge(self._asking(ticket), size)

    def on_child_part(self, ticket: str, attempt: str, data: bytes) -> None:
        """A result is delivered whole."""

    def on_child_result(self, ticket: str, result: WireReply, at: float, now: float) -> None:
        entity, delivery = self.entities[ticket], self._asking(ticket)
        if delivery.child:
            delivery.child.done = True
        source = delivery.source.model_dump(exclude_none=True, exclude={"redrive_of"})
        source["sequence"] = delivery.place.order
        result = msgspec.structs.replace(result, id="", caller="", source=source)
        delivery.result, delivery.result_at = result, at
        self._publish(delivery, result, now)

        if entity.undelivered and entity.undelivered is not entity.calling_back:
            self._release(entity.undelivered)  # It was waiting to retry, and is now out of date.
        entity.asking = None
        if delivery.hook.callback_url:
            entity.undelivered = delivery
            self._call_back(delivery, now)
        else:
            self._finish(entity, delivery, now)
        self._advance(entity, now)

    def _asking(self, ticket: str) -> Delivery:
        delivery = self.entities[ticket].asking
        assert delivery is not None
        return delivery

    def _publish(self, delivery: Delivery, result: WireReply, now: float) -> None:
        plan, request, tenant = delivery.plan, delivery.request, delivery.hook.tenant
        encoded = wire.encode_unaddressed(result)
        self._publisher.reply(tenant, request.caller, request.id, encoded, durably=True)
        record = AuditRecord(
            v=1,
            kind="ticket",
            at=now,
            tenant=tenant,
            requests=[
                request.outcome(result.status if result.error else result.served or "called")
            ],
            partition=self._state.number,
            fingerprint=plan.fingerprint,
            flight=result.flight or "",
            url=plan.resolved.options.url,
            model=plan.lane.model,
            child_id=delivery.child_id,
        )
        record.describe(from_reply(result))
        self._state.audit.records.append(record)
        if result.error:
            self._publisher.dead_letter(delivery.dead_letter("webhook", result.error, now))

    # Calling back

    def _call_back(self, delivery: Delivery, now: float) -> None:
        entity = self.entities[delivery.plan.resolved.ticket]
        if entity.calling_back:
            return
        entity.calling_back = delivery
        callback = Callback(
            webhook=delivery.source.webhook,
            id=delivery.callback_id,
            payload=delivery.callback_payload,
            is_wanted=lambda: not delivery.done,
            on_put_off=partial(self._after_callback, entity, delivery, None),
            on_tried=partial(self._after_callback, entity, delivery),
        )
        self._context.call_back(callback)

    def _after_callback(
        self, entity: Entity, delivery: Delivery, failure: str | None, now: float
    ) -> None:
        """`failure` is empty if the receiver took it, and None if it was not tried."""
        if delivery.done:
            return
        entity.calling_back, age_s = None, now - delivery.result_at
        if entity.undelivered and entity.undelivered is not delivery:
            self._release(delivery)
            self._call_back(entity.undelivered, now)
        elif failure is None:
            self._timers.add(now + _SHORTEST_BACKOFF_S, self._call_back, delivery)
        elif failure and age_s < delivery.hook.callback_retry_s:
            # The wait follows from the result's age, so it carries on through a restart.
            wait_s = min(max(_SHORTEST_BACKOFF_S, age_s / 2), _LONGEST_BACKOFF_S)
            self._timers.add(now + wait_s, self._call_back, delivery)
        else:
            if failure:
                why = fault("unavailable", f"The callback was not accepted: {failure}")
                self._publisher.dead_letter(delivery.dead_letter("callback", why, now))
            entity.undelivered = None
            self._finish(entity, delivery, now)
            self._advance(entity, now)

    # Ending

    def _finish(self, entity: Entity, delivery: Delivery, now: float) -> None:
        if entity.last_asked is delivery:
            asked = Asked(delivery.place, finished_by=delivery.record)
            self._marks.note_asked(entity.key, asked, delivery.hook, now)
        self._release(delivery)

    def _pass_over(self, delivery: Delivery, why: Fault, now: float) -> None:
        outcome = delivery.request.outcome(why.code)
        self._state.audit.unanswered(delivery.hook.tenant, outcome, why, now, delivery.plan)
        self._release(delivery)

    def _charge(self, delivery: Delivery, size: int) -> None:
        delivery.size += size
        self._context.memory.charge(delivery.lane, size)

    def _release(self, delivery: Delivery) -> None:
        delivery.done = True
        self._context.memory.charge(delivery.lane, -delivery.size)
        # Found in the table again without its result, it would be asked for again.
        urgent = delivery.result is not None
        if delivery.held:
            self._state.journal.finish(delivery.held, urgent)
        if delivery.child:
            delivery.child.close(urgent=urgent)

    def disown(self) -> None:
        for entity in self.entities.values():
            for delivery in entity.deliveries:
                self._release(delivery)
        self.entities.clear()


def _rivals(entity: Entity, asked: Asked | None) -> list[Place]:
    return [each.place for each in entity.deliveries] + ([asked.place] if asked else [])


def _reason_to_pass_over(delivery: Delivery, entity: Entity, asked: Asked | None) -> Fault | None:
    """A redelivery is dropped only if its original is accounted for: Kafka may have lost that."""
    place, receipt = delivery.place, delivery.receipt
    is_redelivery = receipt.record != delivery.record
    finished = asked and asked.place == place and asked.finished_by not in ("", delivery.record)
    has_twin = finished or any(each.place == place for each in entity.deliveries)
    if (has_twin and delivery.source.redrive_of is None) or (is_redelivery and receipt.from_v1):
        return _REPEATED
    if any(map(place.precedes, _rivals(entity, asked))):
        return _REPEATED if is_redelivery else _SUPERSEDED
    return None
