"""Reading what a topic holds now."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from ..schemas.events.records import Record
from .reader import Reader


async def runs_of(
    reader: Reader, topic: str, *, since: float = 0, partitions: Iterable[int] | None = None
) -> AsyncGenerator[list[Record]]:
    """Each run is from one partition, and each partition's records are in order."""
    numbers = await reader.partitions(topic) if partitions is None else partitions
    if since > 0:
        starts = await reader.offsets_at(topic, dict.fromkeys(numbers, since))
    else:
        starts = await reader.beginnings(topic, numbers)
    async with aclosing(reader.scan(topic, starts, await reader.ends(topic, starts))) as runs:
        async for run in runs:
            yield run


async def records_of(
    reader: Reader, topic: str, *, since: float = 0, partitions: Iterable[int] | None = None
) -> AsyncGenerator[Record]:
    async with aclosing(runs_of(reader, topic, since=since, partitions=partitions)) as runs:
        async for run in runs:
            for record in run:
                yield record
