"""A worker: the core, the dispatcher and Kafka, wired together and taken through rebalances."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import structlog
from aiokafka.errors import KafkaError

from ...dispatch.callbacks import Receiver
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.provider.memory import AnswerMemory
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import AuditRecord
from ...schemas.stored.cache import Cache
from ...schemas.stored.control import Message, Published, Purge, Report, policy_digest
from ...transport import topic_setup
from ...transport.connection import Connection, Unreachable, despite_outages
from ...transport.control import Control, publish
from ...transport.durable import DurableWrites
from ...transport.outbox import Outbox
from ...transport.tasks import end
from ..core.context import Callback, WorkerContext
from ..core.flights.flight import Flight
from ..core.partition import Partition
from ..core.recovery.checkpoint import checkpoint
from ..core.recovery.kept import Kept, in_steps
from ..core.recovery.takeover import Takeover, load
from ..core.state.answers import Answers
from ..core.state.lanes import Memory
from .allocator import return_large_blocks
from .faust_adapter import REBALANCE_S, Group
from .heartbeat import Heartbeat
from .index import SqliteIndex
from .intake import Intake
from .metrics import Metrics
from .relay import Relay

log = structlog.get_logger()

_CHECKPOINT_S = 0.25
_UPKEEP_S = 10
# Past this, other requests are served while long-lived answers go on loading.
_WARM_UP_S = 2
# With Kafka down, a last checkpoint cannot succeed, and must not hold up a rebalance or an exit.
_LAST_CHECKPOINT_S = 5
# Python, its libraries and Kafka's buffers. It comes out of any setting that can afford it.
_PROGRAM_MB = 128
# With less, intake would wait for Kafka after nearly every large record.
_MIN_OUTBOX_BYTES = 32 * 2**20


class Worker:
    def __init__(self, settings: Settings, connection: Connection, data_dir: Path) -> None:
        self.name = secrets.token_hex(6)
        self.settings, self._connection, self._data_dir = settings, connection, data_dir
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.partitions: dict[int, Partition] = {}
        self.intake: Intake | None = None
        self.metrics = Metrics(self)
        self._assigned: set[int] = set()
        self._leaving: dict[Partition, float] = {}  # With the end of their leases.
        self._lease_until = 0.0
        self._owner_until = 0.0  # No other worker can have its partitions before this.
        self._session_s = min(settings.kafka.session_timeout_s, REBALANCE_S)
        self._outbox, self._control = Outbox(connection), Control(connection)
        # The broker may sync each write of rows to disk, and replies must not wait behind that.
        self._row_outbox = Outbox(connection)
        self._policy = settings.policy().model_dump_json().encode()
        self._heartbeat = Heartbeat(self.name, self._publish, self._describe)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._serving: asyncio.Task[None] | None = None
        self._callbacks: set[asyncio.Task[Any]] = set()
        self._checkpointing = asyncio.Lock()
        self._next_checkpoint: asyncio.Task[bool] | None = None
        self._exact = False
        self._disturbed = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None
        self._closing = AsyncExitStack()
        memory_mb = settings.worker.memory_mb
        # A sixth is for the cache, a third for answers on their way, and half for lanes.
        self._memory = max(memory_mb - _PROGRAM_MB, min(memory_mb, _PROGRAM_MB)) << 20
        self.dispatcher = Dispatcher[Flight](
            settings=settings,
            owner=Relay(self.metrics.attempt, self._checkpoint),
            cluster=self._control.cluster,
            worker=self.name,
            publish=self._publish,
            on_news=self._heartbeat.hurry,
            memory=AnswerMemory(self._memory // 4, unwritten=self._outbox),
        )
        self._receivers = {
            name: Receiver(name=name, url=hook.callback_url, hook=hook, http=self.dispatcher.http)
            for name, hook in settings.webhooks.items()
            if hook.callback_url
        }

    @property
    def ready(self) -> bool:
        return bool(self.intake and self.intake.reading) and self._outbox.stalled_s < 5

    async def start(self) -> None:
        """Raises SetupError. Then watch `ready` and `failure`, and call `stop` in any case."""
        settings, connection, closing = self.settings, self._connection, self._closing
        layout = await topic_setup.prepare(settings, connection)
        for part in (self._outbox, self._row_outbox, self._control):
            closing.push_async_callback(part.close)
            await part.start()
        await (durable := DurableWrites(connection, self._outbox)).start()
        source = f"{layout.cluster_id} {connection.topics.kept}"
        folder, store_bytes = self._data_dir / "index", settings.worker.store_mb << 20
        self._index = SqliteIndex(
            folder=folder, source=source, max_bytes=store_bytes, on_lost=self._on_index_lost
        )
        closing.callback(self._index.close)
        return_large_blocks()
        self.world = WorkerContext(
            settings=settings,
            topics=connection.topics,
            planner=planner_for(self._policy),
            answers=Answers(Cache(self._memory // 6), self._index),
            memory=Memory(self._memory // 2),
            ids=(f"{self.name}-{number}" for number in count(1)),
            reply_partitions=layout.reply_partitions,
            send=self._outbox.send,
            send_durably=durable.send,
            send_shared=self._outbox.send_shared,
            calls=self.dispatcher,
            call_back=self._call_back,
            observe=self._observe,
            warn=log.warning,
            on_failure=self._on_partition_failed,
        )
        load_kept = partial(load, self.world, self._control.cluster, kept=True)
        self._kept = Kept(
            connection=connection,
            outbox=self._outbox,
            index=self._index,
            partitions=self.partitions,
            load=load_kept,
        )
        for purge in self._control.cluster.purges.values():
            self._index.purge(purge)
        self._control.listeners.append(self._hear)
        self._heartbeat.beat(self.dispatcher)  # First, or another worker would restore its own.
        self._publish_policy()
        self._group = Group(
            connection=connection,
            outbox=self._row_outbox,
            folder=self._data_dir / "faust",
            member=self,
        )
        closing.push_async_callback(self._cancel_tasks)
        closing.push_async_callback(self.dispatcher.close)
        closing.push_async_callback(self._drain)
        self.dispatcher.hold(True)
        self._listed = self._spawn(self.dispatcher.start())
        self._spawn(self._group.start())
        for work in (self._heartbeat.run(self.dispatcher), self._keep_checkpointing()):
            self._spawn(work)
        self._spawn(self._keep_up())
        self._spawn(self._keep_sweeping())
        self._spawn(self._keep_control_whole())

    async def stop(self) -> None:
        await self._closing.aclose()

    async def _drain(self) -> None:
        """Hand the partitions over at once, then let running calls finish into `results`."""
        self._stopping = asyncio.create_task(self._pause())
        await self._stopping
        with suppress(TimeoutError, KafkaError, Unreachable):
            async with asyncio.timeout(1):
                await self._kept.save_positions(self._confirm_ownership)
        self.on_assigned(set(), unbroken=False)
        await self._group.stop()
        while self.dispatcher.running and time.time() < self._lease_until:
            await asyncio.sleep(0.02)
        self._end_leases(time.time())

    async def _cancel_tasks(self) -> None:
        await end(*self._tasks)
        self.flush_audit()
        self._heartbeat.beat(self.dispatcher)

    # Rebalances

    async def on_revoked(self) -> None:
        # A worker that is stopping has a last checkpoint of its own, which must come first.
        await (asyncio.shield(self._stopping) if self._stopping else self._pause())

    async def _pause(self) -> None:
        self.dispatcher.hold(True)
        self.intake = None
        await end(self._serving)
        if self.failure.done():
            return
        if self._callbacks:  # A new owner would send them again.
            await asyncio.wait(self._callbacks, timeout=2)
        self._lease_until = time.time() + self.settings.grace_s
        for partition in self.partitions.values():
            partition.lease(self._lease_until)
        self._exact = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_CHECKPOINT_S):
                await self._checkpoint()

    def on_assigned(self, partitions: set[int], unbroken: bool) -> set[int]:
        self._assigned = partitions
        for number in [n for n in self.partitions if n not in partitions or not unbroken]:
            partition = self.partitions.pop(number)
            partition.disown()
            self._leaving[partition] = self._lease_until
        for partition in () if self._stopping else self.partitions.values():
            partition.lease(0)
        return set(self.partitions)

    def on_recovered(self) -> None:
        if not self._stopping:
            self._serving = self._spawn(despite_outages(self._serve))

    async def _serve(self) -> None:
        await asyncio.shield(self._listed)
        while True:
            self.dispatcher.hold(True)
            self.intake = None
            await self._take_over()
            log.info("serving", worker=self.name, partitions=sorted(self.partitions))
            self.intake = Intake(
                world=self.world,
                connection=self._connection,
                outbox=self._outbox,
                partitions=self.partitions,
                max_large_bytes=max(self._memory // 6, _MIN_OUTBOX_BYTES),
                on_disturbance=self._disturbed.set,
            )
            self._heartbeat.hurry()
            await self.intake.run(on_reading=partial(self.dispatcher.hold, False))

    async def _take_over(self) -> None:
        """Every assigned partition that is not held, or that has failed."""
        while True:
            for number in [n for n, each in self.partitions.items() if not each.owned]:
                self._leaving[self.partitions.pop(number)] = time.time() + self.settings.grace_s
            if not (gained := self._assigned - self.partitions.keys()):
                return
            async with self._checkpointing:  # One that is under way may still write their rows.
                commits = await self._group.committed(gained)
            await self._outbox.flush()
            takeover = Takeover(self.world, self._connection, self._control.cluster)
            await takeover.run(commits, self._group.rows, self._leaving)
            self.partitions |= takeover.partitions
            self._spawn(takeover.follow_leases())
            warming = self._spawn(self._kept.warm_up())
            await asyncio.wait([warming], timeout=_WARM_UP_S)
            if warming.done():
                warming.result()  # A worker that has failed must not go on to say that it is ready.

    def _on_partition_failed(self) -> None:
        if self.intake:
            self.intake.stop()

    def _on_index_lost(self) -> None:
        log.warning("the index is damaged; rebuilding it from Kafka", folder=str(self._data_dir))
        for partition in self.partitions.values():
            partition.warm = False
        if not self._stopping:
            self._spawn(self._kept.warm_up())

    # Checkpoints

    async def _checkpoint(self) -> bool:
        """Wait for a checkpoint that begins after this call. Those who ask together share one."""
        if self._next_checkpoint is None:
            self._next_checkpoint = self._spawn(self._run_checkpoint())
        return await asyncio.shield(self._next_checkpoint)

    async def _run_checkpoint(self) -> bool:
        async with self._checkpointing:
            self._next_checkpoint = None
            if self.failure.done():  # The state is suspect, so the last one is the one to keep.
                return False
            exact, self._exact = self._exact, False
            partitions = list(self.partitions.values())
            return await checkpoint(partitions, self._group, self._outbox, time.time(), exact)

    async def _keep_checkpointing(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_S)
            self._group.check()
            self._index.write()
            self._heartbeat.save_accounts(self.dispatcher)
            self._end_leases(time.time())
            if self.intake and any(each.unsaved for each in self.partitions.values()):
                await self._checkpoint()
            lapsing = self._owner_until - time.time() < self._session_s * 3 / 4
            if self.intake and self._receivers and lapsing:
                await self._confirm_ownership()

    async def _confirm_ownership(self) -> bool:
        """Kafka takes a commit only from a member, which it then keeps for a session."""
        began = time.time()
        async with self._checkpointing:
            offsets = {number: each.committed for number, each in self.partitions.items()}
            if confirmed := bool(offsets) and await self._group.commit(offsets):
                self._owner_until = began + self._session_s
        return confirmed

    def _end_leases(self, now: float) -> None:
        for partition, until in list(self._leaving.items()):
            partition.flights.disown()  # Gives up those whose attempt has failed since.
            partition.audit.flush()
            if not partition.flights.by_key:
                del self._leaving[partition]
            elif now >= until:
                for flight in list(partition.flights.by_key.values()):
                    self.dispatcher.abort(flight)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_S)
            if not self.intake:  # Expired answers may yet be needed to resume.
                continue
            self.world.answers.cache.expire(time.time())
            await in_steps(self._index.expire(time.time()))
            with suppress(KafkaError, Unreachable, TimeoutError):
                await self._kept.save_positions(self._confirm_ownership)

    async def _keep_sweeping(self) -> None:
        while True:
            await in_steps(self._index.sweep())
            await asyncio.sleep(_CHECKPOINT_S)

    async def _keep_control_whole(self) -> None:
        while True:
            await self._disturbed.wait()
            self._disturbed.clear()
            try:
                await despite_outages(self._restore_control)
            except SetupError:  # A broker that is starting may not list the topic yet.
                await asyncio.sleep(1)
                self._disturbed.set()

    async def _restore_control(self) -> None:
        """Publish again what `control` has lost, for those who start later."""
        await self._outbox.flush()
        stored = Control(self._connection)
        try:
            await stored.start()
        finally:
            await stored.close()
        for message in self._control.cluster.lost_from(stored.cluster, time.time()):
            self._publish(message)
        self._heartbeat.beat(self.dispatcher)  # It may be waiting for the echo of a lost report.

    # The rest of the world

    def flush_audit(self) -> None:
        for partition in (*self.partitions.values(), *self._leaving):
            partition.audit.flush()

    def _observe(self, record: AuditRecord) -> None:
        self.metrics.observe(record)
        last = record.attempts[-1] if record.attempts else None
        # One flight speaks for all the embedding inputs that a call answered.
        if record.kind == "flight" and (record.error or not last or last.first):
            log.info(
                "flight",
                id=record.flight,
                tenant=record.tenant,
                route=record.route,
                model=record.model,
                action=record.action,
                status=record.http_status,
                waiters=record.joined,
                attempts=len(record.attempts),
                ms=round(record.took_s * 1000),
                **({"inputs": last.inputs} if last and last.inputs > 1 else {}),
                **({"error": record.error.message} if record.error else {}),
            )

    def _call_back(self, callback: Callback) -> None:
        def wanted() -> bool:
            # In a rebalance or after a freeze, another worker may have a newer result to deliver.
            return bool(self.intake) and time.time() < self._owner_until and callback.wanted()

        async def deliver() -> None:
            await self._outbox.flush()
            receiver = self._receivers[callback.webhook]
            failure = await receiver.post(callback.id, callback.payload, wanted)
            callback.done(failure, time.time())

        self._callbacks.add(task := self._spawn(deliver()))
        task.add_done_callback(self._callbacks.discard)

    def _publish(self, message: Message) -> None:
        publish(self._outbox, self._connection, message)

    def _publish_policy(self) -> None:
        self._publish(Published(policy=msgspec.Raw(self._policy)))

    def _describe(self, report: Report) -> None:
        report.policy = "" if self._stopping else policy_digest(self._policy)
        backlog = Counter[str]()
        for partition in self.partitions.values():
            report.flights += len(partition.flights.by_key)
            report.waiters += len(partition.flights.waiting)
            for lane, parked in partition.backlog.counts.items():
                backlog[lane.name] += parked
        report.partitions, report.backlog = sorted(self.partitions), dict(backlog)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Report):
            self._heartbeat.hear(message, self.dispatcher)
            # Gateways must not go on with the settings of a worker that has stopped or died.
            if not self._stopping and not self._control.cluster.policy_is_live(time.time()):
                self._publish_policy()
        elif isinstance(message, Purge):
            self.world.answers.purge(message)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        # A broken invariant stops the worker. The next one resumes from the table.
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
