"""Reading Kafka for the dashboard, for only as long as somebody looks at it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import structlog
from aiokafka.errors import KafkaError

from ...client.history import Filter, History, Pace
from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.stored.audit import AuditRecord, read_dead_letter
from ...transport.connection import Connection
from ...transport.reader import Reader
from ...transport.tasks import end
from .window import Window

log = structlog.get_logger()

# Long enough that a reload or a glance at another tab need not read everything again.
IDLE_S = 30
_RETRY_S = 3
_PULSE_S = 0.5


class Watch:
    def __init__(self, connection: Connection, span_s: int, pace: Pace) -> None:
        self._connection, self._pace = connection, pace
        self.window = Window(span_s, time.time())
        self.request_ends: dict[int, int] = {}  # By partition of `requests`.
        self.kafka_answered_at = 0.0
        self.kafka_answered = asyncio.Event()
        self.loaded = asyncio.Event()  # All that was written before the first look is in.
        self.failed = False
        self.looked_at = time.monotonic()
        self._late = 0.0, 0.0  # When a record was last read, and how old it was.
        self.task = asyncio.create_task(self._run())

    def behind_s(self, now: float) -> float:
        read_at, age_s = self._late
        return age_s if now - read_at < 2 else 0

    async def _run(self) -> None:
        reads = self._pulse(), self._audit(), self._dead_letters()
        tasks = list(map(asyncio.create_task, reads))
        try:
            while (left_s := self.looked_at + IDLE_S - time.monotonic()) > 0:
                done, _ = await asyncio.wait(tasks, timeout=left_s, return_when="FIRST_COMPLETED")
                for task in done:
                    task.result()
        except Exception as error:  # Whatever goes wrong here, the gateway must go on serving.
            log.warning("the dashboard cannot read its topics", error=repr(error))
            self.failed = True
            await asyncio.sleep(_RETRY_S)
        finally:
            await end(*tasks)

    async def _pulse(self) -> None:
        """With no traffic and no worker, nothing else would show whether Kafka is there."""
        topic = self._connection.topics.requests
        async with Reader(self._connection) as reader:
            numbers = await reader.partitions(topic)
            while True:
                with suppress(KafkaError, TimeoutError):
                    async with asyncio.timeout(_RETRY_S):
                        self.request_ends = await reader.ends(topic, numbers)
                    self.kafka_answered_at = time.time()
                    self.kafka_answered.set()
                await asyncio.sleep(_PULSE_S)

    async def _audit(self) -> None:
        await self.kafka_answered.wait()  # So that a failure here is not taken for Kafka's.
        history = History(self._connection, Filter(since=self.window.since), self._pace)
        await self._add(history.scan())
        self.loaded.set()
        await self._add(history.follow())

    async def _add(self, runs: AsyncGenerator[list[AuditRecord]]) -> None:
        async with aclosing(runs):
            async for run in runs:
                now = time.time()
                for record in run:
                    self.window.add(record, now)
                if self.loaded.is_set():
                    self._late = now, now - run[-1].at

    async def _dead_letters(self) -> None:
        await self.kafka_answered.wait()
        topic, since = self._connection.topics.dead_letters, self.window.since
        async with Reader(self._connection, following=True, max_bytes=2**17) as reader:
            times = dict.fromkeys(await reader.partitions(topic), since)
            starts = {(topic, p): at for p, at in (await reader.offsets_at(topic, times)).items()}
            async with aclosing(reader.follow(starts)) as runs:
                async for _, run in runs:
                    for record in run:
                        with suppress(*UNREADABLE):
                            letter = read_dead_letter(record.value or b"")
                            self.window.add_letter(record.offset, letter, time.time())
                    await self._pace()
