"""Everything that a process writes to Kafka: in order, in batches, until it is acknowledged."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import structlog
from aiokafka.errors import KafkaError

from ..schemas.environment import SetupError
from ..schemas.records import PIECE_BYTES, Headers, cut
from .connection import Connection, close
from .tasks import end, vital

log = structlog.get_logger()

_Item = tuple[bytes | None, bytes | None, int | None, Headers]
_Queues = defaultdict[tuple[str, int], list[_Item]]
_RETRY_S = 0.5


class Outbox:
    """One round is on the wire at a time, and what is sent meanwhile forms the next.

    So an idle outbox adds no wait, and a busy one makes large batches.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._producer: Any = None
        self._queued: _Queues = defaultdict(list)
        self._wake = asyncio.Event()
        self._flushes: list[asyncio.Future[None]] = []
        self._round_began: float | None = None
        self._task: asyncio.Task[None] | None = None
        self.next_round = 1  # What is sent now goes out in this round.
        self.acknowledged_round = 0
        self.size = 0  # Bytes that Kafka has not acknowledged.
        self.ends: dict[tuple[str, int], int] = {}  # The offset after our last write to each.

    async def start(self) -> None:
        self._producer = await self._connection.producer()
        self._task = vital(self._run())

    async def close(self, timeout_s: float = 5) -> None:
        if self._task:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.flush(), timeout_s)
            await end(self._task)
        await self._drop_producer()

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None:
        """Never blocks and never fails. Callers watch `size` and `stalled_s`."""
        if not self._queued:
            self._wake.set()
        queue = self._queued[topic, partition]
        if value is not None:
            self.size += len(value)
            if len(value) > PIECE_BYTES:
                queue += [(key, piece, timestamp_ms, each) for piece, each in cut(value, headers)]
                return
        queue.append((key, value, timestamp_ms, headers))

    async def flush(self) -> None:
        """Return once Kafka has acknowledged everything that was sent before this call."""
        if self._queued or self._round_began is not None:
            self._flushes.append(done := asyncio.get_running_loop().create_future())
            self._wake.set()
            await done

    @property
    def stalled_s(self) -> float:
        return 0 if self._round_began is None else time.monotonic() - self._round_began

    async def _run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            queued, flushes, size = self._queued, self._flushes, self.size
            self._queued, self._flushes = defaultdict(list), []
            self._round_began = time.monotonic()
            self.next_round += 1
            while queued:
                try:
                    await self._deliver(queued)
                    self._round_began = time.monotonic()  # A long round is not a stalled one.
                except (KafkaError, SetupError, TimeoutError) as error:
                    log.warning("Kafka did not take a write; retrying", error=repr(error))
                    # An idempotent producer that has failed can stay broken for good.
                    await self._drop_producer()
                    await asyncio.sleep(_RETRY_S)
            self._round_began = None
            self.acknowledged_round += 1
            self.size -= size
            for done in flushes:
                if not done.done():
                    done.set_result(None)

    async def _deliver(self, queued: _Queues) -> None:
        """Send one batch for each partition, and remove what Kafka acknowledges."""
        producer = self._producer = self._producer or await self._connection.producer()
        now_ms = int(time.time() * 1000)
        sent: deque[tuple[tuple[str, int], int, Any]] = deque()
        try:
            for place, items in queued.items():
                batch = producer.create_batch()
                append = batch.append
                for key, value, at, headers in items:
                    if (
                        append(timestamp=at or now_ms, key=key, value=value, headers=[*headers])
                        is None
                    ):
                        break
                acknowledged = await producer.send_batch(batch, place[0], partition=place[1])
                sent.append((place, batch.record_count(), acknowledged))
            while sent:
                place, count, acknowledged = sent.popleft()
                self.ends[place] = (await acknowledged).offset + count
                del queued[place][:count]
                if not queued[place]:
                    del queued[place]
        finally:
            for *_, acknowledged in sent:
                acknowledged.cancel()

    async def _drop_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await close(producer)
