"""A flight, its states, and those who wait for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from math import inf
from typing import Protocol

import msgspec

from ....schemas.bodies.fingerprint import digest
from ....schemas.bodies.transcript import Transcript
from ....schemas.errors import Fault
from ....schemas.planning.plan import Plan, ResolvedOptions
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import Outcome
from ....schemas.stored.cache import Cached
from ..state.journal import Member
from ..state.lanes import MemoryLane, TicketLane
from ..state.rows import INLINE_BYTES, KEEPER, FlightEntry, RowData, WaiterEntry
from .call import FlightCall
from .children import Children
from .column import Column


class State(Enum):
    PENDING = auto()  # It waits for its window, a warm partition, or another flight's call.
    LEASED = auto()  # The partition's former owner is finishing its call.
    CALLING = auto()  # The dispatcher has its call, or those of its column.
    DELEGATED = auto()  # It is a ticket, and waits for its children.
    ENDED = auto()  # It was answered or abandoned, and is no longer found by its key.


_NEXT_STATES: dict[State, tuple[State, ...]] = {
    State.PENDING: (State.LEASED, State.CALLING, State.DELEGATED, State.ENDED),
    State.LEASED: (State.LEASED, State.CALLING, State.ENDED),
    State.CALLING: (State.ENDED,),
    State.DELEGATED: (State.ENDED,),
    State.ENDED: (),
}
_UNSTARTED = (State.PENDING, State.LEASED)


class Waiter(Member, kw_only=True):
    """One request, from when it is read until it has its final reply."""

    offset: int
    caller: str
    id: str
    deadline: float
    resolved: ResolvedOptions
    shape: str = ""  # How it wants its vectors.
    trace: str = ""
    sent_at: float = 0  # Its record's timestamp.
    transient: bool = False  # Its caller also reads that topic. Not known after a crash.
    flight: Flight | None = None

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.resolved.tenant, self.caller, self.id

    def event_name(self, body: bytes) -> str:
        """The same whenever and wherever this request's event is read, and for no other."""
        raw = self.resolved.raw
        return digest("event", self.sent_at, self.caller, self.id, raw, content=body)[:24]

    def outcome(self, result: str) -> Outcome:
        options = self.resolved.options
        return Outcome(
            caller=self.caller,
            id=self.id,
            result=result,
            offset=self.offset,
            key_name=options.key_name,
            shape=self.shape,
            traceparent=self.trace,
            rendered=options.rendered,
            sent_at=self.sent_at,
        )

    def write(self, data: RowData) -> int:
        assert self.flight is not None
        entry = WaiterEntry(
            offset=self.offset,
            caller=self.caller,
            id=self.id,
            deadline=self.deadline,
            options=0,
            shape=self.shape,
            trace=self.trace,
            sent_at=self.sent_at,
        )
        return self.flight.write_waiter(data, entry, self.resolved.raw)


class Keeper(Member, kw_only=True):
    """Keeps a keyed ticket going after its callers have left, so that a retry finds the answer."""

    offset: int
    deadline: float
    flight: Flight | None

    def write(self, data: RowData) -> int:
        flight = self.flight
        assert flight is not None
        entry = WaiterEntry(
            offset=self.offset,
            caller=KEEPER,
            id=flight.key,
            deadline=self.deadline,
            options=0,
            shape="",
            trace="",
        )
        return flight.write_waiter(data, entry, flight.plan.resolved.raw)


@dataclass(slots=True, eq=False, kw_only=True)
class Stream:
    """What the waiters have been sent of an answer that is streamed."""

    attempt: str
    text: Transcript
    charged: int = 0  # Of the flight's memory.


