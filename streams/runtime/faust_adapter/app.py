"""The Faust app, with hooks for each step of a rebalance."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import faust
from faust.tables import manager, recovery
from faust.transport.drivers import aiokafka as faust_driver

from ....transport.connection import Connection, despite_outages

_faust: Any = faust
_driver: Any = faust_driver
_Recovery: Any = recovery.Recovery
_TableManager: Any = manager.TableManager


def new_app(
    connection: Connection,
    *,
    folder: Path,
    consumer_class: Any,
    on_revoked: Callable[[], Awaitable[None]],
    on_assigned: Callable[[set[Any], int], None],
    replay: Callable[[Mapping[Any, int]], Awaitable[None]],
    on_recovered: Callable[[int], None],
) -> Any:
    """An app that has not started. A rebalance calls the four hooks in the order given.

    `on_assigned` gets the topic partitions and the group's generation, and `on_recovered` that
    generation. `replay` must load the changelog up to and including the offsets that it gets.
    """

    class Transport(_driver.Transport):
        def create_consumer(self: Any, callback: Any, **options: Any) -> Any:
            return consumer_class(self, callback=callback, **options)

    class Recovery(_Recovery):
        async def _seek_offsets(self: Any, _: Any, places: Any, offsets: Any, title: str) -> None:
            highwaters = {place: self.active_highwaters[place] for place in places}
            await despite_outages(lambda: replay(highwaters))
            for place, offset in highwaters.items():
                offsets[place] = offset

        async def on_recovery_completed(self: Any, generation_id: int = 0) -> None:
            await _Recovery.on_recovery_completed(self, generation_id)
            on_recovered(generation_id)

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
            await on_revoked()

        async def _on_partitions_assigned(self: Any, assigned: Any, generation_id: int = 0) -> None:
            on_assigned(assigned, generation_id)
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
