"""Forwards dispatcher events, with the time, to the partition that owns the flight."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...schemas.errors import Fault
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import Attempt
from ..core.flights.call import FlightCall


@dataclass(slots=True, kw_only=True)
class Relay:
    observe: Callable[[FlightCall, Attempt], None]
    checkpoint: Callable[[], Awaitable[bool]]

    def on_answer(self, call: FlightCall, answer: Answer) -> None:
        call.listener.on_answer(call, answer, time.time())

    def on_part(self, call: FlightCall, attempt: str, data: bytes) -> None:
        call.listener.on_part(call, attempt, data)

    def on_attempt(self, call: FlightCall, attempt: Attempt) -> None:
        self.observe(call, attempt)
        call.listener.on_attempt(call, attempt)

    def on_delay(self, call: FlightCall, until: float, why: Fault) -> None:
        call.listener.on_delay(call, until, why, time.time())

    def on_outage(self, call: FlightCall, why: Fault) -> None:
        call.listener.on_outage(call, why, time.time())

    def on_dropped(self, call: FlightCall) -> None:
        call.listener.on_dropped(call, time.time())

    async def before_acting(self, call: FlightCall) -> bool:
        call.listener.before_acting(call)
        # The commit fails for a worker that has been replaced without knowing it.
        return await self.checkpoint() and call.wanted
