"""Webhook deliveries: drop redeliveries, let a burst settle, ask once, and deliver the result.

Each entity is a ticket that asks for one delivery at a time and calls back for one at a time,
which keeps its results in order. Two kinds of mark outlast it: which deliveries were received,
and which was the last to be asked for.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import msgspec

from ..dispatch.callbacks import PUT_OFF
from ..schemas import wire
from ..schemas.answer import Answer, from_reply
from ..schemas.audit import AuditRecord, DeadLetter
from ..schemas.errors import Fault, Refusal, fault
from ..schemas.events import Source
from ..schemas.fingerprint import digest
from ..schemas.plan import Lane, Plan
from ..schemas.records import Record
from ..schemas.settings import DAY_S, Webhook
from ..schemas.wire import Parts, WireReply
from .flight import Waiter
from .flights import EXPIRED
from .journal import Held
from .lanes import COLD
from .tickets import BROKEN
from .world import Callback

if TYPE_CHECKING:
    from .partition import Partition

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
    held: list[Held]
    size: int = 0
    parts: Parts = field(default_factory=Parts)
    result: WireReply | None = None
    result_at: float = 0
    done: bool = False

    @property
    def order(self) -> int:
        """Its place among its entity's events, when versions do not say."""
        redrive_of = self.source.redrive_of
        return self.request.offset if redrive_of is None else redrive_of

    @property
    def child_id(self) -> str:
        """The same after a crash, so that asking twice is one request."""
        return str(self.request.offset)

    def precedes(self, version: float | None, order: int) -> bool:
        own = self.source.version
        if own is None or version is None:
            return self.order < order
        return (own, self.order) < (version, order)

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
    burst_began: float = 0
    due: float = 0
    done: bool = False

    @property
    def deliveries(self) -> set[Delivery]:
        return {each for each in (self.next, self.asking, self.telling, self.trying) if each}


