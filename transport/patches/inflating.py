"""Decompressing a Kafka batch a piece at a time, since one megabyte may hold many gigabytes."""

from __future__ import annotations

import gzip
import io
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import cramjam
import zstandard
from aiokafka.errors import UnsupportedCodecError

_cramjam: Any = cramjam
_PIECE_BYTES, _SMALL_BYTES = 2**18, 2**20
_XERIAL_MAGIC, _XERIAL_HEAD_BYTES = b"\x82SNAPPY\0", 16
_LZ4_BLOCK_CHECKSUM, _LZ4_CONTENT_SIZE, _LZ4_DICTIONARY = 0x10, 0x08, 0x01
_LZ4_STORED = 1 << 31


class _Zstd(threading.local):
    """Making these takes longer than using them, and threads cannot share them."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


zstd = _Zstd()


def inflate_if_small(codec: int, data: bytes) -> bytes | None:
    """All of it, if it is one frame of a modest size, as Carpool's own are."""
    with suppress(zstandard.ZstdError, zlib.error):
        if codec == 4 and 0 < zstandard.frame_content_size(data) <= _SMALL_BYTES:
            return zstd.decompress(data, allow_extra_data=False)
        if codec == 1:
            whole = (inflater := zlib.decompressobj(wbits=31)).decompress(data, _SMALL_BYTES)
            return whole if inflater.eof and not inflater.unused_data else None
    return None


def inflate(codec: int, data: bytes) -> Iterator[bytes]:
    """`codec` is Kafka's number for it."""
    match codec:
        case 1:
            return iter(partial(gzip.GzipFile(fileobj=io.BytesIO(data)).read, _PIECE_BYTES), b"")
        case 2:
            return _snappy(data)
        case 3:
            return _lz4(data)
        case 4:
            return _zstd(data)
        case _:
            raise UnsupportedCodecError(f"Unknown compression codec {codec}")


def _zstd(data: bytes) -> Iterator[bytes]:
    """aiokafka's library for it can only inflate everything at once."""
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    return iter(partial(reader.read, _PIECE_BYTES), b"")


def _snappy(data: bytes) -> Iterator[bytes]:
    """One block, or Java's series of them. The format lets a block grow 21 times at most."""
    if not data.startswith(_XERIAL_MAGIC):
        yield bytes(_cramjam.snappy.decompress_raw(data))
        return
    source = io.BytesIO(data)
    source.seek(_XERIAL_HEAD_BYTES)
    while size := int.from_bytes(source.read(4)):
        yield bytes(_cramjam.snappy.decompress_raw(source.read(size)))


def _lz4(data: bytes) -> Iterator[bytes]:
    """Kafka takes only frames whose blocks are independent. Each holds 4 MiB at most."""
    flags = data[4]
    head_bytes = 7 + 8 * bool(flags & _LZ4_CONTENT_SIZE) + 4 * bool(flags & _LZ4_DICTIONARY)
    block = bytearray(1 << (8 + 2 * (data[5] >> 4 & 7)))
    source = io.BytesIO(data)
    source.seek(head_bytes)
    while size := int.from_bytes(source.read(4), "little"):
        if size & _LZ4_STORED:
            yield source.read(size - _LZ4_STORED)
        else:
            length = _cramjam.lz4.decompress_block_into(source.read(size), block, len(block))
            yield bytes(memoryview(block)[:length])
        if flags & _LZ4_BLOCK_CHECKSUM:
            source.read(4)
