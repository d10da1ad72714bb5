"""A flight's call: what the core hands to the dispatcher, and what it hears back."""

from __future__ import annotations

from typing import Protocol

from ....dispatch.call import Call
from ....schemas.errors import Fault
from ....schemas.planning.plan import ResolvedOptions
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import Attempt


class FlightCall(Call, kw_only=True):
    listener: CallListener
    # For an input to embed: other flights that wait for it, and a stored vector to compare with.
    followers: dict[Follower, None] | None = None
    doubted: Answer | None = None

    def hurry_for(self, waiter: ResolvedOptions) -> bool:
        """An ordinary request never waits for half price. True if the dispatcher must be told."""
        hurries = self.plan.resolved.economy and not (waiter.economy or self.urgent)
        self.urgent |= hurries
        return hurries

    def hearers(self, own: Follower) -> list[Follower]:
        return [own, *(self.followers or ())]


class Follower(Protocol):
    """A flight that waits for a call."""

    def on_ended(self, now: float) -> None:
        """The call's answer is in the store, or else it will have none."""

    def on_delay(self, until: float, why: Fault, now: float) -> None: ...

    def on_outage(self, why: Fault, now: float) -> None: ...


class CallListener(Protocol):
    """The dispatcher's `Owner`, with the time of each event. See there for their meanings."""

    def on_answer(self, call: FlightCall, answer: Answer, now: float) -> None: ...

    def on_part(self, call: FlightCall, attempt: str, data: bytes) -> None: ...

    def on_attempt(self, call: FlightCall, attempt: Attempt) -> None: ...

    def on_delay(self, call: FlightCall, until: float, why: Fault, now: float) -> None: ...

    def on_outage(self, call: FlightCall, why: Fault, now: float) -> None: ...

    def on_dropped(self, call: FlightCall, now: float) -> None: ...

    def before_acting(self, call: FlightCall) -> None:
        """Journal that a state-changing attempt begins. It must then wait for a checkpoint."""
