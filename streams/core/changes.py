"""What a change of settings, or an operator's cancel, means for a partition's unfinished work."""

from __future__ import annotations

from functools import partial

from ...schemas.errors import Refusal
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.models import Settings
from .flights.flight import Flight, State
from .flights.table import Flights
from .sources.deliveries import Deliveries
from .state.partition_state import PartitionState


class Changes:
    def __init__(self, state: PartitionState, flights: Flights, deliveries: Deliveries) -> None:
        self._state, self._flights, self._deliveries = state, flights, deliveries

    def must_plan_again(self, settings: Settings, planner: Planner) -> bool:
        """Whether any of its work would be another request, or be refused, under these settings."""
        entities = self._deliveries.entities.values()
        deliveries = [each for entity in entities for each in entity.deliveries.values()]
        if any(settings.settings_of(each.source) != each.settings for each in deliveries):
            return True
        if planner is self._state.context.planner:
            return False
        work = *self._flights.by_key.values(), *deliveries
        return any(_is_outdated(each.plan, planner) for each in work if each.plan)

    def stops(self) -> list[tuple[int, partial[None]]]:
        """The work of ending what must not start, each piece with the offset that it concerns."""
        if not self._state.context.stops.any:
            return []
        flights, entities = self._flights.by_key.values(), self._deliveries.entities.values()
        return [
            *((each.offset, partial(self._stop, each)) for each in flights),
            *((each.offset, partial(self._deliveries.stop, each)) for each in entities),
        ]

    def _stop(self, flight: Flight, now: float) -> None:
        if flight.done or flight.running or flight.may_have_acted or flight.lease_until > now:
            return
        reason, waiters = self._state.context.stops.reason, list(flight.waiters)
        if flight.children and flight.plan.resolved.ticket:
            # It belongs to the request that began it, whoever else has joined or left.
            caller = next((each.caller for each in waiters if each.offset == flight.offset), "")
            resolved, sent_at = flight.plan.resolved, flight.sent_at
            # Children have its tenant and key, and only their owners know whether they have begun.
            if flight.state is State.DELEGATED and flight.children.reason_to_stop(sent_at):
                return
            if why := reason(resolved, caller=caller, sent_at=sent_at):
                if self._state.warm:  # Until then it may turn out to have an answer.
                    self._flights.stop(flight, why, now)
                return
        for waiter in waiters:
            why = reason(waiter.resolved, caller=waiter.caller, sent_at=waiter.sent_at)
            if why and waiter.flight:
                self._flights.leave(waiter, why, now, urgent=True)


def _is_outdated(plan: Plan, planner: Planner) -> bool:
    try:
        new = planner.plan(plan.resolved.raw, plan.body)
    except Refusal:
        return True
    return any(
        getattr(new, name) != getattr(plan, name)
        for name in ("fingerprint", "ownership", "references")
    )
