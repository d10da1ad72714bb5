"""Kafka's record batches as bytes: reading them, and cutting a compressed one into plain ones."""

from __future__ import annotations

import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.record import memory_records, util

from ...schemas.events import wire
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.events.skimming import MAX_OPTIONS_BYTES, sender_fields
from ...schemas.planning.planner import CUT_SHORT
from .inflating import inflate, inflate_if_small

_memory_records: Any = memory_records
_util: Any = util
# Where the fields of a batch's header are.
LENGTH_AT, CRC_AT, ATTRIBUTES_AT, RECORDS_AT = 8, 17, 21, 61
_MAGIC_AT, _LAST_DELTA_AT, _COUNT_AT = 16, 23, 57
_START = struct.Struct(">qi")  # The first offset, and the length of the rest.
_INTEGER = struct.Struct(">i")
checksum: Callable[[bytes], int] = _util.calc_crc32c
_CODEC_BITS = 0x07
_PLAIN_BYTES = 2**19
_MAX_RECORD_BYTES = MAX_BODY_BYTES + MAX_OPTIONS_BYTES
_HEAD_BYTES = 2**20


def spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each whole batch of a fetch begins and ends. A fetch may end in part of one."""
    start = 0
    while (head := start + _START.size) <= len(data):
        if (end := head + _START.unpack_from(data, start)[1]) > len(data):
            return
        yield start, end
        start = end


def next_offset_of(data: bytes, at: int) -> int:
    """The offset after the batch that begins there. Before Kafka 0.11, it gave its last offset."""
    is_new = data[at + _MAGIC_AT] >= 2
    last_delta = _INTEGER.unpack_from(data, at + _LAST_DELTA_AT)[0] if is_new else 0
    return _START.unpack_from(data, at)[0] + last_delta + 1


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
    return batch[ATTRIBUTES_AT + 1] & _CODEC_BITS if batch[_MAGIC_AT] == 2 else 0


def plain_batches(batch: bytes) -> Iterator[bytes | int]:
    """The same records, with a stand-in for each that is too large.

    The numbers between them are bytes of other work. The reader may pause at any of them.
    """
    codec, packed = codec_of(batch), batch[RECORDS_AT:]
    count = _INTEGER.unpack_from(batch, _COUNT_AT)[0]
    if (whole := inflate_if_small(codec, packed)) is not None:
        yield _plain(batch, [whole], count=count)
        return
    source = _Source(inflate(codec, packed))
    records: list[bytes] = []
    size = 0
    for left in reversed(range(count)):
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
            yield _plain(batch, records, count=len(records))
            size = 0
        del record  # It may be large, and this generator may wait for long.
    yield _plain(batch, records, count=len(records))


def _plain(original: bytes, records: list[bytes], *, count: int) -> bytes:
    """A batch with the original's header, and so a wrong checksum. This empties `records`."""
    head = bytearray(original[:RECORDS_AT])
    head[ATTRIBUTES_AT + 1] &= ~_CODEC_BITS
    _INTEGER.pack_into(head, LENGTH_AT, RECORDS_AT - _START.size + sum(map(len, records)))
    _INTEGER.pack_into(head, _COUNT_AT, count)
    batch = b"".join([head, *records])
    records.clear()
    return batch


def _stand_in(head: bytes) -> bytes:
    """A record at the same offset, whose event the planner refuses as too large."""
    start = bytearray(head[:32])
    _, attributes_at = _util.decode_varint(start, 0)
    _, offset_at = _util.decode_varint(start, attributes_at + 1)  # After the timestamp.
    _, key_at = _util.decode_varint(start, offset_at)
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
