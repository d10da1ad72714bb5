"""Taking over partitions: load finished work, resume the unfinished, and wait out leases."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import msgspec

from ....schemas.events.landmarks import Landmark
from ....schemas.events.records import Record
from ....schemas.settings.environment import SetupError
from ....schemas.stored.answer import Answer, read_answer
from ....schemas.stored.cache import MIN_STAY_S
from ....schemas.stored.control import Cluster
from ....transport.connection import Connection, despite_outages
from ....transport.reader import Reader
from ..context import WorkerContext
from ..partition import Partition
from ..state.bookmark import Bookmark, Commit
from ..state.journal import RowData, read_row
from ..webhooks.marks import came_late
from .resume import Stored, recover, stand_ins

# Enough to cover what a dead worker finished but had not yet taken out of the table.
_RECENT_RESULTS = 10_000


class Takeover:
    """For the partitions that a worker gains in one rebalance."""

    def __init__(self, world: WorkerContext, connection: Connection, cluster: Cluster) -> None:
        self._world, self._connection, self._cluster = world, connection, cluster
        self._topics = connection.topics
        self._ends: dict[tuple[str, int], int] = {}
        self._released: list[Answer] = []
        self.partitions: dict[int, Partition] = {}

    async def run(
        self,
        commits: Mapping[int, Commit],
        rows_of: Callable[[int], dict[bytes, bytes]],
        leaving: Iterable[Partition],
    ) -> None:
        """If this fails or is cancelled, no partition has been touched. They begin cold.

        `leaving` are partitions whose running calls this worker is still finishing.
        """
        rows = {number: _read_rows(rows_of(number)) for number in commits}
        async with Reader(self._connection) as reader:
            for topic in (self._topics.results, self._topics.kept):
                ends = await reader.ends(topic, commits)
                self._ends |= {(topic, number): end for number, end in ends.items()}
            await self._load_recent(reader)
            stored = await self._read_stored(reader, commits, rows)
        leases = {f.id: f.lease_until for p in leaving for f in p.flights.by_key.values()}
        for number, own in stored.items():
            for entry in (each for row in own.rows.values() for each in row.flights.values()):
                entry.lease_until = max(entry.lease_until, leases.get(entry.id, 0))
            self.partitions[number] = recover(self._world, number, own, time.time())
        for answer in self._released:
            self.partitions[answer.partition].on_result(answer, time.time())

    async def _read_stored(
        self,
        reader: Reader,
        commits: Mapping[int, Commit],
        rows: Mapping[int, dict[bytes, RowData]],
    ) -> dict[int, Stored]:
        topic, stored = self._topics.requests, dict[int, Stored]()
        read = {number: Bookmark.of(commit).landmarks for number, commit in commits.items()}
        surviving, restart_at = await check_requests(reader, self._world, read)
        journal_ends = await reader.ends(self._topics.journal, commits)
        for number, own in rows.items():
            named = [offset for row in own.values() for offset in row.missing()]
            records = await reader.fetch(topic, number, named)
            others = stand_ins(self._world.planner, own.values(), records)
            stored[number] = Stored(
                commit=commits[number],
                surviving=surviving[number],
                restart_at=restart_at[number],
                journal_end=journal_ends[number],
                kept_end=self._ends[self._topics.kept, number],
                rows=own,
                records=records | await reader.fetch(topic, number, others),
            )
        return stored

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
                if (answer := load(self._world, self._cluster, record, False)).form == "released":
                    self._released.append(answer)

    async def follow_leases(self) -> None:
        """Take in what former owners finish, for as long as that matters."""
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
            if partition.awaits(answer):
                partition.on_result(load(self._world, self._cluster, record, kept), time.time())


async def check_requests(
    reader: Reader, world: WorkerContext, read: Mapping[int, list[Landmark]]
) -> tuple[dict[int, list[Landmark]], dict[int, int]]:
    """The landmarks that `requests` still has, and where to read from if that is none.

    Reading the whole log again would only tell the callers of old requests that they expired.
    """
    longest_s = max(world.settings.timeout_s, world.settings.job_timeout_s)
    times = dict.fromkeys(read, time.time() - longest_s)
    topic = world.topics.requests
    return await reader.surviving(topic, read), await reader.offsets_at(topic, times)


def load(world: WorkerContext, cluster: Cluster, record: Record, kept: bool) -> Answer:
    """Make a stored answer known to this worker, unless it has been purged."""
    value = record.value or b""
    try:
        answer = read_answer(value)
    except msgspec.DecodeError as error:
        raise SetupError(f"A stored answer is in a format from a newer Carpool: {error}") from None
    late = answer.form == "mark" and came_late(answer, world.answers)
    if answer.form != "released" and not late and not cluster.purged(answer):
        world.answers.add(answer, value, kept)
    return answer


def leased_until(partition: Partition) -> float:
    """Until when a former owner may be finishing one of its flights."""
    flights = partition.flights.by_key.values()
    return max((each.lease_until for each in flights if not each.launched), default=0)


def _read_rows(rows: dict[bytes, bytes]) -> dict[bytes, RowData]:
    try:
        return {key: read_row(value) for key, value in rows.items()}
    except msgspec.DecodeError as error:
        raise SetupError(f"The table holds a row from a newer Carpool: {error}") from None
