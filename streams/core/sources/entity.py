"""An entity, such as one ticket of a help desk or one key of a topic, and its unfinished events."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from ....schemas.bodies.fingerprint import digest
from ....schemas.errors import Fault
from ....schemas.events import wire
from ....schemas.events.public import Source
from ....schemas.events.wire import WireReply
from ....schemas.planning.plan import Plan, Work
from ....schemas.settings.sources import MAX_BURST_BYTES, MAX_BURST_EVENTS, EventSource
from ....schemas.sources.carried import Carried
from ....schemas.stored.audit import DeadLetter, LetterKind
from ..flights.children import Children
from ..flights.flight import Waiter
from ..state.journal import Held
from ..state.lanes import TicketLane
from .marks import Asked, Place, Receipt, repeats_bytes

SOURCE_LANE = "webhook "  # And then a `Source.name`. Rows hold it, so it stays as it is.
# Of an entity that keeps each event, this many are asked for at once.
_MAX_ASKED = 256


def lane_of_source(name: str, tenant: str) -> TicketLane:
    """`name` is a `Source.name`."""
    return TicketLane(SOURCE_LANE + name, tenant, priority=0)


class Delivery(msgspec.Struct, eq=False, kw_only=True):
    """One event, from its arrival until its result has been delivered or it is passed over."""

    request: Waiter
    body: bytes  # As it is in its record.
    plan: Plan | None  # A tombstone has none.
    carried: Carried | None  # If the worker renders its request.
    source: Source
    settings: EventSource
    lane: TicketLane
    receipt: Receipt
    record: str  # Names its record: its offset, and what it holds.
    child_id: str
    held: Held | None = None  # Its record, in the journal.
    size: int = 0  # What its lane has been charged.
    earlier: list[Delivery] = []  # The rest of its burst.
    child: Children | None = None  # Once it has been asked for.
    result: WireReply | None = None
    result_at: float = 0
    output: bytes | None = None  # For a pipeline: the JSON that its result comes to.
    done: bool = False

    @property
    def offset(self) -> int:
        return self.request.offset

    @property
    def place(self) -> Place:
        return self.receipt.place

    @property
    def burst(self) -> list[Delivery]:
        return [*self.earlier, self]

    @property
    def is_copied(self) -> bool:
        """Whether the journal has its record, and not just its offset."""
        return bool(self.held and self.held.entry.value)

    @property
    def is_tombstone(self) -> bool:
        return self.carried is not None and self.carried.is_tombstone

    @property
    def is_kept(self) -> bool:
        """Whether it is due a result whatever comes after it."""
        # The events of one record share its key, but are not versions of one thing.
        shares_its_key = self.source.part is not None and not self.settings.entity
        return self.settings.burst != "latest" or shares_its_key

    @property
    def is_packed(self) -> bool:
        """Whether it asks for a vector as bytes, which only a pipeline has a use for."""
        plan = self.plan
        return bool(self.source.pipeline and plan and plan.work is Work.ONE_INPUT)

    def replaces(self, older: Delivery) -> bool:
        return not (self.is_kept or older.is_kept) and (self.is_tombstone or not older.is_tombstone)

    @property
    def callback_id(self) -> str:
        """One id for all tries, but a new one for a redrive, whose result may differ."""
        source, identity = self.source, self.source.identity
        if repeats_bytes(self.settings, source) and not self.receipt.from_v1:
            identity += f"#{self.place.order}"
        redrive = source.redrive_of is not None and self.offset
        return (
            "msg_" + digest("callback", self.settings.tenant, source.name, identity, redrive)[:32]
        )

    @property
    def callback_payload(self) -> bytes:
        assert self.result is not None
        request = self.request
        return wire.encode(
            msgspec.structs.replace(self.result, id=request.id, caller=request.caller)
        )

    def dead_letter(self, kind: LetterKind, why: Fault, now: float) -> DeadLetter:
        request = self.request
        event = wire.write_event(request.id, request.caller, request.resolved.raw, self.body)
        if self.carried and (origin := self.carried.origin):
            kind, why = "pipeline", msgspec.structs.replace(why, message=f"{origin}: {why.message}")
        return DeadLetter(
            v=1,
            kind=kind,
            at=now,
            reason=why,
            tenant=self.settings.tenant,
            event=event.decode(),
            flight=(self.result.flight or "") if self.result else "",
            waiters=[request.outcome("error")],
            offset=self.place.order,  # A redrive takes the same place among its entity's events.
        )


@dataclass(slots=True, eq=False)
class Entity:
    """Its deliveries move down three queues, and are handed over one at a time, in order.

    One that is not kept is dropped wherever a later one catches up with it.
    """

    key: str
    asked: Asked | None  # Its mark, as it was last written.
    settling: deque[Delivery] = field(default_factory=deque[Delivery])
    asking: deque[Delivery] = field(default_factory=deque[Delivery])
    undelivered: deque[Delivery] = field(default_factory=deque[Delivery])
    calling_back: Delivery | None = None  # The first of those, while it is on its way.
    last_asked: Delivery | None = None
    deliveries: dict[str, Delivery] = field(default_factory=dict[str, Delivery])  # By record.
    places: Counter[Place] = field(default_factory=Counter[Place])  # Theirs.
    newest: list[Place] = field(default_factory=list[Place])  # By version, and by arrival.
    uncopied: int = 0  # How many of them the journal knows only by their offsets.
    offset: int = -1  # Of the last to arrive.
    burst_began: float = 0
    settles_at: float = 0
    advancing: bool = False
    done: bool = False

    def add(self, delivery: Delivery) -> None:
        place = delivery.place
        self.deliveries[delivery.record], self.offset = delivery, delivery.offset
        self.places[place] += 1
        self.uncopied += not delivery.is_copied
        latest, last = self.newest or (place, place)
        self.newest = [
            latest if place.precedes(latest) else place,
            last if place.order < last.order else place,
        ]
        at = len(self.settling)
        while (
            delivery.settings.burst == "all" and at and place.precedes(self.settling[at - 1].place)
        ):
            at -= 1
        self.settling.insert(at, delivery)

    def remove(self, delivery: Delivery) -> None:
        del self.deliveries[delivery.record]
        self.uncopied -= not delivery.is_copied
        self.places[delivery.place] -= 1
        if not self.places[delivery.place]:
            del self.places[delivery.place]

    def due(self, now: float) -> int:
        """How many of the settling deliveries to make the next request from."""
        if not self.settling:
            return 0
        first = self.settling[0]
        if first.settings.burst == "all":
            count = 0 if self.asking else self._first_burst()
            is_closed = count == MAX_BURST_EVENTS or count < len(self.settling)
            return count if is_closed or now >= self.settles_at else 0
        if first.is_kept:
            return int(len(self.asking) < _MAX_ASKED)
        return int(not self.asking and now >= self.settles_at)

    def _first_burst(self) -> int:
        """Its length. A tombstone, or an event that came rendered, is one of its own."""
        count = size = 0
        for each in islice(self.settling, MAX_BURST_EVENTS):
            size += len(each.body)
            if not each.carried or each.is_tombstone or size > MAX_BURST_BYTES:
                break
            count += 1
        return max(1, count)

    def asked_as(self, child_id: str) -> list[Delivery]:
        """The settling deliveries that a former owner had asked for under this id."""
        burst: list[Delivery] = []
        for each in islice(self.settling, _MAX_ASKED):
            burst = [*burst, each] if each.settings.burst == "all" else [each]
            if child_id_of(burst) == child_id:
                return burst
        return []


def child_id_of(burst: list[Delivery]) -> str:
    """The same after a crash only if the burst has the same events."""
    if len(burst) == 1:
        return burst[0].child_id
    return digest("burst", [each.child_id for each in burst])[:24]
