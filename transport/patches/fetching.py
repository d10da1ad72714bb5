"""Fetching from the leaders of some partitions, a little ahead of whoever reads them."""

from __future__ import annotations

import asyncio
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from ...schemas.events.records import Record
from . import asking
from .asking import COUNT, NO_LEADER, RETRY_S, Place
from .unpacking import Step, next_offset_in, unpack

_API = 1
_PARTITION_BYTES, _FETCH_BYTES = 2**20, 50 * 2**20
_BRIEF_WAIT_MS = 10
# What is read before the event loop gets a turn.
_TURN_BYTES, _BYTES_PER_RECORD = 4 * 2**20, 800
_READ_COMMITTED = 1  # A request in an aborted transaction was never made.
_OPTIONS = struct.Struct(">iiiib")  # No replica, the wait, least and most bytes, and isolation.
_ABORTED = struct.Struct(">qq")  # A producer, and its transaction's first offset.


class _Layout(NamedTuple):
    """How one version of a fetch is written. `x` is a byte that is sent as 0, or not read."""

    version: int
    session: bytes  # Says that the broker need not remember this fetch.
    asked: struct.Struct  # Partition, offset and most bytes, with `_UNKNOWN` around the offset.
    last: bytes  # The topics for a session to forget: none.
    topics_at: int  # In the answer.
    answered: struct.Struct  # Partition, error, the log's end, and how many were aborted.


_UNKNOWN = -1
# The first version that carries zstd, and the oldest that knows of transactions.
_NEW = _Layout(
    version=10,
    session=struct.pack(">ii", 0, -1),
    asked=struct.Struct(">iiqqi"),
    last=COUNT.pack(0),
    topics_at=14,
    answered=struct.Struct(">ihq16xi"),
)
_OLD = _Layout(
    version=4,
    session=b"",
    asked=struct.Struct(">iqi"),
    last=b"",
    topics_at=8,
    answered=struct.Struct(">ihq8xi"),
)


