"""The only module that imports Faust, which runs the group, the table and its recovery.

Faust's stream machinery is left out. It costs more per event than all of Carpool's own work, it
commits past unfinished records, and it can skip records when a recovery races with a fetch. So
Faust never fetches, seeks or commits `requests`: the worker reads from where the table ends.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, Protocol

import faust
import structlog
from aiokafka.errors import KafkaError
from faust.transport.drivers import aiokafka as faust_driver

from ..client.connection import Connection, topic_partition
from ..client.outbox import Outbox

log = structlog.get_logger()

_faust: Any = faust
_driver: Any = faust_driver


class Member(Protocol):
    async def on_revoked(self) -> None:
        """Every partition may be about to move. Offsets can still be committed."""

    def on_assigned(self, partitions: set[int], unbroken: bool) -> None:
        """`unbroken`: no other worker can have held our partitions since we last did."""

    def on_recovered(self) -> None:
        """The table holds the rows of the assigned partitions."""


class Group:
    """This worker's place in the consumer group, and its part of the table."""

    def __init__(
        self, connection: Connection, outbox: Outbox, folder: Path, member: Member
    ) -> None:
        self._topics, self._outbox, self._member = connection.topics, outbox, member
        self._generation: int | None = None
        self._generation_ended: int | None = None
        self._recovered = False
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

    async def start(self) -> None:
        await self._app.start()

    async def stop(self) -> None:
        """Leave the group. With Kafka down that cannot be done, and the session times out."""
        await asyncio.wait([asyncio.ensure_future(self._app.stop())], timeout=3)

    @property
    def crash(self) -> BaseException | None:
        return self._app.crash_reason if self._app.crashed else None

    def rows(self, partition: int) -> dict[bytes, bytes]:
        prefix = b"%d/" % partition
        rows: dict[bytes, bytes] = self._table.data.data
        return {k.removeprefix(prefix): v for k, v in rows.items() if k.startswith(prefix) and v}

    def write_row(self, partition: int, key: bytes, value: bytes | None) -> None:
        # Through our own outbox: Faust's producer may reorder, and only logs a failed write.
        key = b"%d/%b" % (partition, key)
        store = self._table.data
        if value is None:
            store.data.pop(key, None)
            store._key_partition.pop(key, None)
        else:
            store.data[key] = value
            store._key_partition[key] = partition  # So that Faust drops it with the partition.
        self._outbox.send(self._topics.journal, partition, key, value)

    async def committed(self, partitions: set[int]) -> dict[int, int]:
        places = [topic_partition(self._topics.requests, number) for number in partitions]
        found = await self._in_thread(self._consumer._coordinator.fetch_committed_offsets(places))
        return dict.fromkeys(partitions, 0) | {
            p.partition: max(0, at.offset) for p, at in found.items()
        }

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        places = {topic_partition(self._topics.requests, p): at for p, at in offsets.items()}
        try:
            await asyncio.wait_for(self._in_thread(self._consumer.commit(places)), 10)
        except (KafkaError, TimeoutError) as error:
            log.debug("offsets were not committed", error=repr(error))
            return False
        return True

    @property
    def _consumer(self) -> Any:
        return self._app.consumer._thread._consumer

    async def _in_thread(self, work: Coroutine[Any, Any, Any]) -> Any:
        loop = self._app.consumer._thread.thread_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    async def revoked(self) -> None:
        self._recovered = False
        self._generation_ended = self._generation
        await self._member.on_revoked()

    def assigned(self, places: set[Any], generation: int) -> None:
        unbroken = self._generation is not None and generation == self._generation + 1
        self._generation, self._generation_ended, self._recovered = generation, None, False
        own = {place.partition for place in places if place.topic == self._topics.requests}
        self._member.on_assigned(own, unbroken)

    def recovered(self) -> None:
        # A recovery can end just after the next rebalance has begun.
        recovery = self._app.tables.recovery
        current = recovery._generation_id == self._generation != self._generation_ended
        if current and not recovery.signal_recovery_start.is_set() and not self._recovered:
            self._recovered = True
            self._pause(self._topics.journal)
            self._member.on_recovered()

    def _pause(self, topic: str) -> None:
        """Keep Faust's consumer from fetching a topic, until the next assignment."""
        consumer = self._consumer
        self._app.consumer._thread.thread_loop.call_soon_threadsafe(
            _pause, consumer, topic, self._generation
        )

    def is_recovering(self) -> bool:
        return not self._recovered


def _pause(consumer: Any, topic: str, generation: int | None = None) -> None:
    if generation in (None, consumer._coordinator.generation):
        consumer.pause(*(place for place in consumer.assignment() if place.topic == topic))


def _new_app(connection: Connection, folder: Path, group: Group) -> Any:
    topics, session_s = connection.topics, connection.settings.session_timeout_s

    class Thread(_driver.AIOKafkaConsumerThread):
        class Worker(_driver.AIOKafkaConsumerThread.Worker):
            # Faust's own would keep the process alive, and block our loop while it is stopping.
            def start(self: Any) -> None:
                self.daemon = True
                threading.Thread.start(self)

            def stop(self) -> None: ...

        def _create_worker_consumer(self: Any, transport: Any) -> Any:
            return connection.new_consumer(
                group_id=topics.group,
                partition_assignment_strategy=[self.app.assignor],
                session_timeout_ms=int(session_s * 1000),
                heartbeat_interval_ms=int(session_s * 1000 / 8),
                rebalance_timeout_ms=30_000,
                request_timeout_ms=40_000,
                # This consumer polls only during recovery, and must not be taken for stuck.
                max_poll_interval_ms=2**31 - 1,
                fetch_max_wait_ms=100,
            )

        async def on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            _pause(self._consumer, topics.requests)
            await self.consumer.threadsafe_partitions_assigned(
                self.thread_loop, assigned, generation_id
            )

    class Consumer(_driver.Consumer):
        def _new_consumer_thread(self: Any) -> Any:
            return Thread(self, loop=self.loop, beacon=self.beacon)

        async def _getmany(self: Any, active_partitions: Any, timeout: float) -> Any:
            # A copy, and never an empty one: aiokafka takes that to mean every partition.
            places = {place for place in active_partitions if place.topic == topics.journal}
            if places and group.is_recovering():
                return await self._thread.getmany(places, 0.1)
            await asyncio.sleep(0.02 if group.is_recovering() else 0.25)
            return {}

        async def seek_to_committed(self) -> Mapping[Any, int]:
            return {}

        async def verify_all_partitions_active(self) -> None:
            """Faust would report `requests` as stalled."""

    class Transport(_driver.Transport):
        def create_consumer(self: Any, callback: Any, **options: Any) -> Any:
            return Consumer(self, callback=callback, **options)

    class App(_faust.App):
        class BootStrategy(_faust.App.BootStrategy):
            enable_kafka_producer = False

        async def _on_partitions_revoked(self: Any, revoked: Any) -> None:
            await _faust.App._on_partitions_revoked(self, revoked)
            await group.revoked()

        async def _on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            group.assigned(assigned, generation_id)
            await _faust.App._on_partitions_assigned(self, assigned, generation_id)

        def on_rebalance_end(self: Any) -> None:
            _faust.App.on_rebalance_end(self)
            group.recovered()

    folder.mkdir(parents=True, exist_ok=True)
    app: Any = App(
        topics.group,
        store="memory://",
        datadir=folder,
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        stream_wait_empty=False,
        table_standby_replicas=0,
        broker_commit_interval=3600,
    )
    app.transport = Transport(app.conf.broker_consumer, app)
    return app
