"""The Faust table that holds the journal's rows, and its changelog."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ....transport.connection import Connection, despite_outages
from ....transport.outbox import Outbox
from ....transport.reader import Reader

_OffsetQuery = Callable[[Reader, str, list[int]], Awaitable[dict[int, int]]]


class JournalTable:
    """One table holds the rows of every partition, so each key begins with its partition."""

    _table: Any

    def __init__(self, connection: Connection, outbox: Outbox) -> None:
        self._connection = connection
        self._outbox = outbox
        self._topic = connection.topics.journal

    def declare(self, app: Any) -> None:
        """Add the table to an app that has not started."""
        changelog = app.topic(
            self._topic, key_serializer="raw", value_serializer="raw", acks=False, allow_empty=True
        )
        self._table = app.Table(
            "flights",
            changelog_topic=changelog,
            partitions=self._connection.settings.partitions,
            key_type=bytes,
            value_type=bytes,
        )

    def rows(self, partition: int) -> dict[bytes, bytes]:
        prefix = b"%d/" % partition
        rows: dict[bytes, bytes] = self._table.data.data
        return {
            key.removeprefix(prefix): row for key, row in rows.items() if key.startswith(prefix)
        }

    def write(self, partition: int, key: bytes, value: bytes | None) -> None:
        key = b"%d/%b" % (partition, key)
        self._apply(partition, key, value)
        # Through our own outbox: Faust's producer may reorder, and only logs a failed write.
        self._outbox.send(self._topic, partition, key, value)

    async def reload(self, ends: Mapping[int, int]) -> None:
        """Replace these partitions' rows with what the changelog holds before these offsets."""
        for key, partition in list(self._table.data._key_partition.items()):
            if partition in ends:
                self._apply(partition, key, None)
        async with Reader(self._connection) as reader:
            async for run in reader.scan(self._topic, starts=dict.fromkeys(ends, 0), ends=ends):
                for record in run:
                    self._apply(record.partition, record.key or b"", record.value)

    async def offsets(self, query: _OffsetQuery, places: Sequence[Any]) -> dict[Any, int]:
        """The changelog's `Reader.beginnings` or `Reader.ends`, by topic partition."""

        async def ask_once() -> dict[Any, int]:
            async with Reader(self._connection) as reader:
                found = await query(reader, self._topic, [place.partition for place in places])
            return {place: found[place.partition] for place in places}

        await self._outbox.flush()  # Some of the rows may be our own.
        return await despite_outages(ask_once) if places else {}

    def _apply(self, partition: int, key: bytes, value: bytes | None) -> None:
        store = self._table.data
        if value is None:
            store.data.pop(key, None)
            store._key_partition.pop(key, None)
        else:
            store.data[key] = value
            store._key_partition[key] = partition  # So that Faust drops it with the partition.
