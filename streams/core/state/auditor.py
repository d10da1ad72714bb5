"""A partition's audit records. They go out at each checkpoint, before the offsets they cover."""

from __future__ import annotations

from ....schemas.bodies import fingerprint
from ....schemas.errors import Fault
from ....schemas.events import wire
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import AuditRecord, Outcome, Trail
from ..context import WorkerContext
from ..flights.flight import Flight


class Auditor(Trail):
    def __init__(self, world: WorkerContext, partition: int) -> None:
        super().__init__(partition)
        self._world = world

    def landed(
        self, flight: Flight, answer: Answer | None, told: list[Outcome], now: float
    ) -> None:
        """A flight has ended, with an answer or because nobody wanted one any more."""
        plan = flight.plan
        record = AuditRecord(
            v=1,
            kind="ticket" if plan.is_ticket else "flight",
            at=now,
            tenant=plan.resolved.tenant,
            requests=told,
            partition=self.partition,
            fingerprint=plan.fingerprint,
            fingerprint_version=fingerprint.VERSION,
            flight=flight.id,
            url=plan.resolved.options.url,
            model=plan.lane.model,
            route=plan.lane.route,
            unshared=plan.unshared,
            usd=flight.usd,
            action="abandoned",
            took_s=now - flight.began,
            token_estimate=plan.tokens,
            joined=flight.joined,
            fan_out=len(told),
            left=flight.left,
            attempts=flight.attempts,
            retries=max(0, len(flight.attempts) - 1),
            validation=flight.validation,
            child_id=flight.children.id if flight.children else "",
        )
        if answer:
            record.describe(answer)
            cached = answer.until and not plan.unshared
            record.action = "failed" if answer.error else "cached" if cached else "answered"
        self.records.append(record)

    def left(self, flight: Flight, outcome: Outcome, why: Fault, now: float) -> None:
        plan = flight.plan
        self.unanswered(plan.resolved.tenant, outcome, why, now, plan, flight.id)

    def flush(self) -> None:
        world = self._world
        for record in self.take():
            world.observe(record)
            key = record.fingerprint.encode() or None
            world.send(world.topics.audit, self.partition, key, wire.encode(record))
