"""Reading an embeddings answer piece by piece.

As JSON numbers, a full batch is over 100 MB of text, and parsing it at once would take twice that
again and stop the event loop for a second. So each vector is packed as soon as it has arrived.
"""

from __future__ import annotations

import re

import msgspec

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.embedding import pack
from ...schemas.dialects.values import descend, obj

_STRING_OR_ARRAY = re.compile(rb'["\[]')
_FIRST_ITEM = re.compile(rb"\S")
_NUMBER_STARTS = b"-0123456789"
_MARK = "carpool-packed"
# Shorter arrays are not worth setting aside, and longer ones are no vectors.
_MIN_ARRAY_BYTES = 256
_MAX_ARRAY_BYTES = 4 * 2**20
_read_numbers = msgspec.json.Decoder(list[float]).decode


class VectorReader:
    """`feed` it every chunk of one answer, and then call `parse`."""

    def __init__(self) -> None:
        self.text = bytearray()  # The answer so far, with a mark in place of each packed vector.
        self._scanned = 0  # Never inside a string.
        self._vectors: list[bytes] = []
        self._packed_bytes = 0

    @property
    def size(self) -> int:
        return len(self.text) + self._packed_bytes

    def feed(self, chunk: bytes) -> None:
        self.text += chunk
        while found := _STRING_OR_ARRAY.search(self.text, self._scanned):
            start = self._scanned = found.start()
            end = self._skip_string(start) if self.text[start] == ord('"') else self._pack(start)
            if end is None:
                return
            self._scanned = end
        self._scanned = len(self.text)

    def _skip_string(self, start: int) -> int | None:
        """Where to scan on from, or None if the string has not all arrived."""
        text, quote = self.text, start
        while (quote := text.find(b'"', quote + 1)) >= 0:
            backslashes = 0
            while text[quote - 1 - backslashes] == ord("\\"):
                backslashes += 1
            if backslashes % 2 == 0:
                return quote + 1
        return None

    def _pack(self, start: int) -> int | None:
        """Where to scan on from, or None if the array has not all arrived."""
        text = self.text
        first = _FIRST_ITEM.search(text, start + 1)
        if first is None:
            return None
        if text[first.start()] not in _NUMBER_STARTS:
            return start + 1
        end = text.find(b"]", start, start + _MAX_ARRAY_BYTES) + 1
        if not end and len(text) - start < _MAX_ARRAY_BYTES:
            return None
        if end - start < _MIN_ARRAY_BYTES:
            return start + 1
        try:
            vector = pack(_read_numbers(text[start:end]))
        except (ValueError, OverflowError):
            return start + 1  # Whatever it is, it is judged with the rest of the answer.
        mark = b'{"%b":%d}' % (_MARK.encode(), len(self._vectors))
        text[start:end] = mark
        self._vectors.append(vector)
        self._packed_bytes += len(vector)
        return start + len(mark)

    def parse(self) -> Json:
        """The whole answer, with packed bytes for its long arrays of numbers."""
        data = obj(msgspec.json.decode(self.text))
        for node in descend(data) if self._vectors else ():
            for name, value in node.items():
                if _MARK in obj(value):
                    node[name] = self._vectors[value[_MARK]]
        return data