class Deliveries:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._world = partition, partition.world
        self._post, self._timers = partition.post, partition.timers
        self.entities: dict[str, Entity] = {}

    # Arriving

    def arrive(
        self, plan: Plan, request: Waiter, record: Record, now: float, came_from: Lane | None
    ) -> None:
        source, partition = plan.terms.options.source, self._partition
        assert source is not None
        hook = self._world.settings.webhooks.get(source.webhook)
        if hook is None or hook.tenant != plan.terms.tenant:
            raise Refusal("invalid_request", f"This tenant has no webhook {source.webhook!r}")
        # Deliveries are marked as received in the order of the log, even those that are then
        # parked. A redelivery that overtook its original would pass for the latest event.
        if COLD in partition.backlog.lanes and came_from != COLD:
            return partition.backlog.park(COLD, record.offset)
        delivery = Delivery(plan, request, source, hook, [])
        if source.redrive_of is None and self._is_redelivery(delivery, now):
            self._pass_over(delivery, _REPEATED, now)
        elif partition.admits(delivery.lane, record, came_from):
            self._join_burst(delivery, record, now)

    def _is_redelivery(self, delivery: Delivery, now: float) -> bool:
        source, offset = delivery.source, delivery.request.offset
        key = digest("received", delivery.hook.tenant, source.webhook, source.identity)
        seen = self._world.answers.find(key, kept=True)
        if seen and now < seen.answer.until:
            return seen.answer.first != offset
        self._mark(delivery, Answer(1, "mark", key=key, first=offset), now)
        return False

    def _join_burst(self, delivery: Delivery, record: Record, now: float) -> None:
        key, hook = delivery.plan.terms.ticket, delivery.hook
        entity = self.entities.get(key) or Entity(key)
        others = entity.deliveries
        if any(each.request.offset == record.offset for each in others):
            return  # Read twice.
        rivals = [(each.source.version, each.order) for each in others]
        if mark := self._world.answers.find(key, kept=True):
            rivals.append((msgspec.json.decode(mark.answer.body), mark.answer.through))
        if any(delivery.precedes(*rival) for rival in rivals):
            return self._pass_over(delivery, _SUPERSEDED, now)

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
        entity.asking, entity.next = delivery, None
        # Kafka has this before it has the result, so no crash lets an older result follow that.
        version = wire.encode(delivery.source.version)
        self._mark(
            delivery, Answer(1, "mark", body=version, key=entity.key, through=delivery.order), now
        )
        return delivery

    def _ask(self, delivery: Delivery, now: float) -> None:
        tickets, request = self._partition.tickets, delivery.request
        if delivery.result:
            return
        if request.deadline <= now:
            return self._landed(delivery, wire.failure(EXPIRED), now, now)
        try:
            (child,) = tickets.plans(delivery.plan, request.deadline, now)
        except Refusal as refusal:
            return self._landed(delivery, wire.failure(refusal.fault), now, now)
        tickets.send(request.terms.ticket, delivery.child_id, child, request.trace, now)

    def on_reply(
        self, entity: Entity, tenant: str, reply: WireReply, record: Record, now: float
    ) -> None:
        delivery = entity.asking or entity.next
        if not delivery or tenant != delivery.hook.tenant or reply.id != delivery.child_id:
            return
        if delivery is entity.next:  # A former owner had already asked.
            self._begin(entity, now)
        if reply.status == "shed":  # The sender was told 202, and will not try again itself.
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
        source["sequence"] = delivery.order
        result = msgspec.structs.replace(result, id="", caller="", source=source)
        delivery.result, delivery.result_at = result, at
        self._post.reply(plan.terms.tenant, request.caller, request.id, wire.tails(result))

        told = [request.outcome(result.status if result.error else result.served or "called")]
        record = AuditRecord(1, "ticket", now, plan.terms.tenant, told, self._partition.number)
        record.fingerprint, record.flight = plan.fingerprint, result.flight or ""
        record.url, record.model = plan.terms.options.url, plan.lane.model
        record.describe(from_reply(result))
        self._partition.audit.records.append(record)
        if result.error:
            self._dead_letter(delivery, "webhook", result.error, now)

        entity = self.entities[plan.terms.ticket]
        if entity.telling and entity.telling is not entity.trying:
            self._release(entity.telling)  # It was waiting to retry, and is now out of date.
        entity.asking = None
        if delivery.hook.callback_url:
            entity.telling = delivery
            self._call_back(delivery, now)
        else:
            self._release(delivery)
        self._advance(entity, now)

    # Calling back

    def _call_back(self, delivery: Delivery, now: float) -> None:
        request, source = delivery.request, delivery.source
        entity = self.entities[request.terms.ticket]
        if entity.trying:
            return
        entity.trying = delivery
        assert delivery.result is not None
        payload = msgspec.structs.replace(delivery.result, id=request.id, caller=request.caller)
        # One id for all tries, but a new one for a redrive, whose result may differ.
        redrive = source.redrive_of is not None and request.offset
        name = digest("callback", request.terms.tenant, source.webhook, source.identity, redrive)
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
            self._release(delivery)
            self._advance(entity, now)

    # Bookkeeping

    def _mark(self, delivery: Delivery, mark: Answer, now: float) -> None:
        mark.tenant, mark.pinned = delivery.plan.terms.tenant, True
        mark.at, mark.until = now, now + delivery.hook.remember_days * DAY_S
        self._post.store(mark, kept=True)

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
        self._partition.audit.unanswered(plan.terms.tenant, outcome, why, now, plan)
        self._release(delivery)

    def _dead_letter(
        self, delivery: Delivery, kind: Literal["webhook", "callback"], why: Fault, now: float
    ) -> None:
        plan, request = delivery.plan, delivery.request
        event = wire.write_event(request.id, request.caller, plan.terms.raw, plan.body).decode()
        letter = DeadLetter(1, kind, now, why)
        letter.tenant, letter.event, letter.offset = plan.terms.tenant, event, delivery.order
        letter.flight = (delivery.result and delivery.result.flight) or ""
        letter.waiters = [request.outcome("error")]
        self._post.dead_letter(letter)

    def disown(self) -> None:
        for entity in self.entities.values():
            for delivery in entity.deliveries:
                self._release(delivery)
        self.entities.clear()
