"""Keeping the index in step with `results.kept`, so that partitions can be warm."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing

from ....schemas.events.landmarks import Landmark
from ....schemas.events.records import Joiner
from ....schemas.stored.control import Cluster
from ..state.context import WorkerContext
from .holdings import Holdings
from .logs import Logs, load_result


class IndexLoader:
    def __init__(
        self,
        context: WorkerContext,
        cluster: Cluster,
        holdings: Holdings,
        *,
        clock: Callable[[], float],
        run_steps: Callable[[Iterable[None]], Awaitable[None]],
    ) -> None:
        """`run_steps` exhausts an iterator, and lets other work go on between its items."""
        self._context, self._cluster, self._holdings = context, cluster, holdings
        self._clock, self._run_steps = clock, run_steps
        self._index, self._topic = context.store.index, context.topics.kept

    @property
    def is_needed(self) -> bool:
        return not all(each.warm for each in self._holdings.owned)

    async def warm_up(self, logs: Logs) -> None:
        """Load what the index lacks for the cold partitions, which must have flushed their writes.

        They stay cold if the index is found damaged meanwhile.
        """
        cold = [each for each in self._holdings.owned if not each.warm]
        generation = self._index.generation
        await self._load(logs, [each.number for each in cold], generation)
        for partition in cold:
            if partition.owned and generation == self._index.generation:
                partition.warm_up(self._clock())

    async def _load(self, logs: Logs, numbers: list[int], generation: int) -> None:
        starts, joiner = await self._starts(logs, numbers), Joiner()
        ends = await logs.ends(self._topic, numbers)
        async with aclosing(logs.scan(self._topic, starts, ends, join=False)) as runs:
            async for run in runs:
                if generation != self._index.generation:
                    return
                last = None  # A position must not fall between the pieces of one answer.
                for record in run:
                    if whole := joiner.add(record):
                        load_result(self._context, self._cluster, whole, kept=True)
                        last = record
                if last:
                    self._index.advance({last.partition: Landmark.of(last)}, generation)

    async def _starts(self, logs: Logs, numbers: list[int]) -> dict[int, int]:
        starts = await logs.beginnings(self._topic, numbers)
        saved = {n: [last] for n, last in self._index.positions().items() if n in numbers}
        for number, surviving in (await logs.surviving(self._topic, saved)).items():
            if surviving:
                starts[number] = max(starts[number], surviving[0].offset + 1)
            else:  # The topic has lost its end, or was deleted and made again.
                await self._run_steps(self._index.forget(number))
        return starts

    async def save_positions(
        self, logs: Logs, confirm_ownership: Callable[[], Awaitable[bool]]
    ) -> None:
        """Note that the index has this worker's own writes, so a restart need not read them."""
        index, generation, now = self._index, self._index.generation, self._clock()
        complete = [each for each in self._holdings.owned if each.warm and each.leases.until < now]
        if not complete:
            return
        index.changed = False
        ends = await logs.ends(self._topic, [each.number for each in complete])
        lasts = await logs.records_at(self._topic, {n: end - 1 for n, end in ends.items()})
        # If this worker was frozen and replaced, the topic has answers that the index lacks.
        if await confirm_ownership():
            numbers = [each.number for each in complete if each.owned and each.number in lasts]
            index.advance({number: Landmark.of(lasts[number]) for number in numbers}, generation)
