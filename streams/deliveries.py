"""Webhook deliveries: drop redeliveries, let a burst settle, ask once, and deliver the result.

Each entity is a ticket that works on one delivery at a time, which keeps its results in order.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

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
from .journal import Held
from .tickets import BROKEN
from .world import Callback

if TYPE_CHECKING:
    from .partition import Partition

Version = int | float | str | None

_REPEATED = Fault("duplicate", "This delivery was already received", False)
_SUPERSEDED = Fault("superseded", "A later event for the same entity took its place", False)
_DELIVERY_BYTES = 3000
_LONGEST_BACKOFF_S = 600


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
    calling_back: bool = False
    done: bool = False

    @property
    def order(self) -> int:
        """Its place among its entity's events, when versions do not say."""
        redrive_of = self.source.redrive_of
        return self.request.offset if redrive_of is None else redrive_of

    def follows(self, version: Version, order: int) -> bool:
        own = self.source.version
        if own is None or version is None or isinstance(own, str) != isinstance(version, str):
            return self.order > order
        return (own, self.order) > (version, order)


@dataclass(slots=True, eq=False)
class Entity:
    key: str
    next: Delivery | None = None  # The latest of a burst that has not settled.
    current: Delivery | None = None
    burst_began: float = 0
    due: float = 0
    done: bool = False


def lane_of(plan: Plan, source: Source) -> Lane:
    return Lane("", f"webhook {source.webhook}", plan.terms.tenant, 0)


