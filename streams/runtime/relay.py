"""The dispatcher's word, passed to the flight's partition with the time."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...schemas.errors import Fault
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import Attempt
from ..core.flights.flight import Flight


@dataclass(slots=True)
class Relay:
    observe: Callable[[Attempt], None]
    checkpoint: Callable[[], Awaitable[bool]]

    def on_answer(self, call: Flight, answer: Answer) -> None:
        call.home.finish(call, answer, time.time())

    def on_part(self, call: Flight, attempt: str, data: bytes) -> None:
        call.home.on_part(call, attempt, data, call.transcript)

    def on_attempt(self, call: Flight, attempt: Attempt) -> None:
        self.observe(attempt)
        call.home.on_attempt(call, attempt)

    def on_delay(self, call: Flight, until: float, why: Fault) -> None:
        call.home.on_delay(call, until, why, time.time())

    def on_outage(self, call: Flight, why: Fault) -> None:
        call.home.on_outage(call, why, time.time())

    def on_dropped(self, call: Flight) -> None:
        call.home.on_dropped(call, time.time())

    async def before_acting(self, call: Flight) -> bool:
        call.home.mark(call, acting=True, lease_until=call.lease_until)
        # The commit fails for a worker that has been replaced without knowing it.
        return await self.checkpoint() and call.wanted
