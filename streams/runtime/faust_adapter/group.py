"""This worker's membership of the consumer group: its partitions, offsets and rows."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import structlog
from aiokafka.errors import GroupAuthorizationFailedError, KafkaError

from ....schemas.settings.environment import SetupError
from ....transport.connection import Connection, topic_partition
from ....transport.outbox import Outbox
from ....transport.patches.consumers import Coordinator
from ....transport.topic_setup import FIXED_COUNT
from ...core.state.position import Commit
from .app import new_app
from .consumer import REBALANCE_S, consumer_class, run_in_loop
from .table import JournalTable

log = structlog.get_logger()

T = TypeVar("T")


class Member(Protocol):
    async def on_revoked(self) -> None:
        """Every partition may be about to move. Offsets can still be committed."""

    def on_assigned(self, partitions: set[int], unbroken: bool) -> set[int]:
        """`unbroken`: no other worker can have held our partitions since we last did.

        Returns those that the member has kept, and whose rows need no recovery.
        """
        ...

    def on_recovered(self) -> None:
        """The table holds the rows of the assigned partitions."""


class Group:
    """This worker's place in the consumer group, and its part of the table."""

    _member: Member

    def __init__(self, connection: Connection, outbox: Outbox, folder: Path) -> None:
        self._connection, self._topics = connection, connection.topics
        self._outbox = outbox
        # How long Kafka keeps a member that has gone quiet.
        self.session_s = min(connection.settings.session_timeout_s, REBALANCE_S)
        self._generation: int | None = None
        self._joining = self._recovering = False
        self._kept: set[int] = set()
        self._setup_error: SetupError | None = None
        self._table = JournalTable(connection, outbox)
        self._app = new_app(
            connection,
            folder=folder,
            consumer_class=consumer_class(connection, table=self._table, watch=self._watch),
            on_revoked=self._on_revoked,
            on_assigned=self._on_assigned,
            replay=self._replay,
            on_recovered=self._on_recovered,
        )
        self._table.declare(self._app)
        self._requests = self._app.topic(self._topics.requests)
        self._app.topics.add(self._requests)

    async def start(self, member: Member) -> None:
        self._member = member
        # mode swallows a cancellation, so it must not get ours.
        await asyncio.shield(self._app.start())

    async def stop(self) -> None:
        """Leave the group. With Kafka down that cannot be done, and the session times out."""
        await asyncio.wait([asyncio.ensure_future(self._app.stop())], timeout=3)

    def check(self) -> None:
        """Raise if this worker can no longer be a member."""
        if self._setup_error:
            raise self._setup_error
        if self._app.crashed:
            raise self._app.crash_reason

    # The table

    def rows(self, partition: int) -> dict[bytes, bytes]:
        return self._table.rows(partition)

    def write_row(self, partition: int, key: bytes, value: bytes | None) -> None:
        """None deletes the row. The change is durable once `flush_rows` returns."""
        self._table.write(partition, key, value)

    async def flush_rows(self) -> None:
        await self._outbox.flush()

    def journal_end(self, partition: int) -> int:
        """The offset after the last row that Kafka has acknowledged to this worker."""
        return self._outbox.ends[self._topics.journal, partition]

    # Offsets

    async def committed(self, partitions: set[int]) -> dict[int, Commit]:
        """The group's last commit for each of these partitions of `requests`."""
        places = [topic_partition(self._topics.requests, number) for number in partitions]
        found = await self._in_thread(Coordinator(self._consumer).committed(places))
        return dict.fromkeys(partitions, Commit()) | {
            place.partition: Commit(max(0, at.offset), at.metadata or "")
            for place, at in found.items()
        }

    async def commit(self, commits: Mapping[int, Commit]) -> bool:
        """True only if Kafka took the offsets while this worker still held its partitions."""
        places = {topic_partition(self._topics.requests, p): at for p, at in commits.items()}
        generation, consumer = self._generation, self._consumer

        async def commit() -> bool:
            # It would wait behind the request to join, and fail. aiokafka would then join again,
            # and a steady flow of commits would keep the group rebalancing for ever.
            if self._joining:
                return False
            # An empty group takes a commit from anyone, even from a member that it has expelled.
            if Coordinator(consumer).generation == generation:
                await consumer.commit(places)
            return Coordinator(consumer).generation == generation

        try:
            async with asyncio.timeout(10):
                return await self._in_thread(commit())
        except (KafkaError, TimeoutError) as error:
            log.debug("offsets were not committed", error=repr(error))
            return False

    @property
    def _consumer(self) -> Any:
        return self._app.consumer._thread._consumer

    async def _in_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return await run_in_loop(self._app.consumer._thread.thread_loop, work)

    # Events from Faust

    async def _on_revoked(self) -> None:
        self._recovering = False
        await self._member.on_revoked()
        self._joining = True

    def _on_assigned(self, places: set[Any], generation: int) -> None:
        own = {place.partition for place in places if place.topic == self._topics.requests}
        journals = {place.partition for place in places if place.topic == self._topics.journal}
        if own != journals or max(own, default=0) >= self._connection.settings.partitions:
            topics = f"{self._topics.requests} or {self._topics.journal}"
            self._setup_error = SetupError(f"Partitions were added to {topics}. {FIXED_COUNT}")
            own = set[int]()
        unbroken = self._generation is not None and generation == self._generation + 1
        self._generation, self._joining, self._recovering = generation, False, True
        self._kept = self._member.on_assigned(own, unbroken)

    async def _replay(self, highwaters: Mapping[Any, int]) -> None:
        """Load only the partitions that were gained. Faust would also reread our own writes."""
        ends = {
            place.partition: highwater + 1
            for place, highwater in highwaters.items()
            if place.partition not in self._kept
        }
        await self._table.reload(ends)

    def _on_recovered(self, generation: int) -> None:
        # A recovery can end just after the next rebalance has begun.
        if self._recovering and generation == self._generation:
            self._recovering = False
            self._member.on_recovered()

    async def _watch(self) -> None:
        """Collect the coordinator's errors, so that it goes on. Runs in the consumer's thread."""
        coordinator = Coordinator(self._consumer)
        while coordinator.running:
            try:
                coordinator.collect_error()
            except GroupAuthorizationFailedError:
                why = f"Kafka does not allow this user to read as the group {self._topics.group}"
                self._setup_error = SetupError(why)
            except KafkaError as error:
                log.warning("the group's coordinator failed; rejoining", error=repr(error))
                coordinator.rejoin()
            await asyncio.sleep(0.25)
        coordinator.raise_if_crashed()
