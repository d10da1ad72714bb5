"""Writing results to one output topic. It has its own producer, so its troubles stay its own."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from aiokafka.errors import KafkaError

from ....schemas.events.records import PIECE_BYTES
from ....schemas.settings.environment import SetupError
from ....schemas.sources.output import Output
from ....transport.connection import Connection
from ....transport.outbox import Outbox
from ....transport.pipeline_topics import OutputTopic, prepare_output
from ....transport.tasks import end
from ...core.state.context import Callback

_LOOK_S = 0.25
# For a write that is under way when the worker can no longer be sure of its partitions.
_GRACE_S = 1
_STALLED_S = 20


class Writer:
    def __init__(
        self, topic: str, *, connection: Connection, marks: Outbox, is_owner: Callable[[], bool]
    ) -> None:
        """`marks` is the outbox of the marks that say which results are the latest."""
        self._name, self._connection, self._marks = topic, connection, marks
        self._is_owner = is_owner
        self._waiting: list[Callback] = []
        self._wake, self.idle = asyncio.Event(), asyncio.Event()
        self._open: tuple[Outbox, OutputTopic] | None = None
        self.problem = ""
        self.idle.set()

    def add(self, callback: Callback) -> None:
        self._waiting.append(callback)
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                callbacks, self._waiting = self._waiting, []
                outcomes, now = await self._write(callbacks), time.time()
                for index, callback in enumerate(callbacks):
                    if index in outcomes:
                        callback.on_tried(outcomes[index], now)
                    else:
                        callback.on_put_off(now)
                self.idle.set()
        finally:
            await self._close()

    async def _write(self, callbacks: list[Callback]) -> dict[int, str]:
        """By index, what went wrong with each that was tried. Empty text if nothing did."""
        outputs = [each.output for each in callbacks if each.output]
        try:
            outbox, topic = self._open or await self._connect(outputs[0].origin.topic)
        except (KafkaError, SetupError, TimeoutError) as error:
            self.problem = str(error) or repr(error)
            await self._close()
            return {}
        await self._marks.flush()
        # In a rebalance or after a freeze, another worker may have written a newer result.
        if not self._is_owner():
            return {}
        self.idle.clear()
        outcomes = {
            index: self._send(outbox, topic, output)
            for index, output in enumerate(outputs)
            if callbacks[index].is_wanted()
        }
        if await self._is_taken(outbox):
            self.problem = ""
            return outcomes
        await self._close()
        return {}

    async def _connect(self, source: str) -> tuple[Outbox, OutputTopic]:
        topic = await prepare_output(self._connection, self._name, source=source)
        self._open = (outbox := Outbox(self._connection)), topic
        await outbox.start()
        return outbox, topic

    async def _close(self) -> None:
        """What Kafka has not taken by now must never reach it."""
        if self._open:
            (outbox, _), self._open = self._open, None
            await outbox.close(timeout_s=0)

    def _send(self, outbox: Outbox, topic: OutputTopic, output: Output) -> str:
        """Why Kafka would refuse the record, and with it all the others. Or else it is sent."""
        origin = output.origin
        size = len(output.value or b"") + len(origin.key or b"")
        size += sum(len(name.encode()) + len(value or b"") + 8 for name, value in origin.headers)
        if size > PIECE_BYTES:
            return f"The record would be over {PIECE_BYTES:,} bytes"
        if origin.key is None and topic.compacted:
            return f"The record has no key, and {self._name} is compacted"
        key = origin.key if origin.key is not None else output.entity and output.entity.encode()
        number = (
            topic.partition_of(key)
            if isinstance(key, bytes)
            else origin.partition % topic.partitions
        )
        outbox.send(self._name, number, origin.key, output.value, headers=origin.kafka_headers)
        return ""

    async def _is_taken(self, outbox: Outbox) -> bool:
        flush, owned_at = asyncio.create_task(outbox.flush()), time.monotonic()
        try:
            while not (await asyncio.wait([flush], timeout=_LOOK_S))[0]:
                if self._is_owner():
                    owned_at = time.monotonic()
                if outbox.stalled_s > _STALLED_S:
                    self.problem = f"Kafka is not taking writes to the topic {self._name}"
                if outbox.stalled_s > _STALLED_S or time.monotonic() > owned_at + _GRACE_S:
                    return False
            return True
        finally:
            await end(flush)
