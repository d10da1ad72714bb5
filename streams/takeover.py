"""Taking over partitions: load finished work, resume the unfinished, and wait out leases."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from ..client.connection import Connection, despite_outages
from ..client.reader import Reader
from ..schemas.answer import Answer, read_answer
from ..schemas.cache import MIN_STAY_S
from ..schemas.control import Cluster
from ..schemas.environment import SetupError
from ..schemas.records import Record
from .index import SqliteIndex
from .journal import RowData, read_row
from .partition import Partition
from .resume import launch_resumed, resume
from .world import World

# Enough to cover what a dead worker finished but had not yet taken out of the table.
_RECENT_RESULTS = 10_000
# Past this, other requests are served while long-lived answers go on loading.
_WARM_UP_S = 2


class Takeover:
    """For the partitions that a worker gains in one rebalance."""

    def __init__(
        self, world: World, connection: Connection, index: SqliteIndex, cluster: Cluster
    ) -> None:
        self._world, self._connection = world, connection
        self._index, self._cluster = index, cluster
        self._topics = connection.topics
        self._ends: dict[tuple[str, int], int] = {}
        self._loading: asyncio.Task[None] | None = None
        self._released: list[Answer] = []
        self.partitions: dict[int, Partition] = {}

    async def run(
        self, positions: Mapping[int, int], rows_of: Callable[[int], dict[bytes, bytes]]
    ) -> None:
        """If this fails or is cancelled, no partition has been touched."""
        rows = {number: _read_rows(rows_of(number)) for number in positions}
        records: dict[int, dict[int, Record | None]] = {}
        try:
            async with Reader(self._connection) as reader:
                for topic in (self._topics.results, self._topics.kept):
                    ends = await reader.ends(topic, positions)
                    self._ends |= {(topic, number): end for number, end in ends.items()}
                self._loading = asyncio.create_task(despite_outages(self._load_kept))
                await self._load_recent(reader)
                last = await reader.ends(self._topics.requests, positions)
                for number, own in rows.items():
                    offsets = [offset for row in own.values() for offset in row.missing()]
                    records[number] = await reader.fetch(self._topics.requests, number, offsets)
            await asyncio.wait([self._loading], timeout=_WARM_UP_S)
            if self._loading.done():
                self._loading.result()
        except BaseException:
            if self._loading:
                self._loading.cancel()
            raise
        for number, position in positions.items():
            # A broker that lost power can have lost the end of a topic, but not the offsets.
            partition = Partition(self._world, number, min(position, last[number]))
            self.partitions[number] = partition
            partition.warm = self._loading.done()
            resume(partition, rows[number], records[number], time.time())
        for answer in self._released:
            if _awaits(partition := self.partitions[answer.partition], answer):
                partition.on_result(answer, time.time())

    async def settle(self) -> None:
        """Finish loading, and take in what former owners finish, for as long as that matters."""
        await asyncio.gather(self._warm_up(), self._follow_leases())

    async def _warm_up(self) -> None:
        assert self._loading is not None
        await self._loading
        for partition in self.partitions.values():
            if not partition.warm:
                partition.warm = True
                launch_resumed(partition, time.time())

    def _ends_of(self, topic: str) -> dict[int, int]:
        return {number: end for (name, number), end in self._ends.items() if name == topic}

    async def _load_recent(self, reader: Reader) -> None:
        topic = self._topics.results
        if not (ends := {number: end for number, end in self._ends_of(topic).items() if end}):
            return
        # Counted back from the last answer, not from now: the partition may have had no owner.
        since = dict.fromkeys(ends, time.time() - MIN_STAY_S)
        async for run in reader.scan(topic, {n: end - 1 for n, end in ends.items()}, ends, False):
            number = run[0].partition
            since[number] = min(since[number], run[0].timestamp / 1000 - 60)
        starts = await reader.offsets_at(topic, since)
        starts = {
            number: max(start, ends[number] - _RECENT_RESULTS) for number, start in starts.items()
        }
        async for run in reader.scan(topic, starts, ends):
            for record in run:
                if (answer := self._load(record, kept=False)).form == "released":
                    self._released.append(answer)

    async def _load_kept(self) -> None:
        topic, index = self._topics.kept, self._index
        ends, saved = self._ends_of(topic), index.positions()
        if any(saved.get(number, 0) > end for number, end in ends.items()):
            index.clear()  # The topic was deleted and made again.
            saved = {}
        async with Reader(self._connection) as reader:
            beginnings = await reader.beginnings(topic, ends)
            starts = {
                number: max(start, saved.get(number, 0)) for number, start in beginnings.items()
            }
            async for run in reader.scan(topic, starts, ends):
                for record in run:
                    self._load(record, kept=True)
                index.advance({run[-1].partition: run[-1].offset + 1})

    def _load(self, record: Record, kept: bool) -> Answer:
        value = record.value or b""
        try:
            answer = read_answer(value)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"A stored answer is in a format from a newer Carpool: {error}"
            ) from None
        if answer.form != "released" and not self._cluster.purged(answer):
            self._world.answers.add(answer, value, kept)
        return answer

    async def _follow_leases(self) -> None:
        if (wait_s := max(map(leased_until, self.partitions.values())) - time.time()) <= 0:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await despite_outages(self._follow)

    async def _follow(self) -> None:
        async with Reader(self._connection, following=True) as reader:
            async for topic, run in reader.follow(self._ends):
                self._take_in(run, kept=topic == self._topics.kept)

    def _take_in(self, run: list[Record], kept: bool) -> None:
        for record in run:
            partition, answer = self.partitions[record.partition], read_answer(record.value or b"")
            # Most of these are this worker's own, which it has already.
            if partition.owned and _awaits(partition, answer):
                partition.on_result(self._load(record, kept), time.time())


def leased_until(partition: Partition) -> float:
    """Until when a former owner may be finishing one of its flights."""
    flights = partition.flights.by_key.values()
    return max((each.lease_until for each in flights if not each.launched), default=0)


def _awaits(partition: Partition, answer: Answer) -> bool:
    # The same flight may have been released in an earlier move, and leased again since.
    return partition.awaits(answer) and (
        answer.form != "released"
        or answer.until == partition.flights.by_key[answer.key].lease_until > 0
    )


def _read_rows(rows: dict[bytes, bytes]) -> dict[bytes, RowData]:
    try:
        return {key: read_row(value) for key, value in rows.items()}
    except msgspec.DecodeError as error:
        raise SetupError(f"The table holds a row from a newer Carpool: {error}") from None
