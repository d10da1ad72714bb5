"""The one place where offsets are released. The order of its steps is the no-loss guarantee."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from ....schemas.events.landmarks import Landmark, thin
from ..partition import Partition
from ..state.journal import Write
from ..state.position import Bookmark, Commit


class Group(Protocol):
    """The table and the committed offsets."""

    def write_row(self, partition: int, key: bytes, value: bytes | None) -> None: ...

    async def flush_rows(self) -> None:
        """Return once Kafka has acknowledged every row written so far."""

    def journal_end(self, partition: int) -> int:
        """The offset after the last row that Kafka acknowledged."""
        ...

    async def commit(self, commits: Mapping[int, Commit]) -> bool:
        """False if it failed, as it does for a worker that has lost its partitions."""
        ...


class Outbox(Protocol):
    ends: dict[tuple[str, int], int]  # The offset after the last write to each partition.

    async def flush(self) -> None: ...


class _Snapshot(NamedTuple):
    partition: Partition
    next_offset: int
    landmarks: list[Landmark]
    writes: list[Write]

    @property
    def has_moved(self) -> bool:
        return self.landmarks != self.partition.position.committed_landmarks


async def checkpoint(
    partitions: Collection[Partition],
    group: Group,
    outbox: Outbox,
    now: float,
    exact: bool = False,
) -> bool:
    """Must not be cancelled or run twice at once. `exact` leaves no finished work in the rows."""
    if not await _commit_losses(partitions, group):
        return False

    # 1. Take a snapshot. Whatever it counts as finished has its replies in the outbox.
    snapshots = [_snapshot(each, now, exact) for each in partitions if each.owned]

    # 2. Wait for those replies. A crash before this repeats them, from the old rows and offsets.
    await outbox.flush()

    # 3. Write what is unfinished. A crash before this reads it from `requests` again.
    snapshots = [each for each in snapshots if each.partition.owned]
    for snapshot in snapshots:
        for key, value in snapshot.writes:
            group.write_row(snapshot.partition.number, key, value)
    await group.flush_rows()
    if False in [_journal_is_whole(each, group) for each in snapshots]:
        return False

    # 4. Release the offsets. A crash before this finds requests twice, and joins them up.
    commits = {
        each.partition: _commit(each, outbox, now)
        for each in snapshots
        if each.partition.owned and (each.writes or each.has_moved)
    }
    if commits and not await group.commit({each.number: commits[each] for each in commits}):
        return False
    for snapshot in snapshots:
        if commit := commits.get(snapshot.partition):
            position = snapshot.partition.position
            position.committed, position.committed_landmarks = commit, snapshot.landmarks
    return True


async def _commit_losses(partitions: Collection[Partition], group: Group) -> bool:
    """After a loss of rows, a crash between steps 3 and 4 would otherwise hide that loss."""
    due = {p.number: p.position for p in partitions if p.owned and p.position.commit_first}
    if due and not await group.commit({number: due[number].committed for number in due}):
        return False
    for position in due.values():
        position.commit_first = False
    return True


def _snapshot(partition: Partition, now: float, exact: bool) -> _Snapshot:
    position = partition.position
    thin(position.landmarks)
    writes = partition.journal.checkpoint(now, exact)
    partition.flush_audit()
    return _Snapshot(
        partition=partition,
        next_offset=position.next_offset,
        landmarks=list(position.landmarks),
        writes=writes,
    )


def _journal_is_whole(snapshot: _Snapshot, group: Group) -> bool:
    """If the journal has lost rows under a running worker, the next checkpoint writes them all."""
    partition, position = snapshot.partition, snapshot.partition.position
    if not snapshot.writes:
        return True
    expected = position.journal_end + len(snapshot.writes)
    position.journal_end = group.journal_end(partition.number)
    if position.journal_end >= expected:
        return True
    partition.context.warn("Kafka lost the end of the journal", partition=partition.number)
    partition.journal.rewrite_all()
    for landmark in position.landmarks:
        landmark.journal_end = None
    return False


def _commit(snapshot: _Snapshot, outbox: Outbox, now: float) -> Commit:
    partition, position = snapshot.partition, snapshot.partition.position
    for landmark in snapshot.landmarks:
        if landmark.journal_end is None:
            landmark.journal_end = position.journal_end
    written_to = outbox.ends.get((partition.context.topics.kept, partition.number), 0)
    bookmark = Bookmark(
        v=1,
        landmarks=snapshot.landmarks,
        journal_end=position.journal_end,
        kept_end=max(position.kept_end, written_to),
        at=now,
        marks_since=position.marks_since,
    )
    return bookmark.commit(snapshot.next_offset)
