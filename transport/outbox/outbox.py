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
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import structlog
from aiokafka.errors import KafkaError

from ...schemas.events.records import PIECE_BYTES, Headers, cut
from ...schemas.settings.environment import SetupError
from ..connection import Connection, close
from ..patches.asking import Place
from ..patches.packing import Codec
from ..patches.producing import Batch, Producer
from ..tasks import end, start_essential
from .shared_records import SharedRecord, TailMemory

log = structlog.get_logger()

T = TypeVar("T")
# Key, value, timestamp and headers. A plain tuple, since one is made for every record.
_Item = tuple[bytes | None, bytes | None, int | None, Headers]
# A producer retries for ever and in silence. Past this it is replaced.
_LONGEST_TURN_S = 60
_RETRY_S = 0.5
_LARGE_BYTES = 2**16
_MAX_SMALL_BYTES = 16 * 2**20
# Other records wait for at most this many bytes of shared ones.
_SHARED_BYTES_PER_TURN = 4 * 2**20
# A turn costs its writer, the broker and its reader as much as a dozen records do. So after a round
# of several records, the next waits a little for each of those, to gather more.
_GAP_PER_RECORD_S, _SHORTEST_GAP_S, _LONGEST_GAP_S = 0.00025, 0.0006, 0.004
_WORTH_A_TURN_BYTES = 2**17
_SHARED_RECORD_BYTES = 200  # In memory, beside its head.


@dataclass(slots=True, eq=False)
class _Line(Generic[T]):
    """Records that must reach one partition in order."""

    place: Place
    waiting: deque[T]
    codec: Codec = Codec.NONE
    acknowledged: int = 0

    @property
    def sent(self) -> int:
        return self.acknowledged + len(self.waiting)


@dataclass(slots=True)
class _Round:
    """What was sent between two turns: how far each line must get, and who waits for that."""

    goals: list[tuple[_Line[Any], int]]
    flushes: list[asyncio.Future[None]]


# For each place, its batch, and how many of the records each line gave.
_Batches = dict[Place, tuple[Batch, list[tuple[_Line[Any], int]]]]


class Outbox:
    """One batch for each partition is on the wire at a time, and what is sent meanwhile waits.

    So an idle outbox adds no wait, and a busy one makes large batches.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._producer: Producer | None = None
        self._lines: dict[Place, _Line[_Item]] = {}
        self._busy: set[_Line[_Item]] = set()  # Those that may have records waiting.
        # By place, key and stream, with the next to have a turn first.
        self._shared: dict[tuple[Place, bytes, str], _Line[SharedRecord]] = {}
        self._tail_memory = TailMemory()
        self._touched: set[_Line[Any]] = set()  # Since the last round began.
        self._rounds: deque[_Round] = deque()
        self._wake = asyncio.Event()
        self._with_parts: set[Place] = set()
        self._gather_until = 0.0
        self._flushes: list[asyncio.Future[None]] = []
        self._progress_at: float | None = None
        self._task: asyncio.Task[None] | None = None
        self._small_size = self._large_size = 0
        self.next_round = 1  # What is sent now goes out in this round.
        self.acknowledged_round = 0
        self.ends: dict[Place, int] = {}  # The offset after our last write to each.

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
        await self._new_producer()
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
                self.send(topic, partition, key, head + tail, None, headers)
            if stream:
                self._with_parts.add(place)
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

    def _new_line(self, place: Place) -> _Line[_Item]:
        line = self._lines[place] = _Line(place, deque[_Item](), self._codec_for(place[0]))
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
                wait_s = self._gather_until - time.monotonic()
                if (
                    wait_s >= _SHORTEST_GAP_S
                    and not self._flushes
                    and self.size < _WORTH_A_TURN_BYTES
                ):
                    await asyncio.sleep(wait_s)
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
        producer = self._producer or await self._new_producer()
        try:
            await self._deliver(producer, self._ordinary_batches(producer))
        finally:
            self._busy = {line for line in self._busy if line.waiting or line in self._touched}
        self._end_rounds()
        if self._shared:
            await self._deliver(producer, self._shared_batches(producer))
            self._end_rounds()

    def _begin_round(self) -> None:
        if self._wake.is_set():
            self._wake.clear()
            goals = [(line, line.sent) for line in self._touched]
            gap_s = _GAP_PER_RECORD_S * sum([len(line.waiting) for line in self._touched])
            self._gather_until = time.monotonic() + min(gap_s, _LONGEST_GAP_S)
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

    def _ordinary_batches(self, producer: Producer) -> _Batches:
        batches: _Batches = {}
        now_ms = int(time.time() * 1000)
        for line in [each for each in self._busy if each.waiting]:
            # Other replies would take longer to compress than to serve, but parts shrink tenfold.
            codec = line.codec or (Codec.GZIP if line.place in self._with_parts else Codec.NONE)
            batch, count = producer.new_batch(line.place, codec), 0
            append = batch.append
            for key, value, at, headers in line.waiting:
                if append(count, at or now_ms, key, value, [*headers]) is None:
                    break
                count += 1
            batch.count, batches[line.place] = count, (batch, [(line, count)])
        self._with_parts.clear()
        return batches

    def _shared_batches(self, producer: Producer) -> _Batches:
        """Lines take turns: those that are served go to the back."""
        batches: _Batches = {}
        now_ms = int(time.time() * 1000)
        bytes_left = _SHARED_BYTES_PER_TURN
        full: set[Place] = set()
        for name, line in list(self._shared.items()):
            if not line.waiting:
                del self._shared[name]
                continue
            if bytes_left <= 0:
                break
            if line.place in full:
                continue
            batch, counts = batches.get(line.place) or (
                producer.new_batch(line.place, Codec.NONE),
                [],
            )
            count, append = 0, batch.append
            for key, head, tail, headers, _, after in line.waiting:
                if after > self._lines[line.place].acknowledged:
                    break
                if append(batch.count + count, now_ms, key, head + tail, [*headers]) is None:
                    full.add(line.place)
                    break
                count += 1
                bytes_left -= len(head) + len(tail)
            if count:
                counts.append((line, count))
                batch.count += count
                batches[line.place] = batch, counts
                self._shared[name] = self._shared.pop(name)
        return batches

    async def _deliver(self, producer: Producer, batches: _Batches) -> None:
        """Send the batches, and remove what Kafka acknowledges."""

        def on_written(place: Place, offset: int) -> None:
            batch, counts = batches[place]
            self.ends[place] = offset + batch.count
            for line, count in counts:
                self._remove(line, count)

        await producer.write({place: batch for place, (batch, _) in batches.items()}, on_written)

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

    async def _new_producer(self) -> Producer:
        self._producer = Producer(await self._connection.producer())
        return self._producer

    async def _drop_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await close(producer.started)

    def _codec_for(self, topic: str) -> Codec:
        topics = self._connection.topics
        if topics.is_private(topic):
            return Codec.ZSTD
        return Codec.GZIP if topic == topics.audit else Codec.NONE
