"""Bounded memory: a lane past its share leaves its requests in Kafka, and reads them later."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Collection
from enum import Enum
from itertools import chain, islice
from typing import NamedTuple

from ....schemas.planning.plan import Lane
from .journal import Journal, Member
from .rows import ParkedEntry, RowData

_CHUNK = 1000


class TicketLane(NamedTuple):
    """The lane of tickets and webhook deliveries, which wait for children and not for a route."""

    model: str  # Or else `webhook <name>`.
    tenant: str
    priority: int


class Unready(Enum):
    """Why a record is parked before its own lane is known."""

    IN_PIECES = "large"  # It must be fetched whole before it can be read.
    COLD = "cold"  # It needs long-lived answers, and those are still being loaded.


MemoryLane = Lane | TicketLane  # What memory is charged to.
ParkingLane = Lane | TicketLane | Unready


def stored_form(lane: ParkingLane) -> Lane:
    """As rows and heartbeats name a lane: with blanks for what its kind lacks."""
    if isinstance(lane, Unready):
        return Lane(route="", model=lane.value, tenant="", priority=0)
    if isinstance(lane, TicketLane):
        return Lane(route="", model=lane.model, tenant=lane.tenant, priority=lane.priority)
    return lane


def read_lane(stored: tuple[str, str, str, int]) -> ParkingLane:
    lane = Lane._make(stored)
    if lane.route:
        return lane
    if lane.tenant:
        return TicketLane(model=lane.model, tenant=lane.tenant, priority=lane.priority)
    return Unready(lane.model)


class Memory:
    """A lane may hold as much of its pool as is still free.

    So one lane gets half, two get a third each, and there is always room for another. Tickets have
    a pool apart: they must not take their children's room.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._sizes = {TicketLane: max_bytes // 3, Lane: max_bytes * 2 // 3}
        self._free = dict(self._sizes)
        self._used: dict[MemoryLane, int] = {}

    @property
    def total(self) -> int:
        return sum(self._sizes.values()) - sum(self._free.values())

    @property
    def pressure(self) -> float:
        """1 when the fullest lane has no room."""
        shares = (2 * self.room(lane) / self._sizes[type(lane)] for lane in self._used)
        return 1 - min(shares, default=1)

    def charge(self, lane: MemoryLane, size: int) -> None:
        """A negative size gives memory back."""
        self._free[type(lane)] -= size
        if used := self._used.get(lane, 0) + size:
            self._used[lane] = used
        else:
            self._used.pop(lane, None)

    def room(self, lane: ParkingLane) -> int:
        """The bytes that the lane may still take."""
        if isinstance(lane, Unready):  # What is read from it goes on to its own lane.
            return self.max_bytes
        return (self._free[type(lane)] - self._used.get(lane, 0)) // 2

    def worth_reading(self, lane: MemoryLane) -> int:
        """The room at which to read parked requests back. An empty lane takes any."""
        return 1 + self._used.get(lane, 0) // 16


class Parked(Member):
    lane: ParkingLane
    offsets: array[int]

    def write(self, data: RowData) -> int:
        data.parked.append(ParkedEntry(lane=stored_form(self.lane), offsets=self.offsets.tolist()))
        return 600 + 9 * len(self.offsets)


class Backlog:
    """The offsets of one partition's parked requests: eight bytes each."""

    def __init__(self, memory: Memory, journal: Journal) -> None:
        self._memory, self._journal = memory, journal
        self.lanes: dict[ParkingLane, deque[Parked]] = {}
        self.counts = Counter[ParkingLane]()

    def admits(self, lane: MemoryLane) -> bool:
        room = self._memory.room(lane)
        # Newcomers overtake parked requests only when reading those back cannot keep up.
        return room > (self._memory.max_bytes // 16 if lane in self.lanes else 0)

    def park(self, lane: ParkingLane, offset: int) -> None:
        chunks = self.lanes.setdefault(lane, deque())
        if not chunks or chunks[-1].row or len(chunks[-1].offsets) >= _CHUNK:
            chunks.append(chunk := Parked(lane, array("q")))
            self._journal.add(chunk)
        chunks[-1].offsets.append(offset)
        self.counts[lane] += 1

    def peek(self, lane: ParkingLane) -> list[int]:
        return list(islice(chain.from_iterable(each.offsets for each in self.lanes[lane]), _CHUNK))

    def remove(self, lane: ParkingLane, offsets: Collection[int]) -> None:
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
        lanes, self.lanes, self.counts = self.lanes, {}, Counter[ParkingLane]()
        for lane, chunks in lanes.items():
            for chunk in chunks:
                self._journal.finish(chunk, urgent=True)
                for offset in chunk.offsets:
                    if offset < position:
                        self.park(lane, offset)
