"""Compressing a record batch, where that saves enough to be worth the time."""

from __future__ import annotations

import struct
import zlib
from enum import IntEnum

from .batches import ATTRIBUTES_AT, CRC_AT, LENGTH_AT, RECORDS_AT, checksum
from .inflating import zstd

# One short request or answer shrinks too little to repay its writer, broker and reader.
_SMALLEST_BYTES = 1280
# Vectors, images and sound shrink too little. A sample finds that out for less.
_SAMPLED_BYTES, _SAMPLE_BYTES = 2**15, 2**12
_WORTH_IT = 0.7


class Codec(IntEnum):
    """Kafka's numbers for them."""

    NONE = 0
    GZIP = 1  # Every Kafka client reads it.
    ZSTD = 4  # Quicker and smaller, but many clients need an add-on for it.


def pack(batch: bytes, codec: Codec) -> bytes:
    if not codec or len(batch) < _SMALLEST_BYTES:
        return batch
    records = memoryview(batch)[RECORDS_AT:]
    if len(records) > _SAMPLED_BYTES:
        sample = records[len(records) // 2 :][:_SAMPLE_BYTES]
        if len(zstd.compress(sample)) > _WORTH_IT * len(sample):
            return batch
    if codec is Codec.ZSTD:
        packed = zstd.compress(records)
    else:
        # A small window and tables, since making the usual ones takes longer than most batches do.
        packer = zlib.compressobj(level=1, wbits=16 + 12, memLevel=5)
        packed = packer.compress(records) + packer.flush()
    if len(packed) >= len(records):
        return batch
    checked = b"".join([codec.to_bytes(2), batch[ATTRIBUTES_AT + 2 : RECORDS_AT], packed])
    head = bytearray(batch[:ATTRIBUTES_AT])
    struct.pack_into(">i", head, LENGTH_AT, len(head) + len(checked) - LENGTH_AT - 4)
    struct.pack_into(">I", head, CRC_AT, checksum(checked))
    return bytes(head) + checked