class Flight(msgspec.Struct, eq=False, kw_only=True):
    """One answer that is being got, for everyone who asks under the same key meanwhile."""

    key: str
    id: str
    plan: Plan  # That of the request that began it, as are the next two.
    offset: int
    sent_at: float
    began: float
    shared: bool  # Its key is its fingerprint.
    lane: MemoryLane
    size: int = 0  # What that lane has been charged.
    state: State = State.PENDING

    # How it gets its answer: a ticket has children, a column has inputs, and any other a call.
    call: FlightCall | None = None
    children: Children | None = None
    column: Column | None = None
    follows: bool = False  # It is pending because of another flight's call.
    stream: Stream | None = None
    may_have_acted: bool = False  # A state-changing attempt may have begun, here or elsewhere.
    lease_until: float = 0  # Whoever runs its attempt finishes it, even if the partition moves.

    # Who waits, by priority and then by arrival.
    ranks: dict[int, dict[Waiter, None]] = {}
    keeper: Keeper | None = None
    count: int = 0  # Of its waiters and its keeper.
    empty_since: float = 0
    joined: int = 0  # Everyone who ever waited.
    left: list[Outcome] = []

    # What its waiters want done with the answer.
    ttl_s: float = 0  # The longest that any wants it reused.
    max_age_s: float = inf  # The oldest stored answer that all of them would take.
    kept: bool = False  # It goes to disk.
    refresh: bool = False  # It takes the place of a cached one.

    _check: str = ""

    def move_to(self, state: State) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise AssertionError(f"A flight cannot go from {self.state.name} to {state.name}")
        self.state = state

    @property
    def done(self) -> bool:
        return self.state is State.ENDED

    @property
    def unstarted(self) -> bool:
        return self.state in _UNSTARTED

    @property
    def running(self) -> bool:
        """Whether an attempt is under way in this worker."""
        if self.column:
            return self.column.running
        return self.call is not None and self.call.running is not None

    @property
    def inputs(self) -> int:
        """How many flights it counts for: a column, one for each input that has no answer yet."""
        return len(self.column.awaited) + len(self.column.calls) if self.column else 1

    @property
    def waiters(self) -> Iterator[Waiter]:
        return chain.from_iterable(self.ranks.values())

    @property
    def members(self) -> list[Waiter | Keeper]:
        return [*self.waiters, self.keeper] if self.keeper else [*self.waiters]

    def add(self, waiter: Waiter, plan: Plan) -> None:
        """`plan` is the waiter's own, and says what it wants done with the answer."""
        self.ranks.setdefault(waiter.resolved.priority, {})[waiter] = None
        self.count += 1
        self.joined += 1
        self.ttl_s = max(self.ttl_s, plan.ttl_s)
        self.max_age_s = min(self.max_age_s, plan.ttl_s)
        self.kept |= plan.kept
        self.refresh |= plan.resolved.options.refresh

    def accepts(self, stored: Answer, now: float) -> bool:
        """For a shared flight or a column: whether its waiters would all take this answer."""
        return not self.refresh and stored.fresh(now, self.max_age_s)

    def remove(self, waiter: Waiter) -> None:
        rank = self.ranks[waiter.resolved.priority]
        del rank[waiter]
        if not rank:
            del self.ranks[waiter.resolved.priority]
        self.count -= 1

    def add_part(self, attempt: str, data: bytes, text: Transcript | None) -> int:
        """Keep a part for waiters who come late. Returns how much more memory that takes.

        `text` is the stream up to the end of `data`, if the dispatcher keeps it anyway.
        """
        charged = self.stream.charged if self.stream else 0
        if self.stream is None or self.stream.attempt != attempt:
            self.stream = Stream(attempt=attempt, text=Transcript() if text is None else text)
        if text is None:
            self.stream.text.add(data)
        self.stream.charged = self.stream.text.size
        return self.stream.charged - charged

    def write_waiter(self, data: RowData, waiter: WaiterEntry, options: bytes) -> int:
        """Add a waiter to a row, after the flight if need be. Returns about how many bytes."""
        known_options = len(data.options)
        size = 150 + 4 * (len(waiter.caller) + len(waiter.id))
        if (entry := data.flights.get(self.id)) is None:
            entry = data.flights[self.id] = self._entry(data)
            size += 300 + len(entry.body or b"")
        waiter.options = data.option_index(options)
        entry.waiters.append(waiter)
        return size + sum(map(len, data.options[known_options:]))

    def _entry(self, data: RowData) -> FlightEntry:
        plan = self.plan
        if len(plan.body) > INLINE_BYTES and not self._check:
            self._check = body_check(plan.body)
        return FlightEntry(
            key=self.key,
            id=self.id,
            tenant=plan.resolved.tenant,
            first=self.offset,
            began=self.began,
            options=data.option_index(plan.resolved.raw),
            waiters=[],
            body=None if self._check else plan.body,
            shared=self.shared,
            may_have_acted=self.may_have_acted,
            lease_until=self.lease_until,
            sent_at=self.sent_at,
            check=self._check,
            child_id=self.children.id if self.children else "",
            fingerprint=self.children.fingerprint if self.children else "",
        )


class FlightTable(Protocol):
    """What `Flights` does for the parts that it is made of."""

    by_key: dict[str, Flight]

    def start(self, flight: Flight, now: float) -> None: ...

    def charge(self, flight: Flight, size: int) -> None: ...

    def stream(
        self, flight: Flight, attempt: str, data: bytes, text: Transcript | None
    ) -> None: ...

    def turn_away(
        self, flight: Flight, whom: Callable[[Waiter], bool], why: Fault, now: float
    ) -> None: ...

    def finish(self, flight: Flight, answer: Answer, now: float, served: str = ...) -> None: ...

    def adopt(self, flight: Flight, entry: Cached, now: float) -> None: ...

    def release(self, flight: Flight) -> None: ...

    def end(self, flight: Flight, now: float, *, abort: bool = False) -> None: ...


def lane_of(plan: Plan) -> MemoryLane:
    lane = plan.memory_lane
    if plan.is_ticket:
        return TicketLane(model=lane.model, tenant=lane.tenant, priority=lane.priority)
    return lane


def body_check(body: bytes) -> str:
    return digest("body", content=body)[:24]
