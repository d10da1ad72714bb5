"""One call for an input to embed, whether it is asked for alone or in any number of columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ....schemas.errors import Fault
from ....schemas.stored.answer import Answer
from ....schemas.stored.cache import Cached
from ..state.partition_state import PartitionState
from .call import FlightCall, Follower
from .flight import Flight, FlightTable, Waiter


class Following(NamedTuple):
    """A flight as the `Follower` of a call, which may be on another partition."""

    table: FlightTable
    flight: Flight

    def on_ended(self, now: float) -> None:
        self.table.start(self.flight, now)

    def on_delay(self, until: float, why: Fault, now: float) -> None:
        self.table.turn_away(self.flight, lambda each: each.deadline < until, why, now)

    def on_outage(self, why: Fault, now: float) -> None:
        self.table.turn_away(self.flight, _is_impatient, why, now)


def _is_impatient(waiter: Waiter) -> bool:
    return not waiter.resolved.options.wait_for_route


def wake_followers(calls: Iterable[FlightCall], now: float) -> None:
    """Each looks for a stored answer again, and makes its own call if there is none."""
    followers: dict[Follower, None] = {}
    for call in calls:
        if call.followers:
            followers |= call.followers
            call.followers = None
    for follower in followers:
        follower.on_ended(now)


class SharedInputs:
    """One partition's calls for inputs, and the checks of their models."""

    def __init__(self, state: PartitionState, table: FlightTable) -> None:
        self._state, self._context, self._table = state, state.context, table
        self.of_columns: dict[str, FlightCall] = {}  # By fingerprint, until they are stored.

    def may_serve(self, flight: Flight, stored: Answer) -> bool:
        """Whether a reusable vector is known to be what its model still gives."""
        plan = flight.plan
        return flight.began < self._context.checks.of(plan).trusted_until(stored, plan)

    def needs_call(self, flight: Flight, stored: Cached | None, now: float) -> bool:
        """For the flight of one input. If not, it has had its vector, or follows another's call."""
        doubted = stored.answer if stored and flight.accepts(stored.answer, now) else None
        if stored and doubted and self.may_serve(flight, doubted):
            self._table.adopt(flight, stored, now)
            return False
        flight.follows = bool(self.follow(flight, flight.key, doubted=doubted))
        if doubted and flight.call and not flight.follows:
            self.make_check(flight.call, doubted)
        return not flight.follows

    def follow(self, flight: Flight, key: str, *, doubted: Answer | None) -> FlightCall | None:
        """Have the flight wait for a call that will settle this input, if there is one.

        `doubted`: the input's stored vector, which may be served once its model is checked.
        """
        call = self.of_columns.get(key)
        if call is None and (other := self._table.by_key.get(key)) and other is not flight:
            call = other.call if other.count or other.running else None
        if call is None and doubted:
            call = self._context.checks.of(flight.plan).running
        if call is None:
            return None
        call.followers = call.followers or {}
        call.followers[Following(self._table, flight)] = None
        priority = max(flight.ranks, default=0)
        is_pressed, call.priority = priority > call.priority, max(priority, call.priority)
        for waiter in flight.waiters if call.plan.resolved.economy else ():
            is_pressed |= call.hurry_for(waiter.resolved) or waiter.deadline < call.soonest
            call.soonest = min(call.soonest, waiter.deadline)
        if is_pressed and call.active:
            self._context.dispatcher.submit(call)
        return call

    def make_check(self, call: FlightCall, doubted: Answer) -> None:
        call.doubted, call.urgent = doubted, True  # Vectors that are paid for wait for it.
        self._context.checks.of(call.plan).call = call

    def finish_check(self, call: FlightCall, answer: Answer, now: float) -> None:
        """Call it before the answer is stored."""
        assert call.doubted is not None
        check, lane = self._context.checks.of(call.plan), call.plan.lane
        if check.finds_a_change(stored=call.doubted, new=answer, now=now):
            self._state.publisher.retire(lane.tenant, lane.model, at=check.retired_at)
            self._context.warn(
                "the model has changed under its name, so its stored vectors are retired",
                tenant=lane.tenant,
                route=lane.route,
                model=lane.model,
            )
        call.doubted = None
