"""A worker: the core, the dispatcher and Kafka, put together, started and stopped."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import structlog

from ...dispatch.dispatcher import Dispatcher
from ...dispatch.ownership import Owners
from ...dispatch.provider.memory import AnswerMemory
from ...dispatch.waiting import waits_for
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import Attempt, AuditRecord
from ...schemas.stored.cache import Cache
from ...schemas.stored.control import Cancel, Message, Purge, Report
from ...transport import topic_setup
from ...transport.connection import Connection
from ...transport.control import Control
from ...transport.durable import DurableWrites
from ...transport.outbox import Outbox
from ...transport.session import Session
from ...transport.tasks import end
from ..core.flights.call import FlightCall
from ..core.recovery.holdings import Holdings
from ..core.recovery.kept import IndexLoader
from ..core.state.context import Callback, WorkerContext
from ..core.state.lanes import Memory
from ..core.state.store import Store
from .announcer import Announcer
from .callbacks import Callbacks
from .checked_calls import CheckedCalls
from .checkpoints import Checkpoints
from .faust_adapter import Group
from .heartbeat import Heartbeat
from .index import SqliteIndex
from .index_upkeep import IndexUpkeep
from .intake import Intake
from .memory import MemoryShares
from .metrics import Metrics
from .owner_log import OwnerLog
from .pipelines import Pipelines
from .rebalance import Change, Rebalancer
from .relay import Relay
from .supervisor import Supervisor, run_steps
from .unaudited import Unaudited

log = structlog.get_logger()

_CHECKPOINT_S = 0.25


class Worker:
    def __init__(self, settings: Settings, connection: Connection, data_dir: Path) -> None:
        """Raises SetupError if a secret is missing. It connects to nothing before `start`."""
        self.name = secrets.token_hex(6)
        self.settings, self._connection, self._data_dir = settings, connection, data_dir
        self._policy = settings.policy().model_dump_json().encode()
        self._memory = MemoryShares.of(settings.worker.memory_mb)
        self._session, self._supervisor, self.holdings = Session(), Supervisor(), Holdings()
        self.failure, self.partitions = self._supervisor.failure, self.holdings.held
        self._rebalancer: Rebalancer | None = None

        self._outbox, self._control = Outbox(connection), Control(connection)
        self._announcer = Announcer(
            connection=connection,
            outbox=self._outbox,
            cluster=self._control.cluster,
            holdings=self.holdings,
            policy=self._policy,
        )
        self._heartbeat = Heartbeat(self.name, self._announcer.publish, self._describe)
        self.metrics, self._unaudited = Metrics(self), Unaudited()
        # It is given every audit record. It may be replaced until `start`.
        self.observe: Callable[[AuditRecord], None] = self.metrics.observe
        self._owner_log = OwnerLog(connection, self._outbox, folder=data_dir / "index")
        owners = self._owners = Owners(settings, records=None, clock=time.time)
        relay = Relay(observe=self._on_attempt, checkpoint=lambda: self._checkpoints.take())
        self.dispatcher = Dispatcher[FlightCall](
            settings=settings,
            owner=relay,
            cluster=self._control.cluster,
            worker=self.name,
            publish=self._announcer.publish,
            on_news=self._heartbeat.hurry,
            memory=AnswerMemory(self._memory.answers, unwritten=self._outbox),
            id_owners=owners,
            checkpoint=relay.checkpoint,
        )
        self._checked_calls = CheckedCalls(
            dispatcher=self.dispatcher, relay=relay, owners=owners, supervisor=self._supervisor
        )
        self._callbacks = Callbacks(
            settings,
            http=self.dispatcher.http,
            outbox=self._outbox,
            supervisor=self._supervisor,
            is_owner=self._is_owner,
        )
        self.pipelines = Pipelines(
            settings,
            connection=connection,
            outbox=self._outbox,
            cluster=self._control.cluster,
            holdings=self.holdings,
            supervisor=self._supervisor,
            is_serving=self._is_serving,
            is_owner=self._is_owner,
        )

    @property
    def intake(self) -> Intake | None:
        return self._rebalancer.intake if self._rebalancer else None

    @property
    def ready(self) -> bool:
        return bool(self.intake and self.intake.reading) and self._outbox.stalled_s < 5

    def _is_serving(self) -> bool:
        return self.intake is not None

    def _is_owner(self) -> bool:
        return self._is_serving() and time.time() < self._checkpoints.owner_until

    def _describe(self, report: Report) -> None:
        self._announcer.describe(report)
        self._unaudited.describe(report)
        report.pipelines = self.pipelines.reports()

    def _on_attempt(self, call: FlightCall, attempt: Attempt) -> None:
        self.metrics.attempt(call.plan.lane.tenant, attempt)
        self._unaudited.add(call, attempt)

    def _call_back(self, callback: Callback) -> None:
        (self.pipelines.write if callback.output else self._callbacks.post)(callback)

    async def start(self) -> None:
        """Raises SetupError. Then watch `ready` and `failure`, and call `stop` in any case."""
        connection, session = self._connection, self._session
        layout = self._layout = await topic_setup.prepare(self.settings, connection)
        await session.open(self._outbox)
        # The broker may sync each write of rows to disk, and replies must not wait behind that.
        row_outbox = await session.open(Outbox(connection))
        await session.open(self._control)
        if why := self._control.cluster.why_closed:
            raise SetupError(why)
        await (durable := DurableWrites(connection, self._outbox)).start()
        self._owner_session = await session.enter_async_context(Session())
        await self._open_owners(self._owners, layout)
        index = self._open_index(source=f"{layout.cluster_id} {connection.topics.kept}")
        self.context = self._new_context(index, durable, layout)

        self._control.listeners.append(self._hear)
        self._heartbeat.beat(self.dispatcher)  # First, or another worker would restore its own.
        self._announcer.publish_policy()
        self._announcer.publish_key_names(self.settings)
        self._apply_stops()
        self._join_group(Group(connection, row_outbox, self._data_dir / "faust"), index)

    async def stop(self) -> None:
        self._announcer.stop()
        await self._session.aclose()

    async def reconfigure(self, settings: Settings) -> None:
        """Take new settings, and read every secret again. Raises SetupError before any change."""
        owners = Owners(settings, records=self._owners.records, clock=time.time)
        providers = self.dispatcher.providers.make(settings, owners)
        receivers = self._callbacks.receivers_for(settings)
        pipelines = self.pipelines.compile(settings)
        policy = settings.policy().model_dump_json().encode()
        planner, context, layout = planner_for(policy), self.context, self._layout
        if topic_setup.needs_more(settings, than=self.settings, connection=self._connection):
            layout = await topic_setup.prepare(settings, self._connection)
        await self._open_owners(owners, layout)

        def apply() -> None:
            self.settings, self._layout = settings, layout
            context.settings, context.planner = settings, planner
            # A tenant that is removed must still be told how its requests ended.
            context.reply_partitions |= layout.reply_partitions
            context.transient_partitions |= layout.transient_partitions
            self._owners = self._checked_calls.owners = owners
            self._callbacks.receivers = receivers
            self.pipelines.configure(pipelines)
            self.metrics.add_routes(settings.routes)
            self.dispatcher.reconfigure(settings, providers)
            self._announcer.publish_key_names(settings)
            self._apply_stops()
            if policy != self._announcer.policy:
                self._announcer.policy = policy
                self._heartbeat.beat(self.dispatcher)
                self._announcer.publish_policy()

        assert self._rebalancer is not None
        await self._rebalancer.change(
            Change(
                is_outdated=lambda each: each.changes.must_plan_again(settings, planner),
                apply=apply,
            )
        )

    async def _open_owners(self, owners: Owners, layout: topic_setup.Layout) -> None:
        if layout.has_owners and owners.records is None:
            owners.records = await self._owner_session.open(self._owner_log)
            keeping_up = self._supervisor.spawn(self._owner_log.keep_up())
            self._owner_session.push_async_callback(end, keeping_up)

    def _apply_stops(self) -> None:
        self.context.stops.update(self._control.cluster, self.settings)
        for partition in self.holdings.owned:
            partition.apply_stops(time.time())

    def _open_index(self, source: str) -> SqliteIndex:
        max_bytes = self.settings.worker.store_mb << 20
        index = SqliteIndex(self._data_dir / "index", source, max_bytes, self._on_index_lost)
        self._session.callback(index.close)
        for purge in self._control.cluster.purges.values():
            index.purge(purge)
        return index

    def _new_context(
        self, index: SqliteIndex, durable: DurableWrites, layout: topic_setup.Layout
    ) -> WorkerContext:
        return WorkerContext(
            settings=self.settings,
            topics=self._connection.topics,
            planner=planner_for(self._policy),
            store=Store(Cache(self._memory.cache), index),
            memory=Memory(self._memory.lanes),
            ids=(f"{self.name}-{number}" for number in count(1)),
            reply_partitions=layout.reply_partitions,
            transient_partitions=layout.transient_partitions,
            send=self._outbox.send,
            send_durably=durable.send,
            send_shared=self._outbox.send_shared,
            dispatcher=self._checked_calls,
            call_back=self._call_back,
            observe=self.observe,
            waits_for=partial(waits_for, self.dispatcher.quotas),
            warn=log.warning,
            on_failure=self._on_partition_failed,
        )

    def _join_group(self, group: Group, index: SqliteIndex) -> None:
        spawn, cluster = self._supervisor.spawn, self._control.cluster
        self._checkpoints = Checkpoints(
            holdings=self.holdings, group=group, outbox=self._outbox, supervisor=self._supervisor
        )
        self._index_upkeep = IndexUpkeep(
            index=index,
            loader=IndexLoader(
                self.context, cluster, self.holdings, clock=time.time, run_steps=run_steps
            ),
            connection=self._connection,
            outbox=self._outbox,
            checkpoints=self._checkpoints,
        )
        self.dispatcher.hold(True)
        self._rebalancer = Rebalancer(
            worker=self.name,
            context=self.context,
            cluster=cluster,
            holdings=self.holdings,
            connection=self._connection,
            outbox=self._outbox,
            group=group,
            dispatcher=self.dispatcher,
            checkpoints=self._checkpoints,
            callbacks=self._callbacks,
            pipelines=self.pipelines,
            index_upkeep=self._index_upkeep,
            supervisor=self._supervisor,
            new_intake=self._new_intake,
            on_serving=self._heartbeat.hurry,
            providers_listed=spawn(self.dispatcher.start()),
        )
        # These run in reverse order, and before the session closes Kafka's clients.
        self._session.push_async_callback(self._say_last_words)
        self._session.push_async_callback(self.dispatcher.close)
        self._session.push_async_callback(self._rebalancer.leave)

        spawn(group.start(self._rebalancer))
        spawn(self._heartbeat.run(self.dispatcher))
        spawn(self._keep_checkpointing(group))
        spawn(self.pipelines.run(self.context))
        spawn(self._index_upkeep.keep_writing())
        spawn(self._index_upkeep.keep_sweeping())
        spawn(self._index_upkeep.keep_expiring(self.context.store.cache, self._is_serving))
        # The heartbeat may be waiting for the echo of a report that was lost.
        spawn(self._announcer.keep_control_whole(partial(self._heartbeat.beat, self.dispatcher)))

    def _new_intake(self) -> Intake:
        return Intake(
            context=self.context,
            connection=self._connection,
            outbox=self._outbox,
            partitions=self.holdings.held,
            max_large_bytes=self._memory.unwritten,
            on_disturbance=self._announcer.disturbed.set,
        )

    async def _keep_checkpointing(self, group: Group) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_S)
            group.check()
            self._heartbeat.save_accounts(self.dispatcher)
            self.holdings.end_leases(time.time())
            if self._is_serving() and any(each.needs_checkpoint for each in self.holdings.owned):
                await self._checkpoints.take()
            hands_over = self._callbacks.receivers or self.pipelines.is_used
            if self._is_serving() and hands_over and self._checkpoints.ownership_is_lapsing:
                await self._checkpoints.confirm_ownership()

    async def _say_last_words(self) -> None:
        await self._supervisor.cancel_all()
        self.holdings.flush_audit()
        self._heartbeat.beat(self.dispatcher)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Report):
            self._heartbeat.hear(message, self.dispatcher)
            self._announcer.replace_a_dead_policy()
        elif isinstance(message, Purge):
            self.context.store.purge(message)
        elif isinstance(message, Cancel):
            self._apply_stops()
        elif (why := self._control.cluster.why_closed) and not self.failure.done():
            self.failure.set_exception(SetupError(why))

    def _on_partition_failed(self) -> None:
        if self.intake:
            self.intake.stop()

    def _on_index_lost(self) -> None:
        log.warning("the index is damaged; rebuilding it from Kafka", folder=str(self._data_dir))
        self.holdings.make_cold()
        if not self._announcer.stopping:
            self._supervisor.spawn(self._index_upkeep.warm_up())
