"""Cutting a byte stream into server-sent events, without changing a byte of them."""

from __future__ import annotations

import codecs
import re

_END = re.compile(rb"\n\r?\n|\r\r\n?")


class Splitter:
    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes, each with its blank line."""
        if not self.rest and (first := _END.search(chunk)) and first.end() == len(chunk):
            return [chunk]  # As nearly every chunk is.
        # Searching only the new bytes keeps an event of many megabytes linear.
        searched = max(0, len(self.rest) - 3)
        self.rest += chunk
        ends = [found.end() for found in _END.finditer(self.rest, searched)]
        events = [bytes(self.rest[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self.rest[: ends[-1] if ends else 0]
        return events


class Array:
    """Events as the items of one JSON array that grows: Gemini's stream without `alt=sse`."""

    END = b"]"

    def __init__(self) -> None:
        self._splitter, self._separator = Splitter(), b"["

    def feed(self, chunk: bytes) -> bytes:
        pieces: list[bytes] = []
        for data in filter(None, map(data_of, self._splitter.feed(chunk))):
            pieces += self._separator, data
            self._separator = b",\r\n"
        return b"".join(pieces)


def data_of(event: bytes) -> bytes:
    """An event's payload. Gemini sends an error as bare JSON, so that counts as one too."""
    line, _, rest = event.partition(b"\n")
    if rest == b"\n" and line.startswith(b"data:") and b"\r" not in line:
        return line[5:].strip()  # As nearly every event is.
    event = event.removeprefix(codecs.BOM_UTF8)
    if event.lstrip().startswith((b"{", b"[")):
        return event.strip()
    lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines)
