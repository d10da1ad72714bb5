"""A webhook's entity, such as one ticket of a help desk, and its deliveries that are unfinished."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from ....schemas.bodies.fingerprint import digest
from ....schemas.errors import Fault
from ....schemas.events import wire
from ....schemas.events.public import Source
from ....schemas.events.wire import WireReply
from ....schemas.planning.plan import Plan
from ....schemas.settings.sources import Webhook
from ....schemas.stored.audit import DeadLetter, LetterKind
from ..flights.children import Children
from ..flights.flight import Waiter
from ..state.journal import Held
from ..state.lanes import TicketLane
from .marks import Place, Receipt, repeats_bytes


@dataclass(slots=True, eq=False, kw_only=True)
class Delivery:
    """One event, from its arrival until its result has been delivered or it is passed over."""

    plan: Plan
    request: Waiter
    source: Source
    hook: Webhook
    receipt: Receipt
    record: str  # Names its record: its offset, and what it holds.
    child_id: str
    held: Held | None = None  # Its record, in the journal.
    size: int = 0  # What its lane has been charged.
    child: Children | None = None  # Once it has been asked for.
    result: WireReply | None = None
    result_at: float = 0
    done: bool = False

    @property
    def offset(self) -> int:
        return self.request.offset

    @property
    def place(self) -> Place:
        return self.receipt.place

    @property
    def lane(self) -> TicketLane:
        return TicketLane(f"webhook {self.source.webhook}", self.hook.tenant, priority=0)

    @property
    def callback_id(self) -> str:
        """One id for all tries, but a new one for a redrive, whose result may differ."""
        source, identity = self.source, self.source.identity
        if repeats_bytes(self.hook, source) and not self.receipt.from_v1:
            identity += f"#{self.place.order}"
        redrive = source.redrive_of is not None and self.offset
        return "msg_" + digest("callback", self.hook.tenant, source.webhook, identity, redrive)[:32]

    @property
    def callback_payload(self) -> bytes:
        assert self.result is not None
        request = self.request
        return wire.encode(
            msgspec.structs.replace(self.result, id=request.id, caller=request.caller)
        )

    def dead_letter(self, kind: LetterKind, why: Fault, now: float) -> DeadLetter:
        plan, request = self.plan, self.request
        event = wire.write_event(request.id, request.caller, plan.resolved.raw, plan.body)
        return DeadLetter(
            v=1,
            kind=kind,
            at=now,
            reason=why,
            tenant=self.hook.tenant,
            event=event.decode(),
            flight=(self.result.flight or "") if self.result else "",
            waiters=[request.outcome("error")],
            offset=self.place.order,  # A redrive takes the same place among its entity's events.
        )


@dataclass(slots=True, eq=False)
class Entity:
    """It asks for one delivery at a time and calls back for one at a time, which keeps its order.

    A delivery moves down these fields, and is dropped wherever a later one catches up with it.
    """

    key: str
    settling: Delivery | None = None  # The latest of a burst.
    asking: Delivery | None = None
    undelivered: Delivery | None = None  # The latest with a result that the receiver has not taken.
    calling_back: Delivery | None = None  # The one whose callback is on its way.
    last_asked: Delivery | None = None
    burst_began: float = 0
    settles_at: float = 0
    done: bool = False

    @property
    def deliveries(self) -> set[Delivery]:
        stages = self.settling, self.asking, self.undelivered, self.calling_back
        return {each for each in stages if each}

    @property
    def offset(self) -> int:
        return max((each.offset for each in self.deliveries), default=-1)
