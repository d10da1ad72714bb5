"""Kafka's record batches as bytes: reading them, and cutting a compressed one into plain ones."""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record import memory_records, util

from ...schemas.events import wire
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.events.skimming import MAX_OPTIONS_BYTES, sender_fields
from ...schemas.planning.planner import CUT_SHORT
from .inflating import inflate

_memory_records: Any = memory_records
_util: Any = util
# Where the fields of a batch's header are.
_LENGTH, _MAGIC, _CRC, _ATTRIBUTES, _LAST_DELTA, _COUNT, _RECORDS = 8, 16, 17, 21, 23, 57, 61
_CODEC_BITS = 0x07
_PLAIN_BYTES = 2**19
_MAX_RECORD_BYTES = MAX_BODY_BYTES + MAX_OPTIONS_BYTES
_HEAD_BYTES = 2**20


def each_batch(data: bytes) -> Iterator[bytes]:
    """The whole batches of a fetch, which may end in part of one."""
    start = 0
    while (head := start + _LENGTH + 4) <= len(data):
        if (end := head + int.from_bytes(data[head - 4 : head])) > len(data):
            return
        yield data[start:end]
        start = end


def stored_batches(segment: bytes) -> Iterator[Any]:
    """A log segment holds batches just as a fetch does. A write that was cut short ends it."""
    batches = _memory_records.MemoryRecords(segment)
    with suppress(CorruptRecordException):
        while batches.has_next():
            batch = batches.next_batch()
            if not batch.validate_crc():
                return
            yield batch


def codec_of(batch: bytes) -> int:
    return batch[_ATTRIBUTES + 1] & _CODEC_BITS if batch[_MAGIC] == 2 else 0


def is_intact(batch: bytes) -> bool:
    return _util.calc_crc32c(batch[_ATTRIBUTES:]) == int.from_bytes(batch[_CRC:_ATTRIBUTES])


def plain_batches(batch: bytes) -> Iterator[bytes | int]:
    """The same records, with a stand-in for each that is too large.

    The numbers between them are bytes of other work. The reader may pause at any of them.
    """
    source = _Source(inflate(codec_of(batch), batch[_RECORDS:]))
    records: list[bytes] = []
    size = 0
    for left in reversed(range(int.from_bytes(batch[_COUNT:_RECORDS]))):
        start = source.peek(5)
        length, length_bytes = _util.decode_varint(bytearray(start), 0)
        if length > _MAX_RECORD_BYTES:
            record = _stand_in(source.peek(_HEAD_BYTES))
            if left:
                yield from source.skip(length_bytes + length)
        else:
            if length > _PLAIN_BYTES:
                yield length
            record = source.read(length_bytes + length)
        records.append(record)
        size += len(record)
        if left and size >= _PLAIN_BYTES:
            yield _plain(batch, records, last_delta=_fields_of(record)[0])
            size = 0
        del record  # It may be large, and this generator may wait for long.
    # Compaction may have removed the last record, so only the header knows where the batch ends.
    yield _plain(batch, records, last_delta=int.from_bytes(batch[_LAST_DELTA : _LAST_DELTA + 4]))


def _plain(original: bytes, records: list[bytes], *, last_delta: int) -> bytes:
    """A batch with the original's header. This empties `records`."""
    head = bytearray(original[:_RECORDS])
    head[_ATTRIBUTES + 1] &= ~_CODEC_BITS
    struct.pack_into(">i", head, _LENGTH, _RECORDS - _LENGTH - 4 + sum(map(len, records)))
    struct.pack_into(">i", head, _LAST_DELTA, last_delta)
    struct.pack_into(">i", head, _COUNT, len(records))
    checked = b"".join([head[_ATTRIBUTES:], *records])
    records.clear()
    struct.pack_into(">I", head, _CRC, _util.calc_crc32c(checked))
    return bytes(head[:_ATTRIBUTES]) + checked


def _fields_of(record: bytes) -> tuple[int, int, int]:
    """A record's offset within its batch, where its attributes are, and where its key is."""
    head = bytearray(record[:32])
    _, attributes_at = _util.decode_varint(head, 0)
    _, at = _util.decode_varint(head, attributes_at + 1)  # The timestamp.
    offset_delta, key_at = _util.decode_varint(head, at)
    return offset_delta, attributes_at, key_at


def _stand_in(head: bytes) -> bytes:
    """A record at the same offset, whose event the planner refuses as too large."""
    _, attributes_at, key_at = _fields_of(head)
    key_bytes, at = _util.decode_varint(bytearray(head[key_at : key_at + 5]), 0)
    value = head[key_at + at + max(0, key_bytes) :]
    if len(value) > 5:
        value = value[_util.decode_varint(bytearray(value[:5]), 0)[1] :]
    # Without an id and a caller, the event would be refused for that and not for its size.
    event = wire.encode(
        {"id": "unknown", "caller": "unknown", **sender_fields(value), CUT_SHORT: True}
    )
    no_key, no_headers = _varint(-1), _varint(0)
    fields = head[attributes_at:key_at] + no_key + _varint(len(event)) + event + no_headers
    return _varint(len(fields)) + fields


def _varint(number: int) -> bytes:
    encoded = bytearray()
    _util.encode_varint(number, encoded.append)
    return bytes(encoded)


class _Source:
    """The inflated bytes, of which only those that are asked for are held."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._held = bytearray()

    def peek(self, size: int) -> bytes:
        while len(self._held) < size and (piece := next(self._pieces, None)) is not None:
            self._held += piece
        return bytes(memoryview(self._held)[:size])

    def read(self, size: int) -> bytes:
        if len(found := self.peek(size)) != size:
            raise CorruptRecordException("A compressed batch ends inside a record")
        del self._held[:size]
        return found

    def skip(self, size: int) -> Generator[int]:
        while size:
            step = len(self.read(min(size, _PLAIN_BYTES)))
            size -= step
            yield step
