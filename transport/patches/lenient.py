"""Patches to aiokafka, so that no record that Kafka accepts can stop or swell its reader.

Kafka takes any bytes as a header's name, but aiokafka cannot read past one that is not UTF-8. And
it inflates a whole fetch at once, in one turn of the event loop, however large that turns out.

The patches are installed for the whole process, but change what is read only for consumers that
start within `applied()`. A program that uses Carpool may have consumers of its own.
"""

from __future__ import annotations

import asyncio
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from aiokafka.consumer import fetcher
from aiokafka.record import default_records, memory_records

from . import batches

_fetcher: Any = fetcher
_default_records: Any = default_records
_memory_records: Any = memory_records
_unpack_records = _fetcher.PartitionRecords._unpack_records
_getall = _fetcher.FetchResult.getall
_fetched_records = _fetcher.Fetcher.fetched_records
_create_fetch_waiter = _fetcher.Fetcher._create_fetch_waiter

# What all readers together may inflate before the event loop gets a turn.
_TURN_BYTES = 4 * 2**20
# A fetch may always inflate this much, so that a huge one does not hold up the other partitions.
_OWN_BYTES = 2**20

# A consumer's fetching tasks inherit this from the task that starts it.
_is_ours = ContextVar("is_ours", default=False)


class _Turn:
    """What may still be inflated in this turn of the event loop."""

    left = _TURN_BYTES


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


class _Fetched:
    """One partition's batches from one fetch. Compressed ones come out as several plain ones."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._steps = _steps_of(data)
        self._next: Any = None
        self._current = b""
        self._inflated = 0
        self.position: int | None = None  # The offset that is wanted next, once reading begins.
        self.paused = False  # There is more, but not in this turn.

    def size_in_bytes(self) -> int:
        return len(self._data)

    def has_next(self) -> bool:
        if self.position is None:  # aiokafka only asks whether the fetch is worth keeping.
            return _memory_records.MemoryRecords(self._data).has_next()
        return self._next is not None or self._advance(self.position)

    def next_batch(self) -> Any:
        batch, self._next = self._next, None
        return batch

    def reread_leniently(self) -> None:
        self._next = _LenientBatch(self._current)

    def _advance(self, position: int) -> bool:
        self._current = b""
        while self._inflated <= _OWN_BYTES or _Turn.left > 0:
            if (step := next(self._steps, None)) is None:
                return False
            plain, inflated = step
            self._inflated += inflated
            _Turn.left -= inflated
            if plain:
                batch = _memory_records.MemoryRecords(plain).next_batch()
                # An earlier piece of a batch would set aiokafka's position back.
                if not inflated or batch.next_offset > position:
                    self._current, self._next = plain, batch
                    return True
        self.paused = True
        return False


def _steps_of(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Each step's plain batch, if it gave one, and how many bytes it inflated."""
    for batch in batches.each_batch(data):
        # aiokafka reports a damaged batch before it would inflate it.
        if not batches.codec_of(batch) or not batches.is_intact(batch):
            yield batch, 0
            continue
        for step in batches.plain_batches(batch):
            yield (b"", step) if isinstance(step, int) else (step, len(step))


def _records_of(data: bytes) -> Any:
    return _Fetched(data) if _is_ours.get() else _memory_records.MemoryRecords(data)


def _start_reading(self: Any) -> Any:
    if isinstance(self._records, _Fetched):
        self._records.position = self.next_fetch_offset
    return _unpack_records(self)


def _next_record(self: Any) -> Any:
    try:
        return next(self._records_iterator)
    except UnicodeDecodeError:
        if not isinstance(self._records, _Fetched):
            raise
        self._records.reread_leniently()
        self._records_iterator = self._unpack_records()
        return next(self._records_iterator)
    except StopIteration:
        self._records_iterator = None
        raise


def _getall_in_turns(self: Any, max_records: int | None = None) -> list[Any]:
    records = self._partition_records
    found = _getall(self, max_records)
    if records and getattr(records._records, "paused", False):  # aiokafka took it for the end.
        records._records.paused = False
        records._records_iterator = records._unpack_records()
        self._partition_records = records
    return found


async def _fetched_records_in_turns(self: Any, *args: Any, **options: Any) -> Any:
    if _Turn.left <= 0:
        await asyncio.sleep(0)
        _Turn.left = _TURN_BYTES
    return await _fetched_records(self, *args, **options)


def _wait_unless_paused(self: Any) -> Any:
    """With no records to give, aiokafka waits for the next fetch. A paused one has more now."""
    waiter = _create_fetch_waiter(self)
    if _Turn.left <= 0:
        _Turn.left = _TURN_BYTES
        asyncio.get_running_loop().call_soon(self._notify, waiter)
    return waiter


@contextmanager
def applied() -> Generator[None]:
    """Consumers that start within this block read leniently for as long as they live."""
    install()
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def install() -> None:
    """Replace aiokafka's functions. Doing so again changes nothing."""
    _fetcher.MemoryRecords = _records_of
    _fetcher.PartitionRecords._unpack_records = _start_reading
    _fetcher.PartitionRecords.__next__ = _next_record
    _fetcher.FetchResult.getall = _getall_in_turns
    _fetcher.Fetcher.fetched_records = _fetched_records_in_turns
    _fetcher.Fetcher._create_fetch_waiter = _wait_unless_paused
