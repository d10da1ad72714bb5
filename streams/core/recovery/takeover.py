"""Taking over partitions: load finished work, resume the unfinished, and wait out leases."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ....schemas.events.records import Record
from ....schemas.stored.blocks import Block
from ....schemas.stored.cache import MIN_STAY_S
from ....schemas.stored.control import Cluster
from ....schemas.stored.results import Mark, Release
from ..partition import Partition
from ..state.context import WorkerContext
from ..state.position import Bookmark, Commit
from ..state.rows import RowData, read_row
from .bodies import stand_ins
from .holdings import Holdings
from .logs import Logs, load_result, result_in, survey_requests
from .resume import Stored, resume

# Enough to cover what a dead worker finished but had not yet taken out of the table.
_RECENT_RESULTS = 10_000
_RECENT_S = 60


class Takeover:
    """For the partitions that a worker gains at one time."""

    def __init__(
        self, context: WorkerContext, cluster: Cluster, clock: Callable[[], float]
    ) -> None:
        self._context, self._cluster, self._clock = context, cluster, clock
        self._topics = context.topics
        self._partitions: dict[int, Partition] = {}
        # By topic and partition, where whatever former owners have yet to finish will appear.
        self.result_ends: dict[tuple[str, int], int] = {}

    async def run(
        self,
        logs: Logs,
        holdings: Holdings,
        commits: Mapping[int, Commit],
        rows_of: Callable[[int], Mapping[bytes, bytes]],
    ) -> None:
        """Add the partitions to `holdings`, cold. If this fails or is cancelled, it adds none."""
        rows = {number: _read_rows(rows_of(number)) for number in commits}
        for topic in (self._topics.results, self._topics.kept):
            ends = await logs.ends(topic, commits)
            self.result_ends |= {(topic, number): end for number, end in ends.items()}
        releases = await self._load_recent(logs, commits)
        stored = await self._read_stored(logs, commits, rows)

        leases = holdings.own_leases()
        for number, own in stored.items():
            for entry in (each for row in own.rows.values() for each in row.flights.values()):
                entry.lease_until = max(entry.lease_until, leases.get(entry.id, 0))
            self._partitions[number] = resume(self._context, number, own, self._clock())
        for release in releases:
            self._partitions[release.partition].on_result(release, self._clock())
        holdings.held |= self._partitions

    async def _load_recent(self, logs: Logs, numbers: Iterable[int]) -> list[Release]:
        topic, releases = self._topics.results, list[Release]()
        ends = {number: end for number in numbers if (end := self.result_ends[topic, number])}
        if not ends:
            return releases
        # Counted back from the last answer, not from now: the partition may have had no owner.
        since = dict.fromkeys(ends, self._clock() - MIN_STAY_S)
        lasts = await logs.records_at(topic, {number: end - 1 for number, end in ends.items()})
        for number, last in lasts.items():
            since[number] = min(since[number], last.timestamp / 1000 - _RECENT_S)
        starts = {
            number: max(start, ends[number] - _RECENT_RESULTS)
            for number, start in (await logs.offsets_at(topic, since)).items()
        }
        async for run in logs.scan(topic, starts, ends):
            for record in run:
                result = load_result(self._context, self._cluster, record, kept=False)
                if isinstance(result, Release):
                    releases.append(result)
        return releases

    async def _read_stored(
        self, logs: Logs, commits: Mapping[int, Commit], rows: Mapping[int, dict[bytes, RowData]]
    ) -> dict[int, Stored]:
        topics, stored = self._topics, dict[int, Stored]()
        read = {number: Bookmark.of(commit).landmarks for number, commit in commits.items()}
        surveys = await survey_requests(logs, self._context, read, self._clock())
        journal_ends = await logs.ends(topics.journal, commits)
        for number, own in rows.items():
            named = [offset for row in own.values() for offset in row.named_offsets()]
            records = await logs.fetch(topics.requests, number, named)
            others = stand_ins(self._context.planner, own.values(), records)
            stored[number] = Stored(
                commit=commits[number],
                survey=surveys[number],
                journal_end=journal_ends[number],
                kept_end=self.result_ends[topics.kept, number],
                rows=own,
                records=records | await logs.fetch(topics.requests, number, others),
            )
        return stored

    @property
    def leased_until(self) -> float:
        """Until then, `take_in` must be given all that is written after `result_ends`."""
        return max(each.leases.until for each in self._partitions.values())

    def take_in(self, topic: str, run: Iterable[Record]) -> None:
        for record in run:
            partition, result = self._partitions[record.partition], result_in(record)
            kept = topic == self._topics.kept
            if isinstance(result, Block):
                load_result(self._context, self._cluster, record, kept=kept)
            # Most of these are this worker's own, which it has already.
            elif not isinstance(result, Mark) and partition.leases.awaiting(result):
                load_result(self._context, self._cluster, record, kept=kept)
                partition.on_result(result, self._clock())


def _read_rows(rows: Mapping[bytes, bytes]) -> dict[bytes, RowData]:
    return {key: read_row(value) for key, value in rows.items()}
