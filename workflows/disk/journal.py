"""The table's rows, read from the journal with no worker."""

from __future__ import annotations

from typing import NamedTuple

from ...schemas.events.records import Record
from ...streams.core.state.rows import RowData, read_row
from ...transport.reader import Reader
from ...transport.scanning import records_of


class LiveRow(NamedTuple):
    partition: int
    offset: int
    key: bytes
    data: RowData


async def live_rows(reader: Reader, topic: str) -> list[LiveRow]:
    """The latest of each key that has not been deleted. Raises SetupError."""
    latest: dict[tuple[int, bytes | None], Record] = {}
    async for record in records_of(reader, topic):
        if record.value:
            latest[record.partition, record.key] = record
        else:
            latest.pop((record.partition, record.key), None)
    return [
        LiveRow(each.partition, each.offset, each.key or b"", read_row(each.value or b""))
        for each in latest.values()
    ]
