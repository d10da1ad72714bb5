"""The one place where offsets are released. The order of its steps is the no-loss guarantee."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from ....schemas.events.landmarks import Landmark, thin
from ..partition import Partition
from ..state.bookmark import Bookmark, Commit
from ..state.journal import Write


class Log(Protocol):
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


class _Picture(NamedTuple):
    partition: Partition
    position: int
    landmarks: list[Landmark]
    writes: list[Write]


async def checkpoint(
    partitions: Iterable[Partition],
    log: Log,
    outbox: Outbox,
    now: float,
    exact: bool = False,
) -> bool:
    """Must not be cancelled or run twice at once. `exact` leaves no finished work in the rows."""
    # 1. Take the picture. Whatever it counts as finished has its replies in the outbox.
    pictures = [_picture(each, now, exact) for each in partitions if each.owned]

    # 2. Wait for those replies. A crash before this repeats them, from the old rows and offsets.
    await outbox.flush()

    # 3. Write what is unfinished. A crash before this reads it from `requests` again.
    pictures = [each for each in pictures if each.partition.owned]
    for picture in pictures:
        for key, value in picture.writes:
            log.write_row(picture.partition.number, key, value)
    await log.flush_rows()
    if False in [_journal_is_whole(each, log) for each in pictures]:
        return False

    # 4. Release the offsets. A crash before this finds requests twice, and joins them up.
    commits = {
        each.partition: _commit(each, outbox, now)
        for each in pictures
        if each.partition.owned and (each.writes or each.landmarks != each.partition.saved)
    }
    if commits and not await log.commit({each.number: commits[each] for each in commits}):
        return False
    for picture in pictures:
        if commit := commits.get(picture.partition):
            picture.partition.committed, picture.partition.saved = commit, picture.landmarks
    return True


def _picture(partition: Partition, now: float, exact: bool) -> _Picture:
    thin(partition.landmarks)
    writes = partition.journal.checkpoint(now, exact)
    partition.audit.flush()
    return _Picture(
        partition=partition,
        position=partition.position,
        landmarks=list(partition.landmarks),
        writes=writes,
    )


def _journal_is_whole(picture: _Picture, log: Log) -> bool:
    """If the journal has lost rows under a running worker, the next checkpoint writes them all."""
    partition = picture.partition
    if not picture.writes:
        return True
    expected = partition.journal_end + len(picture.writes)
    partition.journal_end = log.journal_end(partition.number)
    if partition.journal_end >= expected:
        return True
    partition.world.warn("Kafka lost the end of the journal", partition=partition.number)
    partition.journal.rewrite_all()
    for landmark in partition.landmarks:
        landmark.journal_end = None
    return False


def _commit(picture: _Picture, outbox: Outbox, now: float) -> Commit:
    partition = picture.partition
    for landmark in picture.landmarks:
        if landmark.journal_end is None:
            landmark.journal_end = partition.journal_end
    written_to = outbox.ends.get((partition.world.topics.kept, partition.number), 0)
    bookmark = Bookmark(
        v=1,
        landmarks=picture.landmarks,
        journal_end=partition.journal_end,
        kept_end=max(partition.kept_end, written_to),
        at=now,
        marks_since=partition.marks_since,
    )
    return bookmark.commit(picture.position)
