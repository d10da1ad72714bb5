"""Following the `control` topic."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

import msgspec

from ..schemas.bodies.lenient import UNREADABLE
from ..schemas.events.records import Record
from ..schemas.stored.control import Cluster, Message, key_of, read_message
from .connection import Connection
from .outbox import Outbox
from .reader import Reader
from .tasks import end, start_essential


class Control:
    """Keeps `cluster` up to date, and tells listeners of each message as it is folded in."""

    def __init__(self, connection: Connection) -> None:
        self.cluster = Cluster()
        self.listeners: list[Callable[[Message], None]] = []
        self._topic = connection.topics.control
        self._reader = Reader(connection, following=True)
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once all that the topic holds has been folded in."""
        await self._reader.start()
        await self._reader.partitions(self._topic)
        ends = await self._reader.ends(self._topic, [0])
        starts = await self._reader.beginnings(self._topic, [0])
        async for run in self._reader.scan(self._topic, starts, ends):
            for record in run:
                self._fold(record, record.timestamp / 1000)
        self._task = start_essential(self._follow(ends[0]))

    async def close(self) -> None:
        await end(self._task)
        await self._reader.close()

    async def _follow(self, start: int) -> None:
        async for _, run in self._reader.follow({(self._topic, 0): start}):
            for record in run:
                # Our own clock, so that skew does not make a live worker look dead.
                if message := self._fold(record, time.time()):
                    for listener in self.listeners:
                        listener(message)

    def _fold(self, record: Record, heard_at: float) -> Message | None:
        try:
            message = read_message(record.value or b"")
        except UNREADABLE:
            return None  # A tombstone, or a kind from a newer release.
        self.cluster.apply(message, heard_at)
        return message


def publish(outbox: Outbox, connection: Connection, message: Message) -> None:
    """Send a message to every follower of `control`, this process included."""
    outbox.send(connection.topics.control, 0, key_of(message), msgspec.json.encode(message))
