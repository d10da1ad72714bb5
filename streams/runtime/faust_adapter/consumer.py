"""Faust's consumer, reduced to keeping this worker's place in the group."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from faust.transport.drivers import aiokafka as faust_driver

from ....transport.connection import Connection, despite_outages
from ....transport.patches.consumers import stop_fetching
from ....transport.reader import Reader
from .table import JournalTable

# A worker that has not joined a rebalance by then is expelled. It is longer than a last
# checkpoint, and shorter than a request's timeout.
REBALANCE_S = 12

T = TypeVar("T")
_driver: Any = faust_driver


async def run_in_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await work that must run on another thread's loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def consumer_class(
    connection: Connection, *, table: JournalTable, watch: Callable[[], Awaitable[None]]
) -> Any:
    """A class for Faust to instantiate. `watch` is run in the consumer's own thread."""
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
            await stop_fetching(self._consumer)
            self.add_future(watch())

        def _new_consumer(self: Any) -> Any:
            self._consumer = self._create_consumer(loop=self.thread_loop)
            return self._consumer

        async def on_partitions_revoked(self: Any, revoked: Any) -> None:
            await run_in_loop(self.parent_loop, self.consumer.on_partitions_revoked(revoked))

        async def on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            work = self.consumer.on_partitions_assigned(assigned, generation_id)
            await run_in_loop(self.parent_loop, work)

    class Consumer(_driver.Consumer):
        def _new_consumer_thread(self: Any) -> Any:
            return Thread(self, loop=self.loop, beacon=self.beacon)

        async def highwaters(self, *places: Any) -> Mapping[Any, int]:
            return await table.offsets(Reader.ends, places)

        async def earliest_offsets(self, *places: Any) -> Mapping[Any, int]:
            return await table.offsets(Reader.beginnings, places)

        async def seek_to_committed(self) -> Mapping[Any, int]:
            return {}

        async def _drain_messages(self, fetcher: Any) -> None: ...

        async def verify_all_partitions_active(self) -> None:
            """Faust would report `requests` as stalled."""

        def verify_recovery_event_path(self, now: float, tp: Any) -> None:
            """And the changelog too."""

    return Consumer
