"""Handing an entity's results over in order: to a reply topic, a callback or an output topic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from ....schemas.errors import Refusal, fault
from ....schemas.events import wire
from ....schemas.events.wire import WireReply
from ....schemas.planning.plan import Plan
from ....schemas.settings.sources import Pipeline, Webhook
from ....schemas.sources.output import Output, result_of, with_fields
from ....schemas.stored.answer import from_reply
from ....schemas.stored.audit import AuditRecord
from ..state.context import Callback
from ..state.partition_state import PartitionState
from .entity import Delivery, Entity
from .marks import Asked, Marks

_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 600

Advance = Callable[[Entity, float], None]


class Results:
    def __init__(self, state: PartitionState, marks: Marks, *, on_delivered: Advance) -> None:
        self._state, self._context, self._marks = state, state.context, marks
        self._publisher, self._timers = state.publisher, state.timers
        self._on_delivered = on_delivered

    def note_asked(self, entity: Entity, delivery: Delivery, now: float) -> None:
        asked = entity.asked = entity.asked or Asked(delivery.place)
        if not (delivery.is_kept and delivery.place.precedes(asked.place)):
            asked.place, asked.finished_by = delivery.place, ""
        if delivery.is_tombstone:
            asked.fingerprint = asked.output = ""
        self._marks.note_asked(entity.key, asked, delivery.settings, now)

    def answer_at_once(self, entity: Entity, delivery: Delivery, now: float) -> None:
        """A tombstone needs no call, and nor does a pipeline's request that has not changed."""
        asked, plan = entity.asked, delivery.plan
        is_unchanged = asked and plan and asked.fingerprint == plan.fingerprint
        if not delivery.result and (is_unchanged or not plan):
            delivery.result = WireReply(v=1, id="", caller="", status="ok", served="cached")
            delivery.result_at = now
            delivery.output = asked.output.encode() if asked and plan else None

    def publish(self, entity: Entity, delivery: Delivery, now: float) -> None:
        """The delivery has its result, and those before it have been published."""
        settings = delivery.settings
        if isinstance(settings, Pipeline):
            result = delivery.result = self._make_output(entity, delivery)
            has_receiver = not result.error
        else:
            result = delivery.result = self._reply(delivery)
            has_receiver = isinstance(settings, Webhook) and bool(settings.callback_url)
        self._audit(delivery, result, now)
        for each in delivery.burst if result.error else ():
            assert result.error is not None
            self._publisher.dead_letter(each.dead_letter("webhook", result.error, now))
        if not has_receiver:
            return self._finish(entity, delivery, now)
        waiting = entity.undelivered
        while waiting and waiting[-1] is not entity.calling_back and delivery.replaces(waiting[-1]):
            self._drop(entity, waiting.pop())  # It was waiting for its turn, and is out of date.
        waiting.append(delivery)
        if len(waiting) == 1:
            self._call_back(entity, delivery, now)

    def _make_output(self, entity: Entity, delivery: Delivery) -> WireReply:
        result, plan = delivery.result, delivery.plan
        assert result is not None
        if result.error or not plan or delivery.output:
            return result
        try:
            delivery.output = result_of(plan, result, packed=delivery.is_packed)
        except Refusal as refusal:
            return wire.failure(refusal.fault)
        self.charge(delivery, len(delivery.output))
        if entity.asked and _is_worth_remembering(plan):
            entity.asked.fingerprint, entity.asked.output = (
                plan.fingerprint,
                delivery.output.decode(),
            )
        return result

    def _reply(self, delivery: Delivery) -> WireReply:
        assert delivery.result is not None
        source = delivery.source.model_dump(exclude_none=True, exclude={"redrive_of"})
        source["sequence"] = delivery.place.order
        if delivery.settings.burst == "all":
            source["burst"] = [each.source.delivery for each in delivery.burst]
        result = msgspec.structs.replace(delivery.result, id="", caller="", source=source)
        request, encoded = delivery.request, wire.encode_unaddressed(result)
        tenant = delivery.settings.tenant
        self._publisher.reply(tenant, request.caller, request.id, encoded, durably=True)
        return result

    def _audit(self, delivery: Delivery, result: WireReply, now: float) -> None:
        failed = result.status if result.error else ""
        outcomes = [each.request.outcome(failed or "joined") for each in delivery.earlier]
        record = AuditRecord(
            v=1,
            kind="ticket",
            at=now,
            tenant=delivery.settings.tenant,
            requests=[*outcomes, delivery.request.outcome(failed or result.served or "called")],
            partition=self._state.number,
            flight=result.flight or "",
            child_id=delivery.child_id,
        )
        if plan := delivery.plan:
            record.fingerprint, record.model = plan.fingerprint, plan.lane.model
            record.url = plan.resolved.options.url
        record.describe(from_reply(result))
        self._state.audit.records.append(record)

    # Calling back. A pipeline's receiver is its output topic.

    def _call_back(self, entity: Entity, delivery: Delivery, now: float) -> None:
        entity.calling_back, output = delivery, _output_of(delivery)
        callback = Callback(
            webhook=delivery.source.name,
            id="" if output else delivery.callback_id,
            payload=b"" if output else delivery.callback_payload,
            output=output,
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
        waiting, settings = entity.undelivered, delivery.settings
        retry_s = settings.callback_retry_s if isinstance(settings, Webhook) else 0
        retry = partial(self._call_back, entity)
        if len(waiting) > 1 and waiting[1].replaces(delivery):
            self._drop(entity, waiting.popleft())
        elif failure is None:
            return self._timers.add(now + _SHORTEST_BACKOFF_S, retry, delivery)
        elif failure and retry_s and age_s < retry_s:
            # The wait follows from the result's age, so it carries on through a restart.
            wait_s = min(max(_SHORTEST_BACKOFF_S, age_s / 2), _LONGEST_BACKOFF_S)
            return self._timers.add(now + wait_s, retry, delivery)
        else:
            what = "output" if delivery.source.pipeline else "callback"
            for each in delivery.burst if failure else ():
                why = fault("unavailable", f"The {what} was not accepted: {failure}")
                self._publisher.dead_letter(each.dead_letter("callback", why, now))
            self._finish(entity, waiting.popleft(), now)
        if waiting:
            self._call_back(entity, waiting[0], now)
        self._on_delivered(entity, now)

    # Ending

    def _finish(self, entity: Entity, delivery: Delivery, now: float) -> None:
        """The next callback waits until Kafka has these marks, so a crash repeats only the last."""
        for each in delivery.burst:
            if each.is_kept:
                self._marks.note_finished(entity.key, each.receipt, each.settings, now)
        if (asked := entity.asked) and (entity.last_asked is delivery or delivery.is_tombstone):
            if asked.place == delivery.place:
                asked.finished_by = delivery.record
            if delivery.is_tombstone:
                asked.deleted = max(asked.deleted, delivery.place.order)
            self._marks.note_asked(entity.key, asked, delivery.settings, now)
        self._drop(entity, delivery)

    def _drop(self, entity: Entity, delivery: Delivery) -> None:
        for each in delivery.burst:
            entity.remove(each)
            self.release(each, urgent=True)

    def charge(self, delivery: Delivery, size: int) -> None:
        delivery.size += size
        self._context.memory.charge(delivery.lane, size)

    def release(self, delivery: Delivery, *, urgent: bool = False) -> None:
        delivery.done = True
        self._context.memory.charge(delivery.lane, -delivery.size)
        # Found in the table again without its result, it would be asked for again.
        urgent = urgent or delivery.result is not None
        if delivery.held:
            self._state.journal.finish(delivery.held, urgent)
        if delivery.child:
            delivery.child.close(urgent=urgent)
        # A timer or the journal may hold it for a while yet.
        delivery.child = delivery.output = None


def _is_worth_remembering(plan: Plan) -> bool:
    """Vectors are in the store anyway, where a change of model is noticed."""
    wants_a_call = plan.changes_state or plan.unshared == "never"
    return not wants_a_call and not (plan.embeds and plan.kept)


def _output_of(delivery: Delivery) -> Output | None:
    settings, carried, source = delivery.settings, delivery.carried, delivery.source
    if not (isinstance(settings, Pipeline) and carried and carried.origin):
        return None
    value = None
    if delivery.output:
        added = {"context": wire.encode(source.context)} if source.context else {}
        value = with_fields(carried.payload, added | {settings.into: delivery.output})
    return Output(topic=settings.to_topic, origin=carried.origin, entity=source.entity, value=value)
