"""The text of a stream so far, kept small while it grows."""

from __future__ import annotations

import zlib

_BLOCK_BYTES = 2**15


class Transcript:
    """Each event repeats its envelope around a token or two, so a stream compresses very well.

    Blocks are compressed one by one: an open compressor would be larger than most streams.
    """

    __slots__ = ("_blocks", "_latest", "_length", "size")

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._latest = bytearray()
        self._length = 0
        self.size = 0  # In memory.

    def __len__(self) -> int:
        return self._length

    def add(self, data: bytes) -> None:
        self._latest += data
        self._length += len(data)
        self.size += len(data)
        if len(self._latest) >= _BLOCK_BYTES:
            block = zlib.compress(self._latest, level=1)
            self._blocks.append(block)
            self.size += len(block) - len(self._latest)
            self._latest = bytearray()

    def read(self, ending: bytes = b"") -> bytes:
        return b"".join([*map(zlib.decompress, self._blocks), self._latest, ending])