class Fetcher:
    """`seek`, and then `poll`. Each leader has its own fetch, so a slow one delays no other."""

    def __init__(self, consumer: Any, *, wait_ms: int, max_bytes: int | None) -> None:
        """`consumer` gives its connections, and must be assigned nothing."""
        self._consumer, self._client = consumer, consumer._client
        self._wait_ms, self._max_bytes = wait_ms, max_bytes
        self.positions: dict[Place, int] = {}  # The offset after all that `poll` has given.
        self._fetch_from: dict[Place, int] = {}  # The next to be served is first.
        self._log_ends: dict[Place, int] = {}
        self._unread: dict[Place, deque[Iterator[Step]]] = {}  # An iterator for each fetch.
        self._by_leader: dict[int, set[Place]] | None = None  # None until `_leaders` is asked.
        self._fetches: dict[int, asyncio.Task[None]] = {}  # By leader.
        self._news: asyncio.Future[None] | None = None  # What `poll` waits for.
        self._error: Exception | None = None
        self._read_bytes = 0  # In this turn of the event loop.
        self._client.cluster.add_listener(self._on_metadata)

    def seek(self, starts: Mapping[Place, int]) -> None:
        """Read these partitions and no others, forgetting whatever was fetched."""
        for task in self._fetches.values():
            task.cancel()
        self.positions, self._fetch_from = dict(starts), dict(starts)
        self._fetches, self._unread, self._log_ends = {}, {}, {}
        self._by_leader = self._error = None
        if starts:
            self._client.set_topics({topic for topic, _ in starts})

    def drop(self, place: Place) -> None:
        del self.positions[place], self._fetch_from[place]
        self._unread.pop(place, None)
        self._by_leader = None

    def lag(self) -> int:
        """How many offsets lay beyond the positions at the last fetch."""
        return sum(max(0, self._log_ends.get(p, 0) - at) for p, at in self.positions.items())

    async def poll(self) -> tuple[Place, list[Record]] | None:
        """Some records of one partition, perhaps none. Raises KafkaError.

        None if a fetch brought nothing, or leaders may have changed.
        """
        if self._read_bytes > _TURN_BYTES:
            self._read_bytes = 0
            await asyncio.sleep(0)
        if not (self._unread or self._error):
            self._start_fetches()
            self._read_bytes = 0
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        error, self._error = self._error, None
        if error:
            raise error
        return self._take_step() if self._unread else None

    def _take_step(self) -> tuple[Place, list[Record]]:
        """Partitions take turns, so that one with much to inflate holds up no other."""
        fetches = self._unread.pop(place := next(iter(self._unread)))
        try:
            step = next(fetches[0])
        except errors.KafkaError:
            self._fetch_from[place] = self.positions[place]  # The other partitions go on.
            raise
        if step.is_last:
            fetches.popleft()
        if fetches:
            self._unread[place] = fetches
        self.positions[place] = step.next_offset
        self._read_bytes += step.size + _BYTES_PER_RECORD * len(step.records)
        # They begin once the reader lets the loop run. If there is no backlog, its work goes first.
        if self._unread or self._log_ends.get(place, 0) > step.next_offset:
            self._start_fetches()
        return place, step.records

    def _on_metadata(self, _: object) -> None:
        self._by_leader = None
        self._notify()

    def _notify(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _leaders(self) -> dict[int, set[Place]]:
        if self._by_leader is None:
            self._by_leader = {}
            for place in self._fetch_from:
                self._by_leader.setdefault(asking.leader_of(self._client, place), set()).add(place)
        return self._by_leader

    def _start_fetches(self) -> None:
        for node in self._leaders():
            if node not in self._fetches:
                self._fetches[node] = asyncio.create_task(self._fetch(node))

    async def _fetch(self, node: int) -> None:
        fetches = self._fetches  # A seek replaces them.
        try:
            if node == NO_LEADER or not await self._fetch_from_leader(node):
                self._client.force_metadata_update()
                await asyncio.sleep(RETRY_S)
        except Exception as error:
            self._error = error
        del fetches[node]
        self._notify()

    async def _fetch_from_leader(self, node: int) -> bool:
        """False if the leaders should be looked up again."""
        try:
            connection = await asking.connection_to(self._client, node)
            layout = _NEW if asking.highest_version(connection, _API) >= _NEW.version else _OLD
            own, unread = self._leaders().get(node, set[Place]()), self._unread
            # A partition is fetched at most one fetch ahead of the one that is being read.
            asked = {
                place: offset
                for place, offset in self._fetch_from.items()
                if place in own and not (place in unread and len(unread[place]) > 1)
            }
            if not asked:
                return True
            # One that is left out must not have to wait long for the next fetch.
            wait_ms = self._wait_ms if len(asked) == len(own) else _BRIEF_WAIT_MS
            parts = self._question(layout, asked, wait_ms)
            answer = await asking.ask(connection, api=_API, version=layout.version, parts=parts)
        except errors.KafkaError:
            return False
        refusals = self._take_in(answer, layout, asked)
        for place, code in refusals.items():
            if code == errors.OffsetOutOfRangeError.errno:
                await self._go_to_beginning(place, asked[place])
            elif code == errors.TopicAuthorizationFailedError.errno:
                raise errors.TopicAuthorizationFailedError(place[0])
            else:
                asking.warn_of_refusal(place[0], code)
        return all(code == errors.OffsetOutOfRangeError.errno for code in refusals.values())

    def _question(self, layout: _Layout, asked: Mapping[Place, int], wait_ms: int) -> list[bytes]:
        most, pack = self._max_bytes or _PARTITION_BYTES, layout.asked.pack
        if layout is _NEW:
            entries = [
                (t, (pack(p, _UNKNOWN, at, _UNKNOWN, most),)) for (t, p), at in asked.items()
            ]
        else:
            entries = [(t, (pack(p, at, most),)) for (t, p), at in asked.items()]
        options = _OPTIONS.pack(-1, wait_ms, 1, self._max_bytes or _FETCH_BYTES, _READ_COMMITTED)
        return [options, layout.session, *asking.by_topic(entries), layout.last]

    def _take_in(
        self, answer: bytes, layout: _Layout, asked: Mapping[Place, int]
    ) -> dict[Place, int]:
        """Returns the error code of each partition that was refused."""
        refusals: dict[Place, int] = {}
        at = layout.topics_at + 4
        for _ in range(COUNT.unpack_from(answer, layout.topics_at)[0]):
            topic, count, at = asking.read_name(answer, at)
            for _ in range(count):
                partition, code, log_end, aborted = layout.answered.unpack_from(answer, at)
                aborted_at = at + layout.answered.size
                size_at = aborted_at + _ABORTED.size * aborted if aborted > 0 else aborted_at
                size = COUNT.unpack_from(answer, size_at)[0]
                place, at = (topic, partition), size_at + 4
                if code:
                    refusals[place] = code
                else:
                    self._log_ends[place] = log_end
                if size > 0:
                    # Since it was asked for, it may have been dropped, or come from a new leader.
                    if not code and self._fetch_from.get(place) == asked[place]:
                        transactions = _ABORTED.iter_unpack(answer[aborted_at:size_at])
                        self._keep(place, answer[at : at + size], list(transactions))
                    at += size
        return refusals

    def _keep(self, place: Place, data: bytes, aborted: list[tuple[int, int]]) -> None:
        start = self._fetch_from[place]
        if (next_offset := next_offset_in(data, start)) == start:
            return  # Part of a batch. It comes whole once its partition is the first to be served.
        del self._fetch_from[place]  # So that it goes to the back.
        self._fetch_from[place] = next_offset
        steps = unpack(data, partition=place[1], start=start, aborted=aborted)
        self._unread.setdefault(place, deque()).append(steps)

    async def _go_to_beginning(self, place: Place, lacking: int) -> None:
        """For an offset that retention has deleted, or that went with the end of the log."""
        found = await self._consumer.beginning_offsets([partition := TopicPartition(*place)])
        if self._fetch_from.get(place) == lacking and place not in self._unread:
            self.positions[place] = self._fetch_from[place] = found[partition]
