"""Feeding owned partitions: new records, parked ones as memory frees, and the clock."""

from __future__ import annotations

import asyncio
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Callable, Iterator, Mapping

import structlog
from aiokafka.errors import KafkaError

from ...schemas.events.records import COLUMN, TRANSIENT, Record, header
from ...transport.connection import Connection
from ...transport.outbox import Outbox
from ...transport.reader import Positions, Reader
from ...transport.tasks import end
from ..core.partition import Partition
from ..core.recovery.logs import survey_requests
from ..core.state.context import WorkerContext
from ..core.state.lanes import ParkingLane, Unready

log = structlog.get_logger()

# A request takes several times its size in memory, and parked ones are read a few at a time.
_GROWTH = 16
_MAX_REREAD_BYTES = 4 * 2**20
# Timers can also be set by the dispatcher's word, but none of those is urgent.
_LONGEST_SLEEP_S = 0.25
_ROOM_POLL_S = 0.005
_STEP, _COLUMNS_PER_STEP = 128, 4


class Intake:
    """Runs between two rebalances."""

    def __init__(
        self,
        *,
        context: WorkerContext,
        connection: Connection,
        outbox: Outbox,
        partitions: Mapping[int, Partition],
        max_large_bytes: int,
        on_disturbance: Callable[[], None],
    ) -> None:
        """It waits while the outbox is congested, or its large records pass `max_large_bytes`."""
        self._max_large_bytes, self._on_disturbance = max_large_bytes, on_disturbance
        self._context, self._connection = context, connection
        self._outbox, self._partitions = outbox, partitions
        self._topic = connection.topics.requests
        self._reader = Reader(connection, following=True)
        self._parked = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.reading = False

    async def run(self, on_reading: Callable[[], None]) -> None:
        """Return once a partition has failed, and must be taken over again."""
        try:
            async with self._reader, Reader(self._connection) as rereader:
                starts = await self._check_log(rereader)
                self._tick()  # Before any call, which would otherwise be made for expired work.
                self.reading = True
                on_reading()
                works = self._read(starts), self._reread(rereader)
                tasks = [asyncio.create_task(work) for work in works]
                try:
                    done, _ = await asyncio.wait([self._over, *tasks], return_when=FIRST_COMPLETED)
                    for each in done:
                        each.result()
                finally:
                    self.reading = False
                    await end(*tasks)
        finally:
            if self._alarm:
                self._alarm.cancel()

    def stop(self) -> None:
        if not self._over.done():
            self._over.set_result(None)

    def lag(self) -> int:
        return self._reader.lag() if self.reading else 0

    async def _check_log(self, reader: Reader) -> Positions:
        """Where to read on, which is further back if Kafka has lost what was read."""
        partitions = self._partitions
        if read := {number: list(each.position.landmarks) for number, each in partitions.items()}:
            surveys = await survey_requests(reader, self._context, read, time.time())
            for number, partition in partitions.items():
                survey = surveys[number]
                partition.rewind(survey.surviving, survey.restart_at, time.time())
                if partition.disturbed:
                    partition.after_disturbance(time.time())
        return {(self._topic, n): each.position.next_offset for n, each in partitions.items()}

    async def _relocate(self) -> Positions:
        # Noted first, since a rebalance may end this intake before Kafka is back.
        for partition in self._partitions.values():
            partition.disturbed = True
        self._on_disturbance()
        async with Reader(self._connection) as reader:
            return await self._check_log(reader)

    async def _read(self, starts: Positions) -> None:
        if not starts:
            return await asyncio.shield(self._over)
        async for _, run in self._reader.follow(starts, join=False, relocate=self._relocate):
            partition = self._partitions[run[0].partition]
            for records in self._steps(run):
                partition.take(records, now := time.time())
                if partition.timers.next_at < self._alarm_at:
                    self._set_alarm(partition.timers.next_at, now)
                if partition.backlog.lanes:
                    self._parked.set()
                await self._until_room()
                # Not after a few: the columns of one request should go out in one call.
                if len(records) == _COLUMNS_PER_STEP and _is_column(records[-1]):
                    await asyncio.sleep(0)
            if len(run) > 200:
                await asyncio.sleep(0)

    def _steps(self, run: list[Record]) -> Iterator[list[Record]]:
        """The records to take at once. Any one may put a whole answer in the outbox."""
        taken = 0
        while taken < len(run):
            records = run[taken : taken + (1 if self._context.store.cache.large_answers else _STEP)]
            if any(map(_is_column, records)):
                records = records[:_COLUMNS_PER_STEP]
            taken += len(records)
            yield records

    def _is_full(self) -> bool:
        return self._outbox.congested or self._outbox.large_size > self._max_large_bytes

    async def _until_room(self) -> None:
        """Reading waits only for Kafka to take some of our writes, never for a provider."""
        while self._is_full():
            await asyncio.sleep(_ROOM_POLL_S)

    async def _reread(self, reader: Reader) -> None:
        while True:
            self._parked.clear()
            progress = False
            for partition in self._partitions.values():
                try:
                    progress |= await self._unpark(reader, partition)
                except KafkaError as error:
                    log.warning("parked requests cannot be read; retrying", error=repr(error))
            if not any(partition.backlog.lanes for partition in self._partitions.values()):
                await self._parked.wait()
            elif not progress:
                await asyncio.sleep(0.05)

    async def _unpark(self, reader: Reader, partition: Partition) -> bool:
        progress = False
        for lane in list(partition.backlog.lanes):
            # The partition may have gone back during an earlier lane's read.
            if lane not in partition.backlog.lanes or not self._is_worth_reading(partition, lane):
                continue
            room = self._context.memory.room(lane)
            offsets = partition.backlog.peek(lane)[: max(1, room // 4096)]
            max_bytes = max(1, min(room // _GROWTH, _MAX_REREAD_BYTES))
            records = await reader.fetch(self._topic, partition.number, offsets, max_bytes)
            lost = {offset: record for offset, record in records.items() if record is None}
            partition.unpark(lane, lost, time.time())
            for step in self._steps([*filter(None, records.values())]):
                partition.unpark(lane, {each.offset: each for each in step}, time.time())
                await self._until_room()
                if self._context.memory.room(lane) <= 0:
                    break
            progress = True
        return progress

    def _is_worth_reading(self, partition: Partition, lane: ParkingLane) -> bool:
        if not partition.may_unpark(lane):
            return False
        if isinstance(lane, Unready):
            # A request in pieces may be a reply that frees memory, so those are always read.
            return True
        # Waiting for a good deal of room makes each read worth its round trip.
        return self._context.memory.room(lane) >= self._context.memory.worth_reading(lane)

    def _tick(self) -> None:
        now = time.time()
        try:
            for partition in self._partitions.values():
                partition.tick(now)
                if partition.backlog.lanes:
                    self._parked.set()
        finally:
            soonest = min(
                (each.timers.next_at for each in self._partitions.values()), default=now + 1
            )
            self._set_alarm(min(soonest, now + _LONGEST_SLEEP_S), now)

    def _set_alarm(self, at: float, now: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = at
        self._alarm = asyncio.get_running_loop().call_later(at - now + 0.001, self._tick)


def _is_column(record: Record) -> bool:
    """Only a hint, from the header that Carpool's own callers set."""
    return bool(record.headers) and header(record, TRANSIENT) == COLUMN
