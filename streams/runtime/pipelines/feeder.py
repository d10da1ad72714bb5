"""Reading a worker's share of a pipeline's source topic into `requests`.

A record may be sent twice, after a crash or by a worker that has been replaced. Everyone sends in
order from a committed offset, so each record first arrives after all those before it, and the
core drops the repeats as it does a webhook's redeliveries.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import structlog
from aiokafka.errors import KafkaError

from ....schemas.errors import Refusal
from ....schemas.events.records import Record
from ....schemas.events.topics import partition_of
from ....schemas.settings.environment import SetupError
from ....schemas.sources.carried import Origin
from ....schemas.sources.topic import TopicRenderer
from ....transport.connection import Connection
from ....transport.outbox import Outbox
from ....transport.pipeline_topics import Committer, committed_offsets, missing, prepare_output
from ....transport.reader import Positions, Reader
from ....transport.session import Session
from ....transport.tasks import end
from ....transport.topic_admin import partition_counts
from ...core.state.context import WorkerContext
from .pace import Offsets, Pace

log = structlog.get_logger()

# A step ends at the first of these.
_STEP_EVENTS, _STEP_BYTES, _STEP_S = 250, 2**20, 0.05
_LOOK_S, _LOOKS_PER_COUNT = 1, 5
# Kafka forgets an offset that has not been committed for a week.
_RECOMMIT_S = 3600
# By then the offsets that it waits for may be ones that Kafka has lost.
_LONGEST_PAUSE_S = 30


class Feeder:
    def __init__(
        self,
        renderer: TopicRenderer,
        held: frozenset[int],
        *,
        context: WorkerContext,
        connection: Connection,
        outbox: Outbox,
        pace: Pace,
        since: float,
    ) -> None:
        """`held` are the worker's partitions of `requests`, which decide its share.

        `since` is when the pipeline was configured, which is its start if it starts at the end.
        """
        self._since = since
        self.renderer, self.held, self._problem = renderer, held, ""
        self._context, self._connection, self._outbox, self._pace = (
            context,
            connection,
            outbox,
            pace,
        )
        self._topic = renderer.pipeline.from_topic
        self._group = connection.topics.pipeline_group(renderer.name)
        self._positions: dict[int, int] = {}  # Kafka has the events of all records before these.
        self._ends: dict[int, int] = {}
        self._idle_reader: Reader | None = None

    @property
    def problem(self) -> str:
        """Why it cannot go on, if it cannot."""
        return self._problem or self._pace.problem

    @property
    def unread(self) -> int:
        # A transaction's marker has an offset, but is never given to us.
        if self._idle_reader and not self._idle_reader.lag():
            return 0
        return sum(max(0, self._ends.get(n, 0) - at) for n, at in self._positions.items())

    async def run(self) -> None:
        """For ever. A topic that is missing or forbidden is a `problem`, and stops nothing else."""
        while True:
            try:
                async with Session() as session:
                    await self._feed(session)
            except (KafkaError, SetupError, Refusal, TimeoutError) as error:
                problem = str(error) or repr(error)
                if problem != self._problem:
                    log.warning("a pipeline waits", pipeline=self.renderer.name, reason=problem)
                self._problem = problem
                await asyncio.sleep(_LOOK_S)

    async def _feed(self, session: Session) -> None:
        """Return once the source's partitions are no longer the same."""
        connection, topic = self._connection, self._topic
        self.renderer.check_route(self._context.planner)
        admin = await session.enter_async_context(connection.admin())
        if not (count := (await partition_counts(admin)).get(topic)):
            raise missing(topic)
        looker = await session.open(Reader(connection))
        committer = Committer(connection, group=self._group, topic=topic, partitions=range(count))
        await session.open(committer)
        await self._find_positions(admin, looker, committer, count)
        await prepare_output(connection, self.renderer.pipeline.to_topic, source=topic)
        self._problem = ""
        works = [self._watch(admin, looker, committer, count)]
        if self._positions:
            reader = await session.open(Reader(connection, following=True, max_bytes=_STEP_BYTES))
            works.append(self._read(admin, reader, committer))
        tasks = [asyncio.create_task(work) for work in works]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for each in done:
                each.result()
        finally:
            self._idle_reader = None
            await end(*tasks)

    async def _find_positions(
        self, admin: Any, looker: Reader, committer: Committer, count: int
    ) -> None:
        committed = await committed_offsets(admin, self._group, self._topic)
        beginnings = await looker.beginnings(self._topic, range(count))
        ends = self._ends = await looker.ends(self._topic, range(count))
        if not committed and self.renderer.pipeline.start == "end":
            # All at once, so that a partition with no commit is known to have been added later.
            committed = await looker.offsets_at(self._topic, dict.fromkeys(ends, self._since))
            await committer.commit(committed)
            ends = await looker.ends(self._topic, ends)
        partitions = self._context.settings.kafka.partitions
        first = partition_of(self.renderer.name, partitions)
        self._positions = {}
        for number in (n for n in range(count) if (first + n) % partitions in self.held):
            at = committed.get(number, beginnings[number])
            if not beginnings[number] <= at <= ends[number]:
                why = "a pipeline's offset is no longer in its source; reading from the beginning"
                log.warning(why, pipeline=self.renderer.name, partition=number, offset=at)
                at = beginnings[number]
            self._positions[number] = at

    async def _watch(self, admin: Any, looker: Reader, committer: Committer, count: int) -> None:
        committed_at = 0.0
        while (await partition_counts(admin)).get(self._topic) == count:
            if self._positions and time.time() > committed_at + _RECOMMIT_S:
                committed_at = time.time()
                await committer.commit(self._positions)
            for _ in range(_LOOKS_PER_COUNT):
                await asyncio.sleep(_LOOK_S)
                positions = dict(self._positions)
                self._ends = await looker.ends(self._topic, positions) if positions else {}
                if any(self._ends[n] < at for n, at in positions.items()):
                    return  # It was made again, or has lost its end.

    async def _read(self, admin: Any, reader: Reader, committer: Committer) -> None:
        topics = self._connection.topics
        commits = partial(committed_offsets, admin, topics.group, topics.requests)
        starts = await self._starts()
        async with aclosing(reader.follow(starts, join=False, relocate=self._starts)) as runs:
            async for _, run in runs:
                self._idle_reader = None
                records, number = iter(run), run[0].partition
                while self._positions[number] <= run[-1].offset:
                    await self._wait_for_room(commits)
                    last, homes = self._send_step(records)
                    # 1. Kafka takes the events. A crash before the commit sends them again.
                    await self._outbox.flush()
                    self._pace.sent({n: self._outbox.ends[topics.requests, n] for n in homes})
                    # 2. Only then is the offset released.
                    self._positions[number] = last + 1
                    await committer.commit({number: last + 1})
                self._idle_reader = reader

    async def _starts(self) -> Positions:
        """Where to read, also after a broken connection. Compaction may remove any landmark."""
        async with Reader(self._connection) as looker:
            ends = await looker.ends(self._topic, self._positions)
        if any(ends[number] < at for number, at in self._positions.items()):
            raise SetupError(f"The topic {self._topic} was made again, or has lost its end")
        return {(self._topic, number): at for number, at in self._positions.items()}

    async def _wait_for_room(self, commits: Callable[[], Awaitable[Offsets]]) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_PAUSE_S):
                    return await self._pace.wait(commits)
            self._pace.forget()

    def _send_step(self, records: Iterator[Record]) -> tuple[int, set[int]]:
        """Returns the last record's offset, and the partitions that events went to."""
        context, renderer = self._context, self.renderer
        last, homes, count, size, began = -1, set[int](), 0, 0, time.thread_time()
        for record in records:
            last = record.offset
            for event in renderer.events(Origin.of(self._topic, record), record.value):
                options, value = renderer.encode(event)
                key = context.planner.resolve_options(options).ticket
                homes.add(home := partition_of(key, context.planner.policy.partitions))
                context.send_durably(context.topics.requests, home, key.encode(), value)
                count, size = count + 1, size + len(value)
            if count >= _STEP_EVENTS or size >= _STEP_BYTES or time.thread_time() > began + _STEP_S:
                break
        return last, homes
