"""Reading topics by position, outside any consumer group."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

import structlog
from aiokafka.errors import KafkaError

from ..schemas.events import landmarks
from ..schemas.events.landmarks import Landmark
from ..schemas.events.records import Joiner, Record, piece_of
from ..schemas.settings.environment import SetupError
from .connection import Connection, close, despite_outages, topic_partition
from .patches import consumers
from .patches.disturbance import Disturbance
from .patches.fetching import Fetcher

log = structlog.get_logger()

# What was written after a loss is at most this old, by its writer's clock, when that is noticed.
_RECENT_S = 60

Positions = dict[tuple[str, int], int]  # The next offset to read, by topic and partition.


class Reader:
    """Does one `scan`, `follow` or `fetch` at a time. Values that were cut come back whole."""

    def __init__(
        self, connection: Connection, *, following: bool = False, max_bytes: int | None = None
    ) -> None:
        """`max_bytes` keeps fetches small, so that handling one never holds the loop for long."""
        self._connection = connection
        # A seek must wait out the fetch in flight, while a long wait keeps a follower idle.
        self._wait_ms, self._max_bytes = 1000 if following else 10, max_bytes
        # To hear of new leaders on partitions that it does not read.
        self._options = {"metadata_max_age_ms": 10_000} if following else {}
        self._consumer: Any = None

    async def start(self) -> None:
        consumer = self._connection.new_consumer(**self._options)
        self._disturbance = Disturbance(consumer)
        self._fetcher = Fetcher(consumer, wait_ms=self._wait_ms, max_bytes=self._max_bytes)
        self._consumer = await self._connection.start(consumer)

    async def close(self) -> None:
        if self._consumer is not None:
            consumer, self._consumer = self._consumer, None
            self._fetcher.seek({})
            await close(consumer)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def partitions(self, topic: str) -> range:
        """The numbers of a topic's partitions. Raises SetupError if it cannot be seen."""
        count = await consumers.partition_count(self._consumer, topic)
        if not count:
            raise SetupError(self.why_unseen(topic))
        return range(count)

    async def partition_counts(self) -> dict[str, int]:
        """Of every topic that can be seen."""
        return await consumers.partition_counts(self._consumer)

    def why_unseen(self, topic: str) -> str:
        return (
            f"The topic {topic} is not on {self._connection.address}, or may not be read. "
            "Start a worker first, and check the tenant and kafka.topic_prefix."
        )

    async def ends_of(self, places: Iterable[tuple[str, int]]) -> Positions:
        """`ends`, for partitions of many topics at once."""
        asked = [topic_partition(*place) for place in places]
        await consumers.load_topics(self._consumer, [each.topic for each in asked])
        found = await self._consumer.end_offsets(asked)
        return {(place.topic, place.partition): offset for place, offset in found.items()}

    async def beginnings(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return await self._offsets(self._consumer.beginning_offsets, topic, partitions)

    async def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return await self._offsets(self._consumer.end_offsets, topic, partitions)

    async def _offsets(self, ask: Any, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        await consumers.load_topic(self._consumer, topic)
        found = await ask([topic_partition(topic, partition) for partition in partitions])
        return {place.partition: offset for place, offset in found.items()}

    async def offsets_at(self, topic: str, times: Mapping[int, float]) -> dict[int, int]:
        """The first offset at or after each partition's time, or else its end."""
        asked = {topic_partition(topic, p): max(0, int(at * 1000)) for p, at in times.items()}
        ends = await self.ends(topic, times)
        found = await self._consumer.offsets_for_times(asked)
        return ends | {place.partition: hit.offset for place, hit in found.items() if hit}

    def lag(self) -> int:
        """How many offsets lay beyond what `follow` has read, at its last fetch."""
        return self._fetcher.lag()

    async def scan(
        self, topic: str, starts: Mapping[int, int], ends: Mapping[int, int], join: bool = True
    ) -> AsyncGenerator[list[Record]]:
        """Runs of records, each from one partition, before `ends` or to the end of the log."""
        wanted = {(topic, p): start for p, start in starts.items() if start < ends[p]}
        if not wanted:
            return
        fetcher, joiner = self._fetcher, Joiner()
        fetcher.seek(wanted)
        unfinished = fetcher.positions
        try:
            while unfinished:
                (_, partition), records = await fetcher.poll() or ((topic, -1), [])
                run = [
                    each for each in records if starts[partition] <= each.offset < ends[partition]
                ]
                if run := _joined(run, joiner) if join else run:
                    yield run
                # Asked for an offset that the log lacks, the fetcher goes to its beginning.
                if partition < 0 or (records and records[0].offset < starts[partition]):
                    last = await self.ends(topic, [number for _, number in unfinished])
                    ends = {**ends, **{p: min(ends[p], end) for p, end in last.items()}}
                for (_, number), position in list(unfinished.items()):
                    if max(position, starts[number]) >= ends[number]:
                        fetcher.drop((topic, number))
        finally:
            if fetcher.positions is unfinished:  # Otherwise the reader has gone on to other work.
                fetcher.seek({})

    async def follow(
        self,
        starts: Mapping[tuple[str, int], int],
        join: bool = True,
        relocate: Callable[[], Awaitable[Positions]] | None = None,
    ) -> AsyncGenerator[tuple[str, list[Record]]]:
        """Runs of records with their topic, for ever and through outages.

        If a log loses its end, it goes back far enough to miss nothing that was written since, so
        some records may come again. With `relocate`, the caller says where to go on.
        """
        positions, joiner = dict(starts), Joiner()
        read: dict[tuple[str, int], list[Landmark]] = {place: [] for place in starts}
        self._disturbance.watch(topic for topic, _ in starts)
        self._fetcher.seek(positions)
        while True:
            try:
                place, records = await self._fetcher.poll() or (("", -1), [])
            except KafkaError as error:
                log.warning("Kafka refused a read; retrying", error=repr(error))
                await asyncio.sleep(1)
                continue
            if self._disturbance.seen or (records and records[0].offset < positions[place]):
                self._disturbance.seen = False
                self._fetcher.seek({})
                locate = relocate or partial(self._relocate, dict(starts), read)
                positions = await despite_outages(locate)
                self._fetcher.seek(positions)
            elif records:
                positions[place] = records[-1].offset + 1
                if not relocate:
                    landmarks.extend(read[place], records[-1])
                yield place[0], _joined(records, joiner) if join else records

    async def _relocate(
        self, starts: Positions, read: dict[tuple[str, int], list[Landmark]]
    ) -> Positions:
        """Where to go on after a loss. This also drops the lost landmarks from `read`."""
        positions: Positions = {}
        async with Reader(self._connection) as reader:
            for topic in {topic for topic, _ in starts}:
                known = {
                    number: read[name, number] or [Landmark(start - 1, checksum=None)]
                    for (name, number), start in starts.items()
                    if name == topic
                }
                surviving = await reader.surviving(topic, known)
                times = dict.fromkeys(known, time.time() - _RECENT_S)
                for number, recent in (await reader.offsets_at(topic, times)).items():
                    place, kept = (topic, number), surviving[number]
                    positions[place] = kept[-1].offset + 1 if kept else min(starts[place], recent)
                    read[place] = kept or [Landmark(positions[place] - 1, checksum=None)]
        return positions

    async def surviving(
        self, topic: str, read: Mapping[int, Sequence[Landmark]]
    ) -> dict[int, list[Landmark]]:
        """Each partition's landmarks, without those that were lost with the end of its log."""
        if not read:
            return {}
        beginnings, ends = await self.beginnings(topic, read), await self.ends(topic, read)
        kept = {p: [each for each in read[p] if each.offset < ends[p]] for p in read}
        doubtful = set(kept)
        while True:
            # What retention has deleted cannot be checked, and nothing before it is left to read.
            last = {p: kept[p][-1] for p in doubtful if kept[p]}
            offsets = {p: each.offset for p, each in last.items() if each.offset >= beginnings[p]}
            if not offsets:
                break
            found = await self.records_at(topic, offsets)
            doubtful = {p for p in offsets if not last[p].matches(found.get(p))}
            for partition in doubtful:
                kept[partition].pop()
        return kept

    async def records_at(self, topic: str, offsets: Mapping[int, int]) -> dict[int, Record]:
        """At most one record of each partition, as it is: a piece stays a piece."""
        starts = {partition: offset for partition, offset in offsets.items() if offset >= 0}
        ends = {partition: offset + 1 for partition, offset in starts.items()}
        runs = self.scan(topic, starts, ends, join=False)
        return {run[0].partition: run[0] async for run in runs}

    async def fetch(
        self, topic: str, partition: int, offsets: Sequence[int], max_bytes: float = float("inf")
    ) -> dict[int, Record | None]:
        """The records at these offsets, lowest first, until `max_bytes` have been read.

        None stands for a record that Kafka no longer has. If the log has ever lost its end, an
        offset may hold another record than it did, which only the caller can tell.
        """
        found: dict[int, Record | None] = {}
        wanted = sorted(set(offsets), reverse=True)
        while wanted and max_bytes > 0:
            # Take one fetch from the next wanted offset, which skips any long gap before it.
            starts, ends = {partition: wanted[-1]}, {partition: wanted[0] + 1}
            async with aclosing(self.scan(topic, starts, ends, join=False)) as runs:
                run = await anext(runs, list[Record]())
            by_offset = {record.offset: record for record in run}
            while wanted and max_bytes > 0 and (not run or wanted[-1] <= run[-1].offset):
                offset = wanted.pop()
                record = by_offset.get(offset)
                if record and record.headers and piece_of(record):
                    record = await self._whole(topic, record)
                found[offset] = record
                max_bytes -= len(record.value or b"") if record else 0
        return found

    async def _whole(self, topic: str, last: Record) -> Record | None:
        """The value whose last piece this is. None if Kafka no longer has all of it."""
        piece = piece_of(last)
        assert piece is not None
        value_id, _, piece_count = piece
        ends = {last.partition: last.offset + 1}
        # Pieces are written one after another, but other writers' records may come between.
        for step in range(10):
            start = max(0, last.offset + 1 - piece_count * 4**step)
            joiner = Joiner()
            whole = None
            async for run in self.scan(topic, {last.partition: start}, ends, join=False):
                for record in run:
                    other = piece_of(record)
                    if other and other[0] == value_id:
                        whole = joiner.add(record) or whole
            if whole:
                whole.offset = last.offset
                return whole
            if start == 0:
                break
        return None


def _joined(records: list[Record], joiner: Joiner) -> list[Record]:
    """Each value that was cut stands once, whole, in the place of its last piece."""
    return [*filter(None, map(joiner.add, records))]
