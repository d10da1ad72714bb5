"""Writes that a promise depends on, such as the event behind a 202."""

from __future__ import annotations

from ..schemas.records import Headers
from .connection import Connection
from .outbox import Outbox


class DurableWrites:
    """Sends through an outbox. Once that has been flushed, these writes are safe."""

    def __init__(self, connection: Connection, outbox: Outbox) -> None:
        self._connection, self._outbox = connection, outbox

    async def start(self) -> None:
        """Call once the topics exist."""

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None:
        self._outbox.send(topic, partition, key, value, timestamp_ms, headers)
