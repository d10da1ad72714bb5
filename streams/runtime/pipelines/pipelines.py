"""The pipelines of one worker, kept in step with its settings and its partitions."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from ....schemas.settings.models import Settings
from ....schemas.sources.topic import TopicRenderer
from ....schemas.stored.control import Cluster, PipelineReport
from ....transport.connection import Connection
from ....transport.outbox import Outbox
from ....transport.tasks import end
from ...core.recovery.holdings import Holdings
from ...core.state.context import Callback, WorkerContext
from ..supervisor import Supervisor
from .feeder import Feeder
from .pace import Pace, refused_in
from .writer import Writer

_LOOK_S = 0.1


class Pipelines:
    def __init__(
        self,
        settings: Settings,
        *,
        connection: Connection,
        outbox: Outbox,
        cluster: Cluster,
        holdings: Holdings,
        supervisor: Supervisor,
        is_serving: Callable[[], bool],
        is_owner: Callable[[], bool],
    ) -> None:
        """Raises SetupError if a template is wrong. Nothing is read before `run`."""
        self._connection, self._outbox, self._supervisor = connection, outbox, supervisor
        self._cluster, self._holdings = cluster, holdings
        self._is_serving, self._is_owner = is_serving, is_owner
        self._wanted: dict[str, TopicRenderer] = {}
        self._since: dict[str, float] = {}
        self._feeders: dict[str, tuple[Feeder, asyncio.Task[None]]] = {}
        self._writers: dict[str, Writer] = {}  # By topic.
        self.configure(self.compile(settings))

    def compile(self, settings: Settings) -> dict[str, TopicRenderer]:
        """For `configure`. It changes nothing, and raises SetupError if a template is wrong."""
        known = self._wanted
        return {
            name: known[name]
            if name in known and known[name].pipeline == pipeline
            else TopicRenderer(name, pipeline)
            for name, pipeline in settings.pipelines.items()
        }

    def configure(self, pipelines: dict[str, TopicRenderer]) -> None:
        """Start, stop or replace pipelines to match. Each goes on from its committed offsets."""
        self._wanted = pipelines
        self._since = {name: self._since.get(name, time.time()) for name in pipelines}
        for name, (feeder, task) in self._feeders.items():
            if feeder.renderer is not pipelines.get(name):
                task.cancel()  # At once, or it would send events that the core must refuse.

    @property
    def is_used(self) -> bool:
        """Whether there may be output to write."""
        return bool(self._wanted or self._writers)

    async def run(self, context: WorkerContext) -> None:
        try:
            while True:
                await self._match(context)
                await asyncio.sleep(_LOOK_S)
        finally:
            await end(*(task for _, task in self._feeders.values()))

    async def _match(self, context: WorkerContext) -> None:
        held = frozenset(self._holdings.held if self._is_serving() else ())
        for name, (feeder, task) in list(self._feeders.items()):
            if task.done() or feeder.held != held:
                del self._feeders[name]
                await end(task)
        for name in self._wanted.keys() - self._feeders.keys() if held else ():
            renderer = self._wanted[name]
            pace = Pace(
                renderer,
                partitions=context.settings.kafka.partitions,
                holdings=self._holdings,
                cluster=self._cluster,
                outbox=self._outbox,
            )
            feeder = Feeder(
                renderer,
                held,
                context=context,
                connection=self._connection,
                outbox=self._outbox,
                pace=pace,
                since=self._since[name],
            )
            self._feeders[name] = feeder, self._supervisor.spawn(feeder.run())

    def write(self, callback: Callback) -> None:
        """Write its `output`, as soon as it is safe to."""
        assert callback.output is not None
        if (writer := self._writers.get(topic := callback.output.topic)) is None:
            writer = self._writers[topic] = Writer(
                topic, connection=self._connection, marks=self._outbox, is_owner=self._is_owner
            )
            self._supervisor.spawn(writer.run())
        writer.add(callback)

    async def hand_over(self) -> None:
        """Once `is_owner` is false: return when no output is on its way any more."""
        for writer in list(self._writers.values()):
            await writer.idle.wait()

    def reports(self) -> dict[str, PipelineReport]:
        reports: dict[str, PipelineReport] = {}
        unfinished = Counter[str]()
        for partition in self._holdings.held.values() if self._wanted else ():
            unfinished += partition.deliveries.unfinished()
        for name, renderer in self._wanted.items():
            feeder, _ = self._feeders.get(name, (None, None))
            writer = self._writers.get(renderer.pipeline.to_topic)
            refused = refused_in(self._holdings, renderer.caller)
            problems = [each.problem for each in (feeder, writer) if each]
            problems += [each.why for each in refused]
            reports[name] = PipelineReport(
                unread=feeder.unread if feeder else 0,
                unfinished=unfinished[renderer.caller],
                problem=next(filter(None, problems), ""),
                refused=sum(len(each.waiting) for each in refused),
            )
        return reports
