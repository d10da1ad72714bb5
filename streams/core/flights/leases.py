"""Flights in a planned move: the old owner finishes its running attempts, and the new one waits."""

from __future__ import annotations

from ....schemas.stored.answer import Answer
from ....schemas.stored.cache import Cached
from ....schemas.stored.results import Release
from ..state.partition_state import PartitionState
from .flight import Flight, State
from .table import Flights


class Leases:
    def __init__(self, state: PartitionState, flights: Flights) -> None:
        self._dispatcher, self._flights = state.context.dispatcher, flights

    # For the old owner

    def grant(self, until: float) -> None:
        """Journal that running attempts will be finished here if the partition moves."""
        for flight in self._flights.by_key.values():
            if flight.running or (flight.state is State.CALLING and flight.lease_until):
                flight.lease_until = until if flight.running else 0
                self._flights.journal_again(flight)

    def disown(self, now: float) -> None:
        """Another worker has the partition. Only running attempts go on, into `results`."""
        flights = self._flights
        for flight in list(flights.by_key.values()):
            if flight.call:
                flight.call.wanted = False
            if column := flight.column:
                flights.columns.withdraw(flight, column, now)
            if flight.running or flight.done:
                continue
            if column and flight.state is State.CALLING:
                flights.columns.end(flight, column, outcomes=[], now=now)
                continue
            if flight.state is State.CALLING and flight.lease_until:
                flights.release(flight)
            flights.end(flight, now, abort=True)

    def abort_calls(self) -> None:
        for flight in list(self._flights.by_key.values()):
            if flight.call:
                self._dispatcher.abort(flight.call)

    # For the new owner

    @property
    def until(self) -> float:
        """Until when a former owner may be finishing one of these flights."""
        flights = self._flights.by_key.values()
        return max((each.lease_until for each in flights if each.unstarted), default=0)

    def awaiting(self, result: Answer | Release) -> Flight | None:
        """The flight that waits for this word from a former owner, if any does."""
        flight = self._flights.by_key.get(result.key)
        if flight is None or not flight.unstarted:
            return None
        if isinstance(result, Answer):
            return flight if self._flights.is_answer_to(flight, result) else None
        # It may have been released in an earlier move, and leased again since.
        is_current = flight.id == result.flight and flight.lease_until == result.lease_until > 0
        return flight if is_current else None

    def take_result(self, flight: Flight, result: Answer | Release, now: float) -> None:
        if isinstance(result, Answer):
            return self._flights.adopt(flight, Cached(result), now)
        flight.may_have_acted, flight.lease_until = False, 0
        self._flights.journal_again(flight)
        self._flights.start(flight, now)
