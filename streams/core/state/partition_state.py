"""What the flights, jobs and webhook deliveries of one partition have in common."""

from __future__ import annotations

from ....schemas.stored.audit import Trail
from .batches import JournalledBatches
from .context import WorkerContext
from .journal import Journal
from .lanes import Backlog, MemoryLane, ParkingLane
from .position import Commit, Position
from .publisher import Publisher
from .timers import Timers


class PartitionState:
    def __init__(self, context: WorkerContext, number: int, commit: Commit) -> None:
        self.context, self.number = context, number
        self.owned = True  # Once it is not, nothing more is read, started or committed.
        self.warm = False  # The index has its long-lived answers and marks.
        self.position = Position(commit)
        self.timers = Timers()
        self.journal = Journal(context.ids)
        self.backlog = Backlog(context.memory, self.journal)
        self.publisher = Publisher(context, number)
        self.audit = Trail(number)
        self.batches = JournalledBatches(
            journal=self.journal,
            audit=self.audit,
            is_owned=lambda: self.owned,
            is_warm=lambda: self.warm,
            tick=self.tick,
        )

    def tick(self, now: float) -> None:
        """Do whatever has become due."""
        raise NotImplementedError

    def admit(self, lane: MemoryLane, offset: int, came_from: ParkingLane | None) -> bool:
        """Whether a request may take memory now. If not, it has been parked.

        One that comes back from a lane is never parked there again.
        """
        if lane == came_from or self.backlog.admits(lane):
            return True
        self.backlog.park(lane, offset)
        return False

    def flush_audit(self) -> None:
        for record in self.audit.take():
            self.publisher.audit(record)
