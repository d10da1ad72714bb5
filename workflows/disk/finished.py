"""Which records are only history: no unfinished work and no retry depends on them."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import Self

import msgspec

from ...schemas.events.topics import Topics
from ...schemas.stored.cache import held_until
from ...streams.core.state.rows import RowData
from ...transport.connection import Connection, admin_api, topic_partition
from ...transport.pipeline_topics import committed_offsets
from ...transport.reader import Reader
from .journal import live_rows

# The key of the records that `purge --history` writes, which ask for nothing.
FILLER = "carpool-purge"
# A large request is named by its last piece, and its others were written just before.
_MARGIN_S = 5


class _Promise(msgspec.Struct):
    """Of any record of `results.kept`."""

    pinned: bool = False
    at: float = 0
    until: float = 0


_read_promise = msgspec.msgpack.Decoder(_Promise).decode


class Finished:
    """A view of one moment. Work only ever finishes, so what it calls history stays so."""

    def __init__(self, reader: Reader, topics: Topics) -> None:
        self._reader, self._topics = reader, topics
        self.unfinished_since = math.inf  # When the oldest unfinished request was written.
        self.promised_until = 0.0  # The end of the latest promise that `limits` has stopped at.
        self._requests: dict[int, int] = {}  # By partition, the first offset that is needed.
        self._journal: dict[int, int] = {}

    @classmethod
    async def look(cls, connection: Connection, reader: Reader) -> Self:
        finished, topics = cls(reader, connection.topics), connection.topics
        numbers = await reader.partitions(topics.requests)
        # In this order: what is unfinished below a commit was in the journal before that commit.
        async with connection.admin() as admin:
            commits = await committed_offsets(admin, topics.group, topics.requests)
        finished._requests = await reader.beginnings(topics.requests, numbers)
        for number, offset in commits.items():
            finished._requests[number] = max(finished._requests[number], offset)
        await finished._read_journal(numbers)
        await finished._find_oldest()
        return finished

    async def _read_journal(self, numbers: range) -> None:
        reader, topic = self._reader, self._topics.journal
        self._journal = await reader.ends(topic, numbers)
        for number, offset, _, row in await live_rows(reader, topic):
            self._journal[number] = min(self._journal[number], offset)
            self._requests[number] = int(min(self._requests[number], _first_named(row)))

    async def _find_oldest(self) -> None:
        reader, topic = self._reader, self._topics.requests
        starts, ends = (
            await reader.beginnings(topic, self._requests),
            await reader.ends(topic, self._requests),
        )
        times: dict[int, float] = {}
        for number, offset in self._requests.items():
            needed = {number: max(offset, starts[number])}
            async with aclosing(reader.scan(topic, needed, ends, join=False)) as runs:
                async for run in runs:
                    if first := next((r for r in run if r.key != FILLER.encode()), None):
                        times[number] = first.timestamp / 1000 - _MARGIN_S
                        break
        if times:
            self.unfinished_since = min(times.values())
            for number, offset in (await reader.offsets_at(topic, times)).items():
                self._requests[number] = min(self._requests[number], offset)

    async def limits(self, topic: str, wanted: Mapping[int, int]) -> dict[int, int]:
        """By partition, the offset before which all is history, or the wanted one if it is less."""
        topics, needed = self._topics, dict(wanted)
        if topic == topics.requests:
            needed = self._requests
        elif topic == topics.journal:
            needed = self._journal
        elif topic in (topics.results, topics.kept) and self.unfinished_since < math.inf:
            # After a crash, unfinished work adopts the answers that it already has.
            since = dict.fromkeys(wanted, self.unfinished_since)
            needed = await self._reader.offsets_at(topic, since)
        limits = {number: min(offset, needed[number]) for number, offset in wanted.items()}
        if topic == topics.kept:
            starts = await self._reader.beginnings(topic, limits)
            return {n: await self._before_promises(n, starts[n], end) for n, end in limits.items()}
        return limits

    async def _before_promises(self, number: int, start: int, end: int) -> int:
        """A log is deleted only from its beginning, so one live promise keeps all after it."""
        now, passed = time.time(), start
        async with aclosing(
            self._reader.scan(self._topics.kept, {number: start}, {number: end})
        ) as runs:
            async for run in runs:
                for record in run:
                    promise = _read_promise(record.value or b"")
                    until = held_until(at=promise.at, until=promise.until)
                    if promise.pinned and until > now:
                        self.promised_until = max(self.promised_until, until)
                        return passed
                    passed = record.offset + 1
        return min(passed, end)


def _first_named(data: RowData) -> float:
    flights = data.flights.values()
    offsets = [
        *(flight.first for flight in flights),
        *(waiter.offset for flight in flights for waiter in flight.callers),
        *(each.offset for each in data.held),
        *(offset for each in data.parked for offset in each.offsets),
    ]
    return min((offset for offset in offsets if offset >= 0), default=math.inf)


async def delete_before(connection: Connection, cuts: Mapping[tuple[str, int], int]) -> None:
    """Nobody can read those records afterwards. Kafka then deletes the files that they fill."""
    records = {
        topic_partition(*place): admin_api.RecordsToDelete(before_offset=offset)
        for place, offset in cuts.items()
    }
    if records:
        async with connection.admin() as admin:
            await admin.delete_records(records)
