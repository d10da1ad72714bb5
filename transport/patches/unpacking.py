"""From a partition's fetched bytes to records, so that none can stop or swell its reader.

Kafka takes any bytes as a header's name, but aiokafka cannot read past one that is not UTF-8. And
it would inflate a whole fetch at once, in one turn of the event loop, however large that turns out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from aiokafka.errors import CorruptRecordException
from aiokafka.record import control_record, default_records, memory_records

from ...schemas.events.records import Made, Record
from . import batches

_control_record: Any = control_record
_default_records: Any = default_records
_memory_records: Any = memory_records
# More at once would keep timers and replies waiting while they are handled.
_STEP_BYTES, _STEP_RECORDS = 2**20, 5000


class Step(NamedTuple):
    records: list[Record]
    next_offset: int  # Compaction and transactions leave gaps, so no record need be just before it.
    size: int  # The bytes that it took to read.
    is_last: bool


def next_offset_in(data: bytes, start: int) -> int:
    """Where to fetch from after these bytes, which were fetched from `start`."""
    for at, _ in batches.spans(data):
        start = max(start, batches.next_offset_of(data, at))
    return start


def unpack(
    data: bytes, *, partition: int, start: int, aborted: list[tuple[int, int]]
) -> Iterator[Step]:
    """The records from `start` on, a megabyte or so at a time. Raises KafkaError.

    `aborted` has the producer and first offset of each transaction that is to be left out.
    """
    records: list[Record] = []
    size = 0
    for at, end in batches.spans(data):
        batch = data[at:end]
        parsed = _memory_records.MemoryRecords(batch).next_batch()
        if not parsed.validate_crc():
            raise CorruptRecordException(f"A batch of partition {partition} is damaged")
        if not _is_left_out(parsed, aborted):
            for piece in batches.plain_batches(batch) if batches.codec_of(batch) else (batch,):
                if size >= _STEP_BYTES:
                    yield Step(records=records, next_offset=start, size=size, is_last=False)
                    records, size = [], 0
                if isinstance(piece, int):
                    size += piece
                    continue
                records += _records_in(piece, partition=partition, start=start)
                start = max(start, records[-1].offset + 1) if records else start
                size += len(piece)
                while len(records) > _STEP_RECORDS:
                    some, records = records[:_STEP_RECORDS], records[_STEP_RECORDS:]
                    yield Step(some, next_offset=records[0].offset, size=size, is_last=False)
                    size = 0
        start = max(start, parsed.next_offset)
    yield Step(records=records, next_offset=start, size=size, is_last=True)


def _is_left_out(batch: Any, aborted: list[tuple[int, int]]) -> bool:
    """Whether it is a marker or was aborted. A marker takes its transaction off the list."""
    if not aborted:
        return batch.is_control_batch
    own = [
        each for each in aborted if each[0] == batch.producer_id and each[1] <= batch.base_offset
    ]
    if not batch.is_control_batch:
        return bool(own) and batch.is_transactional
    # Compaction may have left the marker's batch empty.
    keys = [_control_record.ControlRecord.parse(marker.key) for marker in batch]
    for transaction in own if _control_record.ABORT_MARKER in keys else ():
        aborted.remove(transaction)
    return True


def _records_in(batch: bytes, *, partition: int, start: int) -> list[Record]:
    parsed: list[Any]
    try:
        parsed = list(_memory_records.MemoryRecords(batch).next_batch())
    except UnicodeDecodeError:
        parsed = list(cast(Any, _LenientBatch(batch)))
    return [
        Made(partition, each.offset, each.timestamp, each.key, each.value, each.headers)
        for each in parsed
        if each.offset >= start
    ]


class _Bytes(bytearray):
    """Its slices decode even if they are not UTF-8."""

    def __getitem__(self, at: Any) -> Any:
        found = cast(Any, super()).__getitem__(at)
        return _Bytes(found) if isinstance(at, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _LenientBatch(_default_records._DefaultRecordBatchPy):
    _buffer: Any

    def __iter__(self) -> Any:
        self._buffer = _Bytes(self._buffer)
        return self
