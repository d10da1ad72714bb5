"""The outbox's queues, and the loop that empties them.

Records wait in *lines*. In each *turn* the loop sends one batch from the front of each line. A
*round* is all that was sent between two turns: rounds are acknowledged in order, which is what
`flush` waits for.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import structlog
from aiokafka.errors import KafkaError

from ...schemas.events.records import PIECE_BYTES, Headers, cut
from ...schemas.settings.environment import SetupError
from ..connection import Connection, close
from ..tasks import end, start_essential
from .shared_records import SharedRecord, TailMemory

log = structlog.get_logger()

T = TypeVar("T")
# Key, value, timestamp and headers. A plain tuple, since one is made for every record.
_Item = tuple[bytes | None, bytes | None, int | None, Headers]
_Place = tuple[str, int]  # Topic and partition.
# An idempotent producer retries for ever and in silence. Past this it is replaced.
_LONGEST_TURN_S = 60
_RETRY_S = 0.5
_LARGE_BYTES = 2**16
_MAX_SMALL_BYTES = 16 * 2**20
# Other records wait for at most this many bytes of shared ones.
_SHARED_BYTES_PER_TURN = 4 * 2**20
_SHARED_RECORD_BYTES = 200  # In memory, beside its head.


@dataclass(slots=True, eq=False)
class _Line(Generic[T]):
    """Records that must reach one partition in order."""

    place: _Place
    waiting: deque[T]
    acknowledged: int = 0

    @property
    def sent(self) -> int:
        return self.acknowledged + len(self.waiting)


@dataclass(slots=True)
class _Round:
    """What was sent between two turns: how far each line must get, and who waits for that."""

    goals: list[tuple[_Line[Any], int]]
    flushes: list[asyncio.Future[None]]


@dataclass(slots=True)
class _Batch:
    """An aiokafka batch, and how many of its records each line gave."""

    records: Any
    counts: list[tuple[_Line[Any], int]] = field(default_factory=list[tuple[_Line[Any], int]])


class Outbox:
    """One batch for each partition is on the wire at a time, and what is sent meanwhile waits.

    So an idle outbox adds no wait, and a busy one makes large batches.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._producer: Any = None
        self._lines: dict[_Place, _Line[_Item]] = {}
        self._busy: set[_Line[_Item]] = set()  # Those that may have records waiting.
        # By place, key and stream, with the next to have a turn first.
        self._shared: dict[tuple[_Place, bytes, str], _Line[SharedRecord]] = {}
        self._tail_memory = TailMemory()
        self._touched: set[_Line[Any]] = set()  # Since the last round began.
        self._rounds: deque[_Round] = deque()
        self._wake = asyncio.Event()
        self._flushes: list[asyncio.Future[None]] = []
        self._progress_at: float | None = None
        self._task: asyncio.Task[None] | None = None
        self._small_size = self._large_size = 0
        self.next_round = 1  # What is sent now goes out in this round.
        self.acknowledged_round = 0
        self.ends: dict[_Place, int] = {}  # The offset after our last write to each.

    @property
    def size(self) -> int:
        """The bytes that are held until Kafka acknowledges them."""
        return self._small_size + self.large_size

    @property
    def large_size(self) -> int:
        """The part of `size` that is in large records and shared tails."""
        return self._large_size + self._tail_memory.size

    @property
    def congested(self) -> bool:
        """Whether Kafka is behind even with the small records."""
        return self._small_size > _MAX_SMALL_BYTES

    async def start(self) -> None:
        self._producer = await self._connection.producer()
        self._task = start_essential(self._run())

    async def close(self, timeout_s: float = 5) -> None:
        """What Kafka has not acknowledged within `timeout_s` may be lost."""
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
        line = self._lines.get((topic, partition)) or self._new_line((topic, partition))
        if line not in self._touched:
            self._touch(line)
            self._busy.add(line)
        if value is None or len(value) <= _LARGE_BYTES:
            self._small_size += len(value or b"")
            line.waiting.append((key, value, timestamp_ms, headers))
            return
        view = cast(bytes, memoryview(value))  # So that its pieces are not copies.
        pieces = cut(view, headers) if len(value) > PIECE_BYTES else [(value, headers)]
        for piece, piece_headers in pieces:
            if len(piece) > _LARGE_BYTES:
                self._large_size += len(piece)
            else:
                self._small_size += len(piece)
            line.waiting.append((key, piece, timestamp_ms, piece_headers))

    def send_shared(
        self,
        topic: str,
        partition: int,
        key: bytes,
        head: bytes,
        tails: Sequence[bytes],
        headers: Headers,
        *,
        bulky: bool,
        stream: str,
    ) -> None:
        """A record of `head` and each tail, with no copy of the tails if they are `bulky`.

        Bulky records follow all that `send` was given before for their partition, and keep their
        order within a key and `stream`. But so that a large answer to many callers holds up nobody
        else, other records may pass them. The rest of the same `stream` never does.
        """
        place = topic, partition
        line = self._shared.get((place, key, stream)) if bulky or self._shared else None
        if not bulky and not (line and stream):
            for tail in tails:
                self.send(topic, partition, key, head + tail, headers=headers)
            return
        if line is None:
            line = self._shared[place, key, stream] = _Line(place, deque[SharedRecord]())
        self._touch(line)
        after = (self._lines.get(place) or self._new_line(place)).sent
        for tail in tails:
            record = SharedRecord(
                key=key, head=head, tail=tail, headers=headers, streamed=bool(stream), after=after
            )
            line.waiting.append(record)
            self._count(record, sign=1)

    async def flush(self) -> None:
        """Return once Kafka has acknowledged everything that was sent before this call."""
        if self._touched or self._rounds:
            done = asyncio.get_running_loop().create_future()
            self._flushes.append(done)
            self._wake.set()
            await done

    @property
    def stalled_s(self) -> float:
        """For how long records have been waiting with no turn completed."""
        return 0 if self._progress_at is None else time.monotonic() - self._progress_at

    def _new_line(self, place: _Place) -> _Line[_Item]:
        line = self._lines[place] = _Line(place, deque[_Item]())
        return line

    def _touch(self, line: _Line[Any]) -> None:
        self._touched.add(line)
        self._wake.set()

    def _count(self, record: SharedRecord, sign: int) -> None:
        """Count a shared record's memory as held (+1) or as freed (-1)."""
        if sign > 0:
            self._tail_memory.add(record.tail)
        else:
            self._tail_memory.remove(record.tail)
        size = sign * (_SHARED_RECORD_BYTES + len(record.head))
        if record.streamed:  # Only congestion slows a stream down.
            self._small_size += size
        else:
            self._large_size += size

    async def _run(self) -> None:
        while True:
            if not self._rounds:
                self._progress_at = None
                await self._wake.wait()
                self._progress_at = time.monotonic()
            try:
                async with asyncio.timeout(_LONGEST_TURN_S):
                    await self._take_turn()
                self._progress_at = time.monotonic()  # A long round is not a stalled one.
            except (KafkaError, SetupError, TimeoutError) as error:
                log.warning("Kafka did not take a write; retrying", error=repr(error))
                # An idempotent producer that has failed can stay broken for good.
                await self._drop_producer()
                await asyncio.sleep(_RETRY_S)

    async def _take_turn(self) -> None:
        self._begin_round()
        if self._busy or self._shared:
            self._producer = self._producer or await self._connection.producer()
        try:
            await self._deliver(self._ordinary_batches())
        finally:
            self._busy = {line for line in self._busy if line.waiting or line in self._touched}
        self._end_rounds()
        if self._shared:
            await self._deliver(self._shared_batches())
            self._end_rounds()

    def _begin_round(self) -> None:
        if self._wake.is_set():
            self._wake.clear()
            goals = [(line, line.sent) for line in self._touched]
            self._rounds.append(_Round(goals=goals, flushes=self._flushes))
            self._touched, self._flushes = set(), []
            self.next_round += 1

    def _end_rounds(self) -> None:
        """End the oldest rounds whose lines have all got far enough, and wake their flushes."""
        while self._rounds:
            goals = self._rounds[0].goals
            while goals and goals[-1][0].acknowledged >= goals[-1][1]:
                goals.pop()
            if goals:
                return
            self.acknowledged_round += 1
            for done in self._rounds.popleft().flushes:
                if not done.done():
                    done.set_result(None)

    def _ordinary_batches(self) -> dict[_Place, _Batch]:
        batches: dict[_Place, _Batch] = {}
        now_ms = int(time.time() * 1000)
        for line in [each for each in self._busy if each.waiting]:
            records = self._producer.create_batch()
            append = records.append
            for key, value, at, headers in line.waiting:
                if append(timestamp=at or now_ms, key=key, value=value, headers=[*headers]) is None:
                    break
            batches[line.place] = _Batch(records, counts=[(line, records.record_count())])
        return batches

    def _shared_batches(self) -> dict[_Place, _Batch]:
        """Lines take turns: those that are served go to the back."""
        batches: dict[_Place, _Batch] = {}
        now_ms = int(time.time() * 1000)
        bytes_left = _SHARED_BYTES_PER_TURN
        full: set[_Place] = set()
        for name, line in list(self._shared.items()):
            if not line.waiting:
                del self._shared[name]
                continue
            if bytes_left <= 0:
                break
            if line.place in full:
                continue
            batch = batches.get(line.place) or _Batch(self._producer.create_batch())
            count, append = 0, batch.records.append
            for key, head, tail, headers, _, after in line.waiting:
                if after > self._lines[line.place].acknowledged:
                    break
                if append(timestamp=now_ms, key=key, value=head + tail, headers=[*headers]) is None:
                    full.add(line.place)
                    break
                count += 1
                bytes_left -= len(head) + len(tail)
            if count:
                batch.counts.append((line, count))
                batches[line.place] = batch
                self._shared[name] = self._shared.pop(name)
        return batches

    async def _deliver(self, batches: dict[_Place, _Batch]) -> None:
        """Send the batches, and remove what Kafka acknowledges."""
        sent: deque[tuple[_Place, Any]] = deque()
        try:
            for (topic, partition), batch in batches.items():
                future = await self._producer.send_batch(batch.records, topic, partition=partition)
                sent.append(((topic, partition), future))
            while sent:
                place, acknowledged = sent.popleft()
                self.ends[place] = (await acknowledged).offset
                for line, count in batches[place].counts:
                    self.ends[place] += count
                    self._remove(line, count)
        finally:
            for _, acknowledged in sent:
                acknowledged.cancel()

    def _remove(self, line: _Line[Any], count: int) -> None:
        line.acknowledged += count
        removed = [line.waiting.popleft() for _ in range(count)]
        if isinstance(removed[0], SharedRecord):
            for record in removed:
                self._count(record, sign=-1)
        else:
            sizes = [len(item[1] or b"") for item in removed]
            large = sum([size for size in sizes if size > _LARGE_BYTES])
            self._large_size -= large
            self._small_size -= sum(sizes) - large

    async def _drop_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await close(producer)
