"""What a worker says on `control` besides its quotas: its settings, and what the topic has lost."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from ...schemas.events.wire import TICKET
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.control import (
    HEARTBEAT_S,
    Cluster,
    KeyNames,
    Message,
    Progress,
    Published,
    Report,
    policy_digest,
)
from ...transport.connection import Connection, despite_outages
from ...transport.control import publish
from ...transport.outbox import Outbox
from ...transport.session import read_cluster
from ..core.recovery.holdings import Holdings
from ..core.state.lanes import stored_form


class Announcer:
    def __init__(
        self,
        *,
        connection: Connection,
        outbox: Outbox,
        cluster: Cluster,
        holdings: Holdings,
        policy: bytes,
    ) -> None:
        self._connection, self._outbox = connection, outbox
        self._cluster, self._holdings, self.policy = cluster, holdings, policy
        self.stopping = False
        self._progress: dict[int, Progress] = {}
        self._progress_at = 0.0
        self.disturbed = asyncio.Event()  # Set it when Kafka may have lost records.

    def publish(self, message: Message) -> None:
        publish(self._outbox, self._connection, message)

    def publish_policy(self) -> None:
        self.publish(Published(policy=msgspec.Raw(self.policy)))

    def publish_key_names(self, settings: Settings) -> None:
        for name, tenant in settings.tenants.items():
            known = self._cluster.key_names.get(name, set())
            if tenant.key_sources.keys() - known:
                self.publish(KeyNames(tenant=name, names=known | tenant.key_sources.keys()))

    def replace_a_dead_policy(self) -> None:
        """Gateways must not go on with the settings of a worker that has stopped or died."""
        if not self.stopping and not self._cluster.policy_is_live(time.time()):
            self.publish_policy()

    def stop(self) -> None:
        """Its last reports say what it leaves unfinished."""
        self.stopping, self._progress = True, self._count_progress()

    def _count_progress(self) -> dict[int, Progress]:
        return {
            partition.number: Progress(
                next_offset=partition.position.next_offset,
                unfinished=partition.backlog.counts.total()
                + sum(not caller.startswith(TICKET) for _, caller, _ in partition.flights.waiting),
            )
            for partition in self._holdings.owned
        }

    def describe(self, report: Report) -> None:
        # Reports may be far more frequent than heartbeats, and counting takes a walk.
        if not self.stopping and report.at >= self._progress_at + HEARTBEAT_S:
            self._progress, self._progress_at = self._count_progress(), report.at
        report.progress = self._progress
        report.policy = "" if self.stopping else policy_digest(self.policy)
        backlog = Counter[str]()
        for partition in self._holdings.held.values():
            report.flights += len(partition.flights.by_key)
            report.waiters += len(partition.flights.waiting)
            for lane, parked in partition.backlog.counts.items():
                backlog[stored_form(lane).name] += parked
        report.partitions, report.backlog = sorted(self._holdings.held), dict(backlog)

    async def keep_control_whole(self, on_restored: Callable[[], None]) -> None:
        """Publish again what `control` has lost, for those who start later."""
        while True:
            await self.disturbed.wait()
            self.disturbed.clear()
            try:
                await despite_outages(self._restore)
                on_restored()
            except SetupError:  # A broker that is starting may not list the topic yet.
                await asyncio.sleep(1)
                self.disturbed.set()

    async def _restore(self) -> None:
        await self._outbox.flush()
        stored = await read_cluster(self._connection)
        for message in self._cluster.lost_from(stored, time.time()):
            self.publish(message)
