"""What a request is waiting for, in words, so that one that expires can say so."""

from __future__ import annotations

from typing import Any

from ..schemas.planning.plan import Lane
from .call import Call, Step
from .limits.quotas import QuotaQueue, Quotas

# Each completes "the route main, which ...".
_TROUBLES = {
    "down": "is down",
    "refused": "refuses its key",
    "stalled": "has stopped answering",
    "failing": "is failing",
    "throttled": "is answering with 429",
    "full": "is at its limit",
}


def waits_for(quotas: Quotas[Any], lane: Lane, call: Call | None, now: float) -> str:
    """It completes "It waited for ...". Without a `call`, it is what the lane's calls wait for."""
    if call and call.running:
        return f"an answer from the route {call.route}"
    own = _queue_of(quotas, lane, call)
    route = own.quota.step.route if own else lane.route
    is_queued = bool(call.scheduling.place if call else own and own.queue.size)
    meter = quotas.tenants.meters.get(lane.tenant)
    if is_queued and meter and meter.ready_at(now) > now:
        return "its turn under its tenant's own limit"
    if own and (trouble := quotas.trouble(own, now)):
        return f"the route {route}, which {_TROUBLES[trouble.kind]}"
    if is_queued:
        return f"its turn on the route {route}"
    if call and call.scheduling.deal:
        return "half price" if call.plan.resolved.economy else "another call with the same prefix"
    if call and call.attempts:
        return f"another attempt, after one failed on the route {call.route}"
    return f"an answer from the route {route}"


def _queue_of(quotas: Quotas[Any], lane: Lane, call: Call | None) -> QuotaQueue[Any] | None:
    own = quotas.find(Step(route=lane.route, model=lane.model))
    place = call.scheduling.place if call else None
    if place is None or (own and own.queue is place.queue):
        return own
    return next((each for each in quotas if each.queue is place.queue), own)
