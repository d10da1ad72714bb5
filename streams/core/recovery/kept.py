"""Keeping the index in step with `results.kept`, so that partitions can be warm."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial

from ....schemas.events.landmarks import Landmark
from ....schemas.events.records import Joiner, Record
from ....transport.connection import Connection, despite_outages
from ....transport.outbox import Outbox
from ....transport.reader import Reader
from ...runtime.index import SqliteIndex
from ..partition import Partition
from .takeover import leased_until


async def in_steps(steps: Iterable[None]) -> None:
    for _ in steps:
        await asyncio.sleep(0)


class Kept:
    def __init__(
        self,
        connection: Connection,
        outbox: Outbox,
        index: SqliteIndex,
        partitions: Mapping[int, Partition],
        load: Callable[[Record], object],
    ) -> None:
        """`partitions` are those that the worker holds at any time."""
        self._connection, self._outbox, self._index = connection, outbox, index
        self._partitions, self._load = partitions, load
        self._topic = connection.topics.kept
        self._loading = asyncio.Lock()

    async def warm_up(self) -> None:
        """Load what the index lacks, until no partition is cold."""
        async with self._loading:
            while cold := [each for each in self._owned() if not each.warm]:
                generation = self._index.generation
                numbers = [each.number for each in cold]
                await despite_outages(partial(self._catch_up, numbers, generation))
                for partition in cold:
                    if partition.owned and generation == self._index.generation:
                        partition.warm_up(time.time())

    def _owned(self) -> list[Partition]:
        return [each for each in self._partitions.values() if each.owned]

    async def _catch_up(self, numbers: list[int], generation: int) -> None:
        await self._outbox.flush()  # Some of the answers may be this worker's own.
        async with Reader(self._connection) as reader:
            starts, joiner = await self._starts(reader, numbers), Joiner()
            ends = await reader.ends(self._topic, numbers)
            async with aclosing(reader.scan(self._topic, starts, ends, join=False)) as runs:
                async for run in runs:
                    if generation != self._index.generation:
                        return
                    last = None
                    for record in run:
                        if whole := joiner.add(record):
                            self._load(whole)
                            last = record
                    if last:
                        self._index.advance({last.partition: Landmark.of(last)}, generation)

    async def _starts(self, reader: Reader, numbers: list[int]) -> dict[int, int]:
        starts = await reader.beginnings(self._topic, numbers)
        saved = {n: [last] for n, last in self._index.positions().items() if n in numbers}
        for number, surviving in (await reader.surviving(self._topic, saved)).items():
            if surviving:
                starts[number] = max(starts[number], surviving[0].offset + 1)
            else:  # The topic has lost its end, or was deleted and made again.
                await in_steps(self._index.forget(number))
        return starts

    async def save_positions(self, confirm_ownership: Callable[[], Awaitable[bool]]) -> None:
        """Note that the index has this worker's own writes, so a restart need not read them."""
        index, generation = self._index, self._index.generation
        warm = [each for each in self._owned() if each.warm and leased_until(each) < time.time()]
        if not index.changed or not warm:
            return
        index.changed = False
        async with Reader(self._connection) as reader:
            ends = await reader.ends(self._topic, [each.number for each in warm])
            lasts = await reader.records_at(self._topic, {n: end - 1 for n, end in ends.items()})
        # If this worker was frozen and replaced, the topic has answers that the index lacks.
        if await confirm_ownership():
            numbers = [each.number for each in warm if each.owned and each.number in lasts]
            index.advance({number: Landmark.of(lasts[number]) for number in numbers}, generation)
