"""A flight and its waiters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from ....dispatch.call import Call
from ....schemas.bodies.fingerprint import digest
from ....schemas.bodies.transcript import Transcript
from ....schemas.planning.plan import Lane, Plan, ResolvedOptions
from ....schemas.stored.audit import Outcome
from ..state.journal import INLINE_BYTES, FlightEntry, Member, RowData, WaiterEntry

if TYPE_CHECKING:
    from .children import Children
    from .table import Flights

# The caller of the waiter that keeps a ticket going when every real one has left.
KEEPER = ""


@dataclass(slots=True, eq=False)
class Waiter(Member):
    offset: int
    caller: str
    id: str
    deadline: float
    resolved: ResolvedOptions
    shape: str = ""
    trace: str = ""
    flight: Flight | None = None
    sent_at: float = 0  # Its record's timestamp. Not known after a crash, nor needed.

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.resolved.tenant, self.caller, self.id

    def outcome(self, result: str) -> Outcome:
        options = self.resolved.options
        how = options.key_name, self.shape, self.trace, options.rendered
        return Outcome(self.caller, self.id, result, self.offset, *how)

    def write(self, data: RowData) -> int:
        flight, known = self.flight, len(data.options)
        assert flight is not None
        size = 150 + 4 * (len(self.caller) + len(self.id))
        if (entry := data.flights.get(flight.id)) is None:
            entry = data.flights[flight.id] = flight.entry(data)
            size += 300 + len(entry.body or b"")
        options = data.option_index(self.resolved.raw)
        fields = self.offset, self.caller, self.id, self.deadline, options, self.shape, self.trace
        entry.waiters.append(WaiterEntry(*fields))
        return size + sum(map(len, data.options[known:]))


@dataclass(slots=True, eq=False, kw_only=True)
class Flight(Call):
    home: Flights
    key: str
    lane: Lane  # What its memory is charged to.
    first: int
    began: float
    sent_at: float = 0  # Of the request that began it.
    check: str = ""  # Of a large body, once it has been journalled.
    ranks: dict[int, dict[Waiter, None]] = field(default_factory=dict[int, dict[Waiter, None]])
    count: int = 0
    joined: int = 0
    left: list[Outcome] = field(default_factory=list[Outcome])
    size: int = 0
    ttl_s: float = 0  # The longest that any waiter wants the answer kept.
    kept: bool = False
    refresh: bool = False  # Its answer takes the place of a cached one.
    launched: bool = False
    empty_since: float = 0
    acting: bool = False
    lease_until: float = 0
    attempt: str = ""  # Of the stream so far.
    text: Transcript | None = None
    text_size: int = 0  # What its lane has been charged for that.
    children: Children | None = None
    done: bool = False

    @property
    def waiters(self) -> Iterator[Waiter]:
        return chain.from_iterable(self.ranks.values())

    @property
    def offset(self) -> int:
        return self.first

    def entry(self, data: RowData) -> FlightEntry:
        plan = self.plan
        if len(plan.body) > INLINE_BYTES and not self.check:
            self.check = body_check(plan.body)
        return FlightEntry(
            key=self.key,
            id=self.id,
            tenant=plan.resolved.tenant,
            first=self.first,
            began=self.began,
            options=data.option_index(plan.resolved.raw),
            waiters=[],
            body=None if self.check else plan.body,
            shared=self.key == plan.fingerprint,
            acting=self.acting,
            lease_until=self.lease_until,
            sent_at=self.sent_at,
            check=self.check,
            child_id=self.children.id if self.children else "",
            fingerprint=self.children.fingerprint if self.children else "",
        )


def body_check(body: bytes) -> str:
    return digest("body", content=body)[:24]


def name_of(request: Waiter, plan: Plan) -> str:
    """The same whenever and wherever one request event is read, and for no other event."""
    fields = request.sent_at, request.caller, request.id, plan.resolved.raw
    return digest("event", *fields, content=plan.body)[:24]
