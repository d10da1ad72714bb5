"""Webhook deliveries: drop redeliveries, let a burst settle, ask once, and deliver the result.

Each entity is a ticket that asks for one delivery at a time and calls back for one at a time,
which keeps its results in order. Its marks outlast it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import msgspec

from ....dispatch.callbacks import PUT_OFF
from ....schemas.bodies.fingerprint import digest
from ....schemas.errors import Fault, Refusal, fault
from ....schemas.events import wire
from ....schemas.events.public import Source
from ....schemas.events.records import PIECE_BYTES, Record
from ....schemas.events.wire import Parts, WireReply
from ....schemas.planning.plan import Lane, Plan
from ....schemas.settings.models import Webhook
from ....schemas.stored.answer import from_reply
from ....schemas.stored.audit import AuditRecord, DeadLetter
from ..context import Callback
from ..flights.children import BROKEN, RESEND_AFTER_S
from ..flights.flight import Waiter, name_of
from ..flights.table import EXPIRED
from ..state.journal import Held
from ..state.lanes import COLD
from .marks import Asked, Marks, Place, Receipt, repeats_bytes

if TYPE_CHECKING:
    from ..partition import Partition

_REPEATED = Fault("duplicate", "This delivery was already received", False)
_SUPERSEDED = Fault("superseded", "A later event for the same entity took its place", False)
_DELIVERY_BYTES = 3000
_SHED_WAIT_S = 5
_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 600


@dataclass(slots=True, eq=False)
class Delivery:
    plan: Plan
    request: Waiter
    source: Source
    hook: Webhook
    receipt: Receipt
    record: str  # Names its record: its offset, and what it holds.
    child_id: str  # The same after a crash, so that asking twice is one request.
    held: list[Held] = field(default_factory=list[Held])
    size: int = 0
    parts: Parts = field(default_factory=Parts)
    result: WireReply | None = None
    result_at: float = 0
    done: bool = False

    @property
    def offset(self) -> int:
        return self.request.offset

    @property
    def place(self) -> Place:
        return self.receipt.place

    @property
    def lane(self) -> Lane:
        return Lane("", f"webhook {self.source.webhook}", self.hook.tenant, 0)


@dataclass(slots=True, eq=False)
class Entity:
    key: str
    next: Delivery | None = None  # The latest of a burst that has not settled.
    asking: Delivery | None = None
    telling: Delivery | None = None  # The latest with a result that the receiver has yet to take.
    trying: Delivery | None = None  # The one whose callback is on its way.
    last_asked: Delivery | None = None
    burst_began: float = 0
    due: float = 0
    done: bool = False

    @property
    def deliveries(self) -> set[Delivery]:
        return {each for each in (self.next, self.asking, self.telling, self.trying) if each}

    @property
    def offset(self) -> int:
        return max((each.offset for each in self.deliveries), default=-1)


class Deliveries:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._world = partition, partition.world
        self._post, self._timers = partition.post, partition.timers
        self._marks = Marks(self._world.answers, self._post)
        self.entities: dict[str, Entity] = {}

    # Arriving

    def arrive(
        self,
        plan: Plan,
        request: Waiter,
        record: Record,
        now: float,
        came_from: Lane | None,
        held: bool,
    ) -> None:
        """`held`: it comes from the journal, having been admitted before."""
        source, partition = plan.resolved.options.source, self._partition
        assert source is not None
        hook = self._world.settings.webhooks.get(source.webhook)
        if hook is None or hook.tenant != plan.resolved.tenant:
            raise Refusal("invalid_request", f"This tenant has no webhook {source.webhook!r}")
        # Deliveries are marked as received in the order of the log, even those that are then
        # parked. A redelivery that overtook its original would pass for the latest event.
        if COLD in partition.backlog.lanes and came_from != COLD and not held:
            return partition.backlog.park(COLD, record.offset)
        key, name = plan.resolved.ticket, name_of(request, plan)
        own = f"{record.offset}:{name}"
        entity = self.entities.get(key) or Entity(key)
        others = entity.deliveries
        if any(each.record == own for each in others):
            return  # Read twice.
        asked = self._marks.asked(key)
        rivals = [each.place for each in others] + ([asked.place] if asked else [])
        if source.redrive_of is None:
            # A record in pieces is read only once it is whole, by when others have passed it.
            whole = len(record.value or b"") <= PIECE_BYTES
            in_order = whole and not held and came_from in (None, COLD)
            receipt = self._marks.receive(
                hook, request, own, rivals, in_order=in_order, since=partition.marks_since, now=now
            )
        else:
            receipt = Receipt(Place(source.version, source.redrive_of), own)
        child_id = str(record.offset) if receipt.from_v1 else name
        delivery = Delivery(
            plan=plan,
            request=request,
            source=source,
            hook=hook,
            receipt=receipt,
            record=own,
            child_id=child_id,
        )

        # A redelivery is dropped only if its original is accounted for: Kafka may have lost that.
        is_redelivery, place = receipt.record != own, receipt.place
        finished = asked and asked.place == place and asked.finished_by not in ("", own)
        has_twin = finished or any(each.place == place for each in others)
        if (has_twin and source.redrive_of is None) or (is_redelivery and receipt.from_v1):
            self._pass_over(delivery, _REPEATED, now)
        elif any(map(place.precedes, rivals)):
            self._pass_over(delivery, _REPEATED if is_redelivery else _SUPERSEDED, now)
        elif held or partition.admits(delivery.lane, record, came_from):
            self._join_burst(entity, delivery, record, now)

    def _join_burst(self, entity: Entity, delivery: Delivery, record: Record, now: float) -> None:
        key, hook = entity.key, delivery.hook
        self._hold(delivery, record, _DELIVERY_BYTES + 2 * len(delivery.plan.body))
        self.entities[key] = entity
        if entity.next:
            self._pass_over(entity.next, _SUPERSEDED, now)
        else:
            entity.burst_began = now
        entity.next = delivery
        settles = min(now + hook.quiet_ms / 1000, entity.burst_began + hook.max_wait_ms / 1000)
        entity.due = settles if delivery.source.entity else now
        self._timers.add(entity.due, self._advance, entity)

    # Asking

    def _advance(self, entity: Entity, now: float) -> None:
        """Ask for the next delivery if its burst has settled and the last has its result."""
        if entity.next and not entity.asking and now >= entity.due:
            self._ask(self._begin(entity, now), now)
        elif not entity.deliveries:
            entity.done = True
            del self.entities[entity.key]

    def _begin(self, entity: Entity, now: float) -> Delivery:
        delivery = entity.next
        assert delivery is not None
        entity.asking, entity.last_asked, entity.next = delivery, delivery, None
        # Kafka has this before it has the result, so no crash lets an older result follow that.
        self._marks.note_asked(entity.key, Asked(delivery.place), delivery.hook, now)
        return delivery

    def _ask(self, delivery: Delivery, now: float, probe: bool = False) -> None:
        tickets, request = self._partition.tickets, delivery.request
        if delivery.result:
            return
        if request.deadline <= now:
            return self._landed(delivery, wire.failure(EXPIRED), now, now)
        try:
            (child,) = tickets.plans(delivery.plan, request.deadline, now)
        except Refusal as refusal:
            return self._landed(delivery, wire.failure(refusal.fault), now, now)
        tickets.send(request.resolved.ticket, delivery.child_id, child, request.trace, now, probe)

    def resend_soon(self, now: float) -> None:
        for entity in self.entities.values():
            if entity.asking:
                self._timers.add(
                    now + RESEND_AFTER_S, partial(self._ask, probe=True), entity.asking
                )

    def on_reply(
        self, entity: Entity, tenant: str, reply: WireReply, record: Record, now: float
    ) -> None:
        delivery = entity.asking or entity.next
        if not delivery or tenant != delivery.hook.tenant or reply.id != delivery.child_id:
            return
        if delivery is entity.next:  # A former owner had already asked.
            self._begin(entity, now)
        # The sender was told 202, and will not try again itself.
        if reply.error and reply.error.code in ("shed", "lost"):
            return self._timers.add(now + _SHED_WAIT_S, self._ask, delivery)
        self._hold(delivery, record, 2 * len(record.value or b""))
        if reply.status == "part":
            delivery.parts.add(reply)
        else:
            result = delivery.parts.whole(reply) or wire.failure(BROKEN)
            self._landed(delivery, result, record.timestamp / 1000, now)

    def _landed(self, delivery: Delivery, result: WireReply, at: float, now: float) -> None:
        plan, request = delivery.plan, delivery.request
        source = delivery.source.model_dump(exclude_none=True, exclude={"redrive_of"})
        source["sequence"] = delivery.place.order
        result = msgspec.structs.replace(result, id="", caller="", source=source)
        delivery.result, delivery.result_at = result, at
        tails = wire.encode_unaddressed(result)
        self._post.reply(plan.resolved.tenant, request.caller, request.id, tails, durably=True)

        told = [request.outcome(result.status if result.error else result.served or "called")]
        record = AuditRecord(
            v=1,
            kind="ticket",
            at=now,
            tenant=plan.resolved.tenant,
            requests=told,
            partition=self._partition.number,
        )
        record.fingerprint, record.flight = plan.fingerprint, result.flight or ""
        record.url, record.model = plan.resolved.options.url, plan.lane.model
        record.describe(from_reply(result))
        record.child_id = delivery.child_id
        self._partition.audit.records.append(record)
        if result.error:
            self._dead_letter(delivery, "webhook", result.error, now)

        entity = self.entities[plan.resolved.ticket]
        if entity.telling and entity.telling is not entity.trying:
            self._release(entity.telling)  # It was waiting to retry, and is now out of date.
        entity.asking = None
        if delivery.hook.callback_url:
            entity.telling = delivery
            self._call_back(delivery, now)
        else:
            self._finish(entity, delivery, now)
        self._advance(entity, now)

    # Calling back

    def _call_back(self, delivery: Delivery, now: float) -> None:
        request, source = delivery.request, delivery.source
        entity = self.entities[request.resolved.ticket]
        if entity.trying:
            return
        entity.trying = delivery
        assert delivery.result is not None
        payload = msgspec.structs.replace(delivery.result, id=request.id, caller=request.caller)
        # One id for all tries, but a new one for a redrive, whose result may differ.
        redrive = source.redrive_of is not None and request.offset
        identity = source.identity
        if repeats_bytes(delivery.hook, source) and not delivery.receipt.from_v1:
            identity += f"#{delivery.place.order}"
        name = digest("callback", request.resolved.tenant, source.webhook, identity, redrive)
        done = partial(self._called_back, entity, delivery)
        fields = source.webhook, f"msg_{name[:32]}", wire.encode(payload)
        self._world.call_back(Callback(*fields, lambda: not delivery.done, done))

    def _called_back(self, entity: Entity, delivery: Delivery, failure: str, now: float) -> None:
        if delivery.done:
            return
        entity.trying, age_s = None, now - delivery.result_at
        if entity.telling and entity.telling is not delivery:
            self._release(delivery)
            self._call_back(entity.telling, now)
        elif failure == PUT_OFF:
            self._timers.add(now + _SHORTEST_BACKOFF_S, self._call_back, delivery)
        elif failure and age_s < delivery.hook.callback_retry_s:
            # The wait follows from the result's age, so it carries on through a restart.
            wait_s = min(max(_SHORTEST_BACKOFF_S, age_s / 2), _LONGEST_BACKOFF_S)
            self._timers.add(now + wait_s, self._call_back, delivery)
        else:
            if failure:
                why = fault("unavailable", f"The callback was not accepted: {failure}")
                self._dead_letter(delivery, "callback", why, now)
            entity.telling = None
            self._finish(entity, delivery, now)
            self._advance(entity, now)

    # Bookkeeping

    def _finish(self, entity: Entity, delivery: Delivery, now: float) -> None:
        if entity.last_asked is delivery:
            asked = Asked(delivery.place, finished_by=delivery.record)
            self._marks.note_asked(entity.key, asked, delivery.hook, now)
        self._release(delivery)

    def _hold(self, delivery: Delivery, record: Record, size: int) -> None:
        delivery.held.append(held := Held.of(record))
        self._partition.journal.add(held)
        delivery.size += size
        self._world.memory.charge(delivery.lane, size)

    def _release(self, delivery: Delivery) -> None:
        delivery.done = True
        self._world.memory.charge(delivery.lane, -delivery.size)
        for held in delivery.held:
            # Found again without its result, it would be asked for again.
            self._partition.journal.finish(held, urgent=delivery.result is not None)

    def _pass_over(self, delivery: Delivery, why: Fault, now: float) -> None:
        plan, outcome = delivery.plan, delivery.request.outcome(why.code)
        self._partition.audit.unanswered(plan.resolved.tenant, outcome, why, now, plan)
        self._release(delivery)

    def _dead_letter(
        self, delivery: Delivery, kind: Literal["webhook", "callback"], why: Fault, now: float
    ) -> None:
        plan, request = delivery.plan, delivery.request
        event = wire.write_event(request.id, request.caller, plan.resolved.raw, plan.body).decode()
        letter = DeadLetter(v=1, kind=kind, at=now, reason=why)
        letter.tenant, letter.event, letter.offset = (
            plan.resolved.tenant,
            event,
            delivery.place.order,
        )
        letter.flight = (delivery.result and delivery.result.flight) or ""
        letter.waiters = [request.outcome("error")]
        self._post.dead_letter(letter)

    def disown(self) -> None:
        for entity in self.entities.values():
            for delivery in entity.deliveries:
                self._release(delivery)
        self.entities.clear()
