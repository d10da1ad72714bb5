"""Kafka takes any bytes as a header's name, but aiokafka cannot read past one that is not UTF-8.

One such record would stop its partition for good, so the rest of its fetch is read again here.
"""

from __future__ import annotations

from collections import deque
from typing import Any, cast

from aiokafka.consumer import fetcher
from aiokafka.record import default_records, memory_records

_fetcher: Any = fetcher
_default_records: Any = default_records
_memory_records: Any = memory_records
_BATCH_HEAD_BYTES = 12  # Its offset and its length.


class _Bytes(bytearray):
    def __getitem__(self, at: Any) -> Any:
        found = cast(Any, super()).__getitem__(at)
        return _Bytes(found) if isinstance(at, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _Batch(_default_records._DefaultRecordBatchPy):
    _buffer: Any

    def __iter__(self) -> Any:
        self._maybe_uncompress()
        self._buffer = _Bytes(self._buffer)
        return self


class _Fetched:
    def __init__(self, data: bytes) -> None:
        self._data, fast = data, _memory_records.MemoryRecords(data)
        self.has_next, self.next_batch = fast.has_next, fast.next_batch
        self.size_in_bytes = fast.size_in_bytes

    def reread_from(self, offset: int) -> None:
        data, start, batches = self._data, 0, deque[Any]()
        while (head := start + _BATCH_HEAD_BYTES) <= len(data):
            if (end := head + int.from_bytes(data[head - 4 : head])) > len(data):
                break
            if (batch := _Batch(data[start:end])).next_offset > offset:
                batches.append(batch)
            start = end
        self.has_next, self.next_batch = batches.__len__, batches.popleft


def _next(self: Any) -> Any:
    try:
        return next(self._records_iterator)
    except UnicodeDecodeError:
        self._records.reread_from(self.next_fetch_offset)
        self._records_iterator = self._unpack_records()
        return next(self._records_iterator)
    except StopIteration:
        self._records_iterator = None
        raise


def install() -> None:
    _fetcher.MemoryRecords = _Fetched
    _fetcher.PartitionRecords.__next__ = _next
