"""Writes that a promise depends on, such as the event behind a 202.

A cluster makes a write safe by replicating it. The embedded broker has one node, so it must sync
its disk, and syncing every partition at every write would be slow. So a copy of each durable write
goes to one redo topic, which alone is synced at once. After a power cut, `transport/broker/redo.py`
restores the originals from it.
"""

from __future__ import annotations

import secrets
import time
from itertools import count
from typing import NamedTuple

from aiokafka.errors import KafkaError

from ..schemas.events.records import Headers, Made, Record, header
from .connection import Connection, Unreachable, is_embedded
from .outbox import Outbox
from .topic_admin import create_topic

# On both the original and its copy.
WRITE_ID = "carpool-write"
# On the copy: the format's version, then the original's topic, partition and timestamp.
_DESTINATION = "carpool-redo"
_REDO_CONFIG = {
    "flush.messages": "1",
    # Copies hold prompts and take room, and their originals are on disk within seconds.
    "retention.ms": "120000",
    "segment.ms": "30000",
    # A replay reads one whole segment at a time.
    "segment.bytes": str(64 << 20),
}


class DurableWrites:
    """Sends through an outbox. Once that has been flushed, these writes are safe."""

    def __init__(self, connection: Connection, outbox: Outbox) -> None:
        self._connection, self._outbox = connection, outbox
        self._copying = False
        self._name, self._numbers = secrets.token_hex(8).encode(), count()

    async def start(self) -> None:
        """Whoever comes first makes the redo topic, so a gateway need not wait for a worker."""
        name = self._connection.topics.redo
        try:
            async with self._connection.admin() as admin:
                self._copying = is_embedded(await admin.describe_cluster())
                if self._copying and name not in await admin.list_topics():
                    await create_topic(self._connection, admin, name, 1, _REDO_CONFIG, copies=1)
        except KafkaError as error:
            where = self._connection.address
            raise Unreachable(f"Kafka at {where} stopped answering: {error!r}") from error

    def send(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None:
        if self._copying:
            # Deadlines count from a record's time, so one that is restored must have the same.
            timestamp_ms = timestamp_ms or int(time.time() * 1000)
            headers = (*headers, (WRITE_ID, b"%b%x" % (self._name, next(self._numbers))))
            destination = _DESTINATION, b"1 %b %d %d" % (topic.encode(), partition, timestamp_ms)
            redo = self._connection.topics.redo
            self._outbox.send(redo, 0, key, value, headers=(*headers, destination))
        self._outbox.send(topic, partition, key, value, timestamp_ms, headers)


class Copy(NamedTuple):
    id: bytes
    topic: str
    original: Record


def read_copy(record: Record) -> Copy | None:
    """None for a record that `DurableWrites` did not write."""
    match header(record, WRITE_ID), (header(record, _DESTINATION) or b"").split():
        case bytes(write_id), [b"1", topic, partition, timestamp]:
            original = Made(
                partition=int(partition),
                offset=-1,
                timestamp=int(timestamp),
                key=record.key,
                value=record.value,
                headers=[pair for pair in record.headers if pair[0] != _DESTINATION],
            )
            return Copy(id=write_id, topic=topic.decode(), original=original)
        case _:
            return None
