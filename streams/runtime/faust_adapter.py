"""The only module that imports Faust, which runs the group, the table and its recovery.

Faust's fetching is left out. It costs more per event than all of Carpool's own work, it commits
past unfinished records, and it can skip records when a recovery races with a fetch. So Faust's
consumer only keeps this worker's place in the group, and every record comes through a `Reader`.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import faust
import structlog
from aiokafka.errors import GroupAuthorizationFailedError, KafkaError
from faust.tables import manager, recovery
from faust.transport.drivers import aiokafka as faust_driver

from ...schemas.settings.environment import SetupError
from ...transport.connection import Connection, despite_outages, topic_partition
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ...transport.tasks import end
from ...transport.topic_setup import FIXED_COUNT
from ..core.state.position import Commit

log = structlog.get_logger()

# A worker that has not joined a rebalance by then is expelled. It is longer than a last
# checkpoint, and shorter than a request's timeout.
REBALANCE_S = 12

T = TypeVar("T")
_faust: Any = faust
_driver: Any = faust_driver
_Recovery: Any = recovery.Recovery
_TableManager: Any = manager.TableManager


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
        self._recovering = False
        self._kept: set[int] = set()
        self._mistake: SetupError | None = None
        self._app = app = _new_app(connection, folder, self)
        changelog = app.topic(
            self._topics.journal,
            key_serializer="raw",
            value_serializer="raw",
            acks=False,
            allow_empty=True,
        )
        self._table = app.Table(
            "flights",
            changelog_topic=changelog,
            partitions=connection.settings.partitions,
            key_type=bytes,
            value_type=bytes,
        )
        self._requests = app.topic(self._topics.requests)
        app.topics.add(self._requests)

    async def start(self, member: Member) -> None:
        self._member = member
        # mode swallows a cancellation, so it must not get ours.
        await asyncio.shield(self._app.start())

    async def stop(self) -> None:
        """Leave the group. With Kafka down that cannot be done, and the session times out."""
        await asyncio.wait([asyncio.ensure_future(self._app.stop())], timeout=3)

    def check(self) -> None:
        """Raise if this worker can no longer be a member."""
        if self._mistake:
            raise self._mistake
        if self._app.crashed:
            raise self._app.crash_reason

    # The table

    def rows(self, partition: int) -> dict[bytes, bytes]:
        prefix = b"%d/" % partition
        rows: dict[bytes, bytes] = self._table.data.data
        return {k.removeprefix(prefix): v for k, v in rows.items() if k.startswith(prefix)}

    def write_row(self, partition: int, key: bytes, value: bytes | None) -> None:
        # Through our own outbox: Faust's producer may reorder, and only logs a failed write.
        self._apply(partition, key := b"%d/%b" % (partition, key), value)
        self._outbox.send(self._topics.journal, partition, key, value)

    def _apply(self, partition: int, key: bytes, value: bytes | None) -> None:
        store = self._table.data
        if value is None:
            store.data.pop(key, None)
            store._key_partition.pop(key, None)
        else:
            store.data[key] = value
            store._key_partition[key] = partition  # So that Faust drops it with the partition.

    async def flush_rows(self) -> None:
        await self._outbox.flush()

    def journal_end(self, partition: int) -> int:
        return self._outbox.ends[self._topics.journal, partition]

    async def changelog_offsets(
        self, ask: Callable[[Reader, str, list[int]], Awaitable[dict[int, int]]], places: Any
    ) -> dict[Any, int]:
        async def once() -> dict[Any, int]:
            async with Reader(self._connection) as reader:
                found = await ask(reader, self._topics.journal, [p.partition for p in places])
            return {place: found[place.partition] for place in places}

        await self._outbox.flush()  # Some of the rows may be our own.
        return await despite_outages(once) if places else {}

    async def replay(self, highwaters: Mapping[Any, int]) -> None:
        """Load the partitions that were gained. Faust would also reread all our own writes."""
        ends = {
            p.partition: at + 1 for p, at in highwaters.items() if p.partition not in self._kept
        }
        for key, partition in list(self._table.data._key_partition.items()):
            if partition in ends:
                self._apply(partition, key, None)
        async with Reader(self._connection) as reader:
            async for run in reader.scan(self._topics.journal, dict.fromkeys(ends, 0), ends):
                for record in run:
                    self._apply(record.partition, record.key or b"", record.value)

    # Offsets

    async def committed(self, partitions: set[int]) -> dict[int, Commit]:
        places = [topic_partition(self._topics.requests, number) for number in partitions]
        found = await self._in_thread(self._consumer._coordinator.fetch_committed_offsets(places))
        return dict.fromkeys(partitions, Commit()) | {
            place.partition: Commit(max(0, at.offset), at.metadata or "")
            for place, at in found.items()
        }

    async def commit(self, commits: Mapping[int, Commit]) -> bool:
        places = {topic_partition(self._topics.requests, p): at for p, at in commits.items()}
        generation, consumer = self._generation, self._consumer

        async def commit() -> bool:
            # An empty group takes a commit from anyone, even from a member that it has expelled.
            if consumer._coordinator.generation == generation:
                await consumer.commit(places)
            return consumer._coordinator.generation == generation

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
        return await _in_loop(self._app.consumer._thread.thread_loop, work)

    # Word from Faust

    async def revoked(self) -> None:
        self._recovering = False
        await self._member.on_revoked()

    def assigned(self, places: set[Any], generation: int) -> None:
        own, rows = (
            {place.partition for place in places if place.topic == topic}
            for topic in (self._topics.requests, self._topics.journal)
        )
        if own != rows or max(own, default=0) >= self._connection.settings.partitions:
            topics = f"{self._topics.requests} or {self._topics.journal}"
            self._mistake = SetupError(f"Partitions were added to {topics}. {FIXED_COUNT}")
            own = set[int]()
        unbroken = self._generation is not None and generation == self._generation + 1
        self._generation, self._recovering = generation, True
        self._kept = self._member.on_assigned(own, unbroken)

    def recovered(self, generation: int) -> None:
        # A recovery can end just after the next rebalance has begun.
        if self._recovering and generation == self._generation:
            self._recovering = False
            self._member.on_recovered()

    async def watch(self) -> None:
        """In the consumer's thread. After an error, aiokafka stands still until it is collected."""
        coordinator = self._consumer._coordinator
        while not coordinator._coordination_task.done():
            try:
                coordinator.check_errors()
            except GroupAuthorizationFailedError:
                why = f"Kafka does not allow this user to read as the group {self._topics.group}"
                self._mistake = SetupError(why)
            except KafkaError as error:
                log.warning("the group's coordinator failed; rejoining", error=repr(error))
                coordinator.request_rejoin()
            await asyncio.sleep(0.25)
        coordinator._coordination_task.result()