class Deliveries:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._world = partition, partition.world
        self._post, self._timers = partition.post, partition.timers
        self.entities: dict[str, Entity] = {}

    def arrive(self, plan: Plan, request: Waiter, record: Record, now: float) -> None:
        source, key = plan.terms.options.source, plan.terms.ticket
        assert source is not None
        hook = self._world.settings.webhooks.get(source.webhook)
        if hook is None or hook.tenant != plan.terms.tenant:
            raise Refusal("invalid_request", f"This tenant has no webhook {source.webhook!r}")
        delivery = Delivery(plan, request, source, hook, [])
        if source.redrive_of is None and self._is_redelivery(delivery, now):
            return self._pass_over(delivery, _REPEATED, now)

        entity = self.entities.get(key) or Entity(key)
        rivals = [(d.source.version, d.order) for d in (entity.current, entity.next) if d]
        if any(order == delivery.order for _, order in rivals):
            return  # Read twice.
        if mark := self._world.answers.find(key, kept=True):
            if mark.answer.through != delivery.order:
                rivals.append((msgspec.json.decode(mark.answer.body), mark.answer.through))
            elif mark.answer.reusable and source.redrive_of is None:
                return  # Finished before a crash.
        if not all(delivery.follows(*rival) for rival in rivals):
            return self._pass_over(delivery, _SUPERSEDED, now)

        self._hold(delivery, record, _DELIVERY_BYTES + 2 * len(plan.body))
        self.entities[key] = entity
        if entity.next:
            self._pass_over(entity.next, _SUPERSEDED, now)
        else:
            entity.burst_began = now
        entity.next = delivery
        settles = min(now + hook.quiet_ms / 1000, entity.burst_began + hook.max_wait_ms / 1000)
        entity.due = settles if source.entity else now
        self._timers.add(entity.due, self._advance, entity)

    def _is_redelivery(self, delivery: Delivery, now: float) -> bool:
        source, offset = delivery.source, delivery.request.offset
        key = digest("received", delivery.plan.terms.tenant, source.webhook, source.delivery)
        seen = self._world.answers.find(key, kept=True)
        if seen and now < seen.answer.until:
            return seen.answer.first != offset
        self._mark(delivery, Answer(1, "mark", key=key, first=offset), now)
        return False

    def _mark(self, delivery: Delivery, mark: Answer, now: float) -> None:
        mark.tenant, mark.pinned = delivery.plan.terms.tenant, True
        mark.at, mark.until = now, now + delivery.hook.remember_days * DAY_S
        self._post.store(mark, kept=True)

    def _mark_latest(self, entity: Entity, delivery: Delivery, finished: bool, now: float) -> None:
        version = wire.encode(delivery.source.version)
        mark = Answer(1, "mark", 200, version, key=entity.key, through=delivery.order)
        mark.reusable = finished
        self._mark(delivery, mark, now)

    def _hold(self, delivery: Delivery, record: Record, size: int) -> None:
        delivery.held.append(held := Held.of(record))
        self._partition.journal.add(held)
        delivery.size += size
        self._world.memory.charge(lane_of(delivery.plan, delivery.source), size)

    def _release(self, delivery: Delivery) -> None:
        delivery.done = True
        self._world.memory.charge(lane_of(delivery.plan, delivery.source), -delivery.size)
        for held in delivery.held:
            self._partition.journal.finish(held)

    def _pass_over(self, delivery: Delivery, why: Fault, now: float) -> None:
        plan, outcome = delivery.plan, delivery.request.outcome(why.code)
        self._partition.audit.unanswered(plan.terms.tenant, outcome, why, now, plan)
        self._release(delivery)

    def _advance(self, entity: Entity, now: float) -> None:
        """Begin the next delivery if its burst has settled and the last is out of the way."""
        current, delivery = entity.current, entity.next
        if delivery is None or now < entity.due:
            if delivery is None and current is None:
                entity.done = True
                del self.entities[entity.key]
            return
        if current:
            if current.result is None or current.calling_back:
                return
            self._pass_over(current, _SUPERSEDED, now)  # It was waiting to retry its callback.
        entity.current, entity.next = delivery, None
        tickets = self._partition.tickets
        try:
            (child,) = tickets.plans(delivery.plan, delivery.request.deadline, now)
        except Refusal as refusal:
            return self._landed(entity, delivery, wire.failure(refusal.fault), now, now)
        tickets.send(entity.key, str(delivery.request.offset), child, delivery.request.trace, now)

    def on_reply(
        self, entity: Entity, tenant: str, reply: WireReply, record: Record, now: float
    ) -> None:
        waiting = entity.next
        if waiting and reply.id == str(waiting.request.offset) and not entity.current:
            entity.current, entity.next = waiting, None  # A former owner had already asked.
        delivery = entity.current
        if not delivery or delivery.result or delivery.plan.terms.tenant != tenant:
            return
        if reply.id != str(delivery.request.offset):
            return
        self._hold(delivery, record, 2 * len(record.value or b""))
        if reply.status == "part":
            delivery.parts.add(reply)
        else:
            result = delivery.parts.whole(reply) or wire.failure(BROKEN)
            self._landed(entity, delivery, result, record.timestamp / 1000, now)

    def _landed(
        self, entity: Entity, delivery: Delivery, result: WireReply, at: float, now: float
    ) -> None:
        plan, request = delivery.plan, delivery.request
        source = delivery.source.model_dump(exclude_none=True, exclude={"redrive_of"})
        result = msgspec.structs.replace(result, id="", caller="", source=source)
        delivery.result, delivery.result_at = result, at
        self._mark_latest(entity, delivery, False, now)
        self._post.reply(plan.terms.tenant, request.caller, request.id, wire.tails(result))

        told = [request.outcome(result.served or result.status)]
        record = AuditRecord(1, "ticket", now, plan.terms.tenant, told, self._partition.number)
        record.fingerprint, record.flight = plan.fingerprint, result.flight or ""
        record.url, record.model = plan.terms.options.url, plan.lane.model
        record.describe(from_reply(result))
        self._partition.audit.records.append(record)
        if result.error:
            self._dead_letter(delivery, "webhook", result.error, now)
        if delivery.hook.callback_url:
            self._call_back(delivery, now)
        else:
            self._finish(entity, delivery, now)

    def _call_back(self, delivery: Delivery, now: float) -> None:
        request, source = delivery.request, delivery.source
        assert delivery.result is not None
        delivery.calling_back = True
        payload = msgspec.structs.replace(delivery.result, id=request.id, caller=request.caller)
        # One id for all tries, but a new one for a redrive, whose result may differ.
        redrive = source.redrive_of is not None and request.offset
        name = digest("callback", request.terms.tenant, source.webhook, source.delivery, redrive)
        done = partial(self._called_back, delivery)
        fields = source.webhook, f"msg_{name[:32]}", wire.encode(payload)
        self._world.call_back(Callback(*fields, lambda: not delivery.done, done))

    def _called_back(self, delivery: Delivery, failure: str, now: float) -> None:
        delivery.calling_back = False
        if delivery.done:
            return
        entity, age_s = self.entities[delivery.plan.terms.ticket], now - delivery.result_at
        if failure and age_s < delivery.hook.callback_retry_s:
            # The wait follows from the result's age, so it carries on through a restart.
            wait_s = min(max(0.5, age_s / 2), _LONGEST_BACKOFF_S)
            self._timers.add(now + wait_s, self._call_back, delivery)
            return self._advance(entity, now)
        if failure:
            why = fault("unavailable", f"The callback was not accepted: {failure}")
            self._dead_letter(delivery, "callback", why, now)
        self._finish(entity, delivery, now)

    def _finish(self, entity: Entity, delivery: Delivery, now: float) -> None:
        self._mark_latest(entity, delivery, True, now)
        self._release(delivery)
        entity.current = None
        self._advance(entity, now)

    def _dead_letter(self, delivery: Delivery, kind: str, why: Fault, now: float) -> None:
        plan, request = delivery.plan, delivery.request
        event = wire.write_event(request.id, request.caller, plan.terms.raw, plan.body).decode()
        letter = DeadLetter(1, "callback" if kind == "callback" else "webhook", now, why)
        letter.tenant, letter.event, letter.offset = plan.terms.tenant, event, delivery.order
        letter.flight = (delivery.result and delivery.result.flight) or ""
        letter.waiters = [request.outcome("error")]
        self._post.dead_letter(letter)

    def disown(self) -> None:
        for entity in self.entities.values():
            for delivery in filter(None, (entity.current, entity.next)):
                self._release(delivery)
        self.entities.clear()
