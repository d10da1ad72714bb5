"""Taking a worker through rebalances: pause, hand over, take over, and read on."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import structlog

from ...dispatch.dispatcher import Dispatcher
from ...schemas.stored.control import Cluster
from ...transport.connection import Connection, despite_outages
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ...transport.tasks import end
from ..core.flights.call import FlightCall
from ..core.partition import Partition
from ..core.recovery.holdings import Holdings
from ..core.recovery.takeover import Takeover
from ..core.state.context import WorkerContext
from .callbacks import Callbacks
from .checkpoints import Checkpoints
from .faust_adapter import Group
from .index_upkeep import IndexUpkeep
from .intake import Intake
from .pipelines import Pipelines
from .supervisor import Supervisor

log = structlog.get_logger()

# Past this, other requests are served while long-lived answers go on loading.
_WARM_UP_S = 2
# With Kafka down, a last checkpoint cannot succeed, and must not hold up a rebalance or an exit.
_LAST_CHECKPOINT_S = 5


@dataclass(eq=False, kw_only=True)
class Change:
    """New settings, on their way in."""

    is_outdated: Callable[[Partition], bool]  # Its work must be planned again.
    apply: Callable[[], None]
    applied: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False, kw_only=True)
class Rebalancer:
    """The group's `Member`. While `intake` is set, the worker is serving its partitions."""

    worker: str
    context: WorkerContext
    cluster: Cluster
    holdings: Holdings
    connection: Connection
    outbox: Outbox
    group: Group
    dispatcher: Dispatcher[FlightCall]
    checkpoints: Checkpoints
    callbacks: Callbacks
    pipelines: Pipelines
    index_upkeep: IndexUpkeep
    supervisor: Supervisor
    new_intake: Callable[[], Intake]
    on_serving: Callable[[], None]
    providers_listed: asyncio.Task[None]  # Nothing is served before it is done.

    intake: Intake | None = None
    _assigned: set[int] = field(default_factory=set[int])
    _lease_until: float = 0
    _change: Change | None = None
    _serving: asyncio.Task[None] | None = None
    _stopping: asyncio.Task[None] | None = None

    # In the order in which the group calls them

    async def on_revoked(self) -> None:
        # A worker that is stopping has a last checkpoint of its own, which must come first.
        await (asyncio.shield(self._stopping) if self._stopping else self._pause())

    def on_assigned(self, partitions: set[int], unbroken: bool) -> set[int]:
        self._assigned = partitions
        kept = partitions if unbroken else ()
        self.holdings.keep_only(kept, lease_until=self._lease_until, now=time.time())
        if not self._stopping:
            self.holdings.lease(until=0)
        return set(self.holdings.held)

    def on_recovered(self) -> None:
        if not self._stopping:
            self._serving = self.supervisor.spawn(despite_outages(self._serve))

    # Handing over

    async def leave(self) -> None:
        """Hand the partitions over at once, then let running calls finish into `results`."""
        self._stopping = asyncio.create_task(self._pause())
        await self._stopping
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self.index_upkeep.save_positions()
        self.on_assigned(set(), unbroken=False)
        await self.group.stop()
        while self.dispatcher.running and time.time() < self._lease_until:
            await asyncio.sleep(0.02)
        self.holdings.end_leases(time.time())

    async def _pause(self) -> None:
        """Stop reading and calling, and write down everything that a new owner would need."""
        self.dispatcher.hold(True)
        self.intake = None
        await end(self._serving)
        if self.supervisor.failure.done():
            return
        await self.callbacks.wait(timeout_s=2)  # A new owner would send them again.
        await self.pipelines.hand_over()
        self._lease_until = time.time() + self.context.settings.grace_s
        self.holdings.lease(until=self._lease_until)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_CHECKPOINT_S):
                await self.checkpoints.take(exact=True)

    # Changing the settings

    async def change(self, change: Change) -> None:
        """One at a time. Partitions with outdated work are handed over, and taken back."""
        if self.intake and not any(map(change.is_outdated, self.holdings.held.values())):
            return change.apply()
        self._change = change
        if self.intake:
            self.intake.stop()
        await change.applied.wait()

    async def _apply(self, change: Change) -> None:
        await self.callbacks.wait(timeout_s=2)
        await self.pipelines.hand_over()
        # This worker is staying, so its running calls may take as long as their callers wait.
        settings = self.context.settings
        until = time.time() + max(settings.grace_s, settings.timeout_s)
        if outdated := [each for each in self.holdings.owned if change.is_outdated(each)]:
            for partition in outdated:
                partition.leases.grant(until)
            await self.checkpoints.take(exact=True)
        kept = [each.number for each in self.holdings.owned if each not in outdated]
        self.holdings.keep_only(kept, lease_until=until, now=time.time())
        self._change = None
        change.apply()
        change.applied.set()

    # Taking over

    async def _serve(self) -> None:
        await asyncio.shield(self.providers_listed)
        while True:  # Intake returns when a partition has failed, or the settings change.
            self.dispatcher.hold(True)
            self.intake = None
            await self._take_over()
            while self._change:
                await self._apply(self._change)
                await self._take_over()
            log.info("serving", worker=self.worker, partitions=sorted(self.holdings.held))
            self.intake = self.new_intake()
            self.on_serving()
            await self.intake.run(on_reading=partial(self.dispatcher.hold, False))

    async def _take_over(self) -> None:
        """Every assigned partition that is not held, or that has failed."""
        while True:
            now = time.time()
            self.holdings.drop_failed(lease_until=now + self.context.settings.grace_s, now=now)
            if not (gained := self._assigned - self.holdings.held.keys()):
                return
            commits = await self.checkpoints.committed(gained)
            await self.outbox.flush()
            takeover = Takeover(self.context, self.cluster, clock=time.time)
            async with Reader(self.connection) as reader:
                await takeover.run(reader, self.holdings, commits, self.group.rows)
                # Before any wait: a pause may cancel this, and the partitions would be kept.
                self.supervisor.spawn(self._follow_leases(takeover))
                warming = self.supervisor.spawn(self.index_upkeep.warm_up())
            await asyncio.wait([warming], timeout=_WARM_UP_S)
            if warming.done():
                warming.result()  # A worker that has failed must not go on to say that it is ready.

    async def _follow_leases(self, takeover: Takeover) -> None:
        async def follow() -> None:
            async with Reader(self.connection, following=True) as reader:
                async for topic, run in reader.follow(takeover.result_ends):
                    takeover.take_in(topic, run)

        if (wait_s := takeover.leased_until - time.time()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await despite_outages(follow)