async def _in_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def _new_consumer(connection: Connection, group: Group) -> Any:
    session_s = connection.settings.session_timeout_s

    class Thread(_driver.AIOKafkaConsumerThread):
        class Worker(_driver.AIOKafkaConsumerThread.Worker):
            # Faust's own would keep the process alive, and block our loop while it is stopping.
            def start(self: Any) -> None:
                self.daemon = True
                threading.Thread.start(self)

            def stop(self) -> None: ...

        def _create_worker_consumer(self: Any, transport: Any) -> Any:
            return connection.new_consumer(
                group_id=connection.topics.group,
                partition_assignment_strategy=[self.app.assignor],
                session_timeout_ms=int(session_s * 1000),
                # A rebalance waits until every worker has heard of it.
                heartbeat_interval_ms=int(min(250, session_s * 1000 / 8)),
                rebalance_timeout_ms=REBALANCE_S * 1000,
                max_poll_interval_ms=2**31 - 1,  # It never polls.
                metadata_max_age_ms=10_000,  # To notice added partitions.
            )

        async def on_start(self: Any) -> None:
            await despite_outages(lambda: connection.start(self._new_consumer()))
            await end(self._consumer._fetcher._fetch_task)
            self.add_future(group.watch())

        def _new_consumer(self: Any) -> Any:
            self._consumer = self._create_consumer(loop=self.thread_loop)
            return self._consumer

        async def on_partitions_revoked(self: Any, revoked: Any) -> None:
            await _in_loop(self.parent_loop, self.consumer.on_partitions_revoked(revoked))

        async def on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            work = self.consumer.on_partitions_assigned(assigned, generation_id)
            await _in_loop(self.parent_loop, work)

    class Consumer(_driver.Consumer):
        def _new_consumer_thread(self: Any) -> Any:
            return Thread(self, loop=self.loop, beacon=self.beacon)

        async def highwaters(self, *places: Any) -> Mapping[Any, int]:
            return await group.changelog_offsets(Reader.ends, places)

        async def earliest_offsets(self, *places: Any) -> Mapping[Any, int]:
            return await group.changelog_offsets(Reader.beginnings, places)

        async def seek_to_committed(self) -> Mapping[Any, int]:
            return {}

        async def _drain_messages(self, fetcher: Any) -> None: ...

        async def verify_all_partitions_active(self) -> None:
            """Faust would report `requests` as stalled."""

        def verify_recovery_event_path(self, now: float, tp: Any) -> None:
            """And the changelog too."""

    return Consumer


def _new_app(connection: Connection, folder: Path, group: Group) -> Any:
    consumer = _new_consumer(connection, group)

    class Transport(_driver.Transport):
        def create_consumer(self: Any, callback: Any, **options: Any) -> Any:
            return consumer(self, callback=callback, **options)

    class Recovery(_Recovery):
        async def _seek_offsets(self: Any, _: Any, places: Any, offsets: Any, title: str) -> None:
            highwaters = {place: self.active_highwaters[place] for place in places}
            await despite_outages(lambda: group.replay(highwaters))
            for place, offset in highwaters.items():
                offsets[place] = offset

        async def on_recovery_completed(self: Any, generation_id: int = 0) -> None:
            await _Recovery.on_recovery_completed(self, generation_id)
            group.recovered(generation_id)

    class Tables(_TableManager):
        async def on_start(self: Any) -> None:
            # Faust's own sleeps for a second, in case more tables are declared.
            self._recovery = Recovery(self.app, self, beacon=self.beacon, loop=self.loop)
            await self._update_channels()
            await self.recovery.start()

    class App(_faust.App):
        class BootStrategy(_faust.App.BootStrategy):
            enable_kafka_producer = False

        async def _on_partitions_revoked(self: Any, revoked: Any) -> None:
            await _faust.App._on_partitions_revoked(self, revoked)
            await group.revoked()

        async def _on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            group.assigned(assigned, generation_id)
            await _faust.App._on_partitions_assigned(self, assigned, generation_id)

        def _on_rebalance_when_stopped(self) -> None:
            """Faust would close the consumer from the wrong thread, without leaving the group."""

    folder.mkdir(parents=True, exist_ok=True)
    app: Any = App(
        connection.topics.group,
        store="memory://",
        datadir=folder,
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        stream_wait_empty=False,
        table_standby_replicas=0,
        broker_commit_interval=3600,
        # Faust takes a step of recovery that times out for the order to stop.
        broker_request_timeout=2**31,
        # Our own reads are complete, and the check fails on a changelog that lost its tail.
        recovery_consistency_check=False,
        TableManager=Tables,
    )
    app.transport = Transport(app.conf.broker_consumer, app)
    return app
