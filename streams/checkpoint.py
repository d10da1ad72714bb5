"""The one place where offsets are released. The order of its steps is the no-loss guarantee."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Protocol

from .partition import Partition


class Log(Protocol):
    def write_row(self, partition: int, key: bytes, value: bytes | None) -> None: ...

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        """False if it failed, as it does for a worker that has lost its partitions."""
        ...


async def checkpoint(
    partitions: Iterable[Partition],
    log: Log,
    flush: Callable[[], Awaitable[None]],
    now: float,
    exact: bool = False,
) -> bool:
    """Must not be cancelled or run twice at once. `exact` leaves no finished work in the rows."""
    # 1. Take the picture. Whatever it counts as finished has its replies in the outbox.
    pictures = [(each, each.position, each.journal.checkpoint(now, exact)) for each in partitions]
    for partition, _, _ in pictures:
        partition.audit.flush()

    # 2. Wait for those replies. A crash before this repeats them, from the old rows and offsets.
    await flush()

    # 3. Write what is unfinished. A crash before this reads it from `requests` again.
    for partition, _, writes in pictures:
        for key, value in writes if partition.owned else ():
            log.write_row(partition.number, key, value)
    await flush()

    # 4. Release the offsets. A crash before this finds requests twice, and joins them up.
    moved = {
        partition: position
        for partition, position, writes in pictures
        if partition.owned and (writes or position > partition.committed)
    }
    if moved and not await log.commit({each.number: position for each, position in moved.items()}):
        return False
    for partition, position in moved.items():
        partition.committed = position
    return True
