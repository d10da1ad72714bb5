"""Bounded memory: a lane past its share leaves its requests in Kafka, and reads them later."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, islice

from ....schemas.planning.plan import Lane
from .journal import Journal, Member, ParkedEntry, RowData

# Requests in pieces, whose real lane is unknown until they are read whole.
LARGE = Lane("", "large", "", 0)
# Requests that need long-lived answers, while those are still being loaded.
COLD = Lane("", "cold", "", 0)
_CHUNK = 1000


class Memory:
    """A lane may hold as much of its pool as is still free.

    So one lane gets half, two get a third each, and there is always room for another. Tickets,
    whose lanes name no route, have a pool apart: they must not take their children's room.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._sizes = max_bytes // 3, max_bytes * 2 // 3
        self._free = list(self._sizes)
        self._used: dict[Lane, int] = {}

    @property
    def total(self) -> int:
        return sum(self._sizes) - sum(self._free)

    @property
    def pressure(self) -> float:
        """1 when the fullest lane has no room."""
        shares = (2 * self.room(lane) / self._sizes[bool(lane.route)] for lane in self._used)
        return 1 - min(shares, default=1)

    def charge(self, lane: Lane, size: int) -> None:
        self._free[bool(lane.route)] -= size
        if used := self._used.get(lane, 0) + size:
            self._used[lane] = used
        else:
            self._used.pop(lane, None)

    def room(self, lane: Lane) -> int:
        """The bytes that the lane may still take."""
        if not lane.tenant:  # LARGE or COLD: what is read from them goes on to its own lane.
            return self.max_bytes
        return (self._free[bool(lane.route)] - self._used.get(lane, 0)) // 2

    def worth_reading(self, lane: Lane) -> int:
        """The room at which to read parked requests back. An empty lane takes any."""
        return 1 + self._used.get(lane, 0) // 16


@dataclass(slots=True, eq=False)
class Parked(Member):
    lane: Lane
    offsets: array[int]

    def write(self, data: RowData) -> int:
        data.parked.append(ParkedEntry(self.lane, self.offsets.tolist()))
        return 600 + 9 * len(self.offsets)


class Backlog:
    """The offsets of one partition's parked requests: eight bytes each."""

    def __init__(self, memory: Memory, journal: Journal) -> None:
        self._memory, self._journal = memory, journal
        self.lanes: dict[Lane, deque[Parked]] = {}
        self.counts = Counter[Lane]()

    def admits(self, lane: Lane) -> bool:
        room = self._memory.room(lane)
        # Newcomers overtake parked requests only when reading those back cannot keep up.
        return room > (self._memory.max_bytes // 16 if lane in self.lanes else 0)

    def park(self, lane: Lane, offset: int) -> None:
        chunks = self.lanes.setdefault(lane, deque())
        if not chunks or chunks[-1].row or len(chunks[-1].offsets) >= _CHUNK:
            chunks.append(chunk := Parked(lane, array("q")))
            self._journal.add(chunk)
        chunks[-1].offsets.append(offset)
        self.counts[lane] += 1

    def peek(self, lane: Lane) -> list[int]:
        return list(islice(chain.from_iterable(each.offsets for each in self.lanes[lane]), _CHUNK))

    def remove(self, lane: Lane, offsets: Collection[int]) -> None:
        """Forget those of the peeked offsets that have been read."""
        if lane not in self.lanes:  # The partition has gone back meanwhile.
            return
        chunks, seen = self.lanes[lane], 0
        kept: list[Parked] = []
        while chunks and seen < _CHUNK:
            chunk = chunks.popleft()
            seen += len(chunk.offsets)
            self.counts[lane] -= len(chunk.offsets)
            chunk.offsets = array("q", [each for each in chunk.offsets if each not in offsets])
            self.counts[lane] += len(chunk.offsets)
            if chunk.offsets:
                self._journal.touch(chunk, urgent=False)
                kept.append(chunk)
            else:
                self._journal.finish(chunk)
        chunks.extendleft(reversed(kept))
        if not chunks:
            del self.lanes[lane], self.counts[lane]

    def forget_from(self, position: int) -> None:
        """These offsets will be read again, and may hold other records by now."""
        lanes, self.lanes, self.counts = self.lanes, {}, Counter[Lane]()
        for lane, chunks in lanes.items():
            for chunk in chunks:
                self._journal.finish(chunk, urgent=True)
                for offset in chunk.offsets:
                    if offset < position:
                        self.park(lane, offset)
