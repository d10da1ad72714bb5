"""Calling the providers with no flight, so that no reply, callback or cache entry can come of it.

It takes part in `control` as a worker with no partitions, and so shares quotas and budgets.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import msgspec

from ...dispatch.call import Call
from ...dispatch.dispatcher import Dispatcher
from ...schemas.errors import Fault, fault
from ...schemas.events import wire
from ...schemas.planning.plan import Plan
from ...schemas.settings.models import Settings
from ...schemas.stored.answer import Answer, failed
from ...schemas.stored.audit import Attempt, AuditRecord
from ...schemas.stored.control import Message, Report
from ...schemas.stored.tally import Tally
from ...streams.runtime.heartbeat import Heartbeat
from ...transport.connection import Connection
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.session import Session
from ...transport.tasks import end, start_essential

_LATE = fault("expired", "There was no answer within timeout_s")


class _Call(Call, kw_only=True):
    answer: asyncio.Future[Answer] = msgspec.field(default_factory=asyncio.Future[Answer])


class Sender:
    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings, self._connection = settings, connection
        name = f"replay-{secrets.token_hex(4)}"
        self._ids = (f"{name}-{number}" for number in count(1))
        self._outbox, self._control = Outbox(connection), Control(connection)
        self._heartbeat = Heartbeat(name, self._publish, lambda _: None)
        # It publishes no catalogue, since its routes may point elsewhere than the workers' do.
        self._dispatcher: Dispatcher[Any] = Dispatcher[_Call](
            settings=settings,
            owner=self,
            cluster=self._control.cluster,
            worker=name,
            publish=lambda _: None,
            on_news=self._heartbeat.hurry,
        )
        self.spent = Tally()

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        async with Session() as session:
            await session.open(self._outbox)
            await session.open(self._control)
            self._control.listeners.append(self._hear)
            session.callback(self._heartbeat.beat, self._dispatcher)
            session.push_async_callback(self._dispatcher.close)
            session.push_async_callback(end, start_essential(self._heartbeat.run(self._dispatcher)))
            await self._dispatcher.start()
            yield

    async def send(self, plan: Plan) -> Answer:
        """For one input, or one generation that does not change state."""
        call = _Call(id=next(self._ids), plan=plan, priority=0)
        call.soonest = time.time() + self._settings.timeout_s
        self._dispatcher.submit(call)
        try:
            return await asyncio.wait_for(call.answer, self._settings.timeout_s)
        except TimeoutError:
            return failed(_LATE)
        finally:
            self._dispatcher.abort(call)
            self._audit(call)

    def _audit(self, call: _Call) -> None:
        """With no requests in it, the record adds only to what was spent."""
        lane = call.plan.lane
        record = AuditRecord(
            v=1, kind="flight", at=time.time(), tenant=lane.tenant, requests=[], action="replayed"
        )
        record.flight, record.fingerprint = call.id, call.plan.fingerprint
        record.model, record.route = lane.model, lane.route
        record.attempts, record.usd = call.attempts, call.usd
        if record.attempts:
            self.spent.add(record)
            self._outbox.send(self._connection.topics.audit, 0, None, wire.encode(record))

    def _publish(self, message: Message) -> None:
        publish(self._outbox, self._connection, message)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Report):
            self._heartbeat.hear(message, self._dispatcher)

    # The dispatcher's events

    def on_answer(self, call: _Call, answer: Answer) -> None:
        if not call.answer.done():
            call.answer.set_result(answer)

    def on_delay(self, call: _Call, until: float, why: Fault) -> None:
        self.on_answer(call, failed(why))

    def on_outage(self, call: _Call, why: Fault) -> None:
        self.on_answer(call, failed(why))

    def on_part(self, call: _Call, attempt: str, data: bytes) -> None:
        call.streamed = False  # Nobody has seen it, so it may still be tried again.

    def on_attempt(self, call: _Call, attempt: Attempt) -> None: ...

    def on_dropped(self, call: _Call) -> None: ...

    async def before_acting(self, call: _Call) -> bool:
        return False
