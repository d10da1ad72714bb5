"""Where the bytes of long answers wait for their readers.

An answer's size is not known until it arrives, and by then it is paid for. So one that does not
fit in memory goes to a temporary file: nothing is dropped, and no reader waits for another.
"""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any
from weakref import WeakValueDictionary

import msgspec

from ..schemas.events.wire import NO_BODY, WireReply

# The most that one reader holds of an answer at a time.
SLICE_BYTES = 2**15
_NOT_WORTH_A_FILE_BYTES = 2**14
_COPY_BYTES = 2**20


class Spools:
    """One process's spools, and the memory that they share."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.max_bytes = max_bytes
        self.bounded = max_bytes < math.inf
        self.used = 0
        self._by_attempt: WeakValueDictionary[str, Spool] = WeakValueDictionary()

    def for_attempt(self, attempt: str | None) -> Spool:
        """The spool of others who may have the same answer. Write to it with `Spool.holding`."""
        if not attempt:
            return Spool(self)
        if (spool := self._by_attempt.get(attempt)) is None:
            spool = self._by_attempt[attempt] = Spool(self)
        return spool

    def stow(self, reply: WireReply) -> WireReply:
        """The reply, with its content in a spool if it is long and there is room."""
        if len(reply.text or reply.body) <= 2 * SLICE_BYTES:
            return reply
        content = reply.content
        try:
            spool = self.for_attempt(reply.attempt).holding(0, content)
        except OSError:
            return reply
        return spooled(reply, spool, size=len(content), is_text=reply.text is not None)


class Spool:
    """Bytes that only grow. They are freed when nothing refers to the spool any more."""

    __slots__ = ("__weakref__", "_file", "_memory", "_spools", "size")

    def __init__(self, spools: Spools) -> None:
        self._spools = spools
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self.size = 0

    def __del__(self) -> None:
        self._spools.used -= len(self._memory)
        if self._file:
            self._file.close()

    def append(self, data: bytes) -> None:
        """Raises OSError if there is room neither in memory nor on disk."""
        spools = self._spools
        fits = spools.used + len(data) <= spools.max_bytes
        if not fits and not self._file and self.size + len(data) > _NOT_WORTH_A_FILE_BYTES:
            self._move_to_disk()
        if self._file:
            _write(self._file, self.size, data)
        else:
            self._memory += data
            spools.used += len(data)
        self.size += len(data)

    def holding(self, at: int, data: bytes) -> Spool:
        """A spool with this one's first `at` bytes and then `data`: this one, unless it differs.

        Bytes are compared, not trusted to be equal, so sharing can never cross two answers.
        """
        known = min(self.size - at, len(data))
        spool = self
        if known and not data.startswith(self.read(at, known)):
            spool, known = Spool(self._spools), 0
            for start in range(0, at, _COPY_BYTES):
                spool.append(self.read(start, min(_COPY_BYTES, at - start)))
        if known < len(data):
            spool.append(data[known:])
        return spool

    def read(self, at: int, size: int) -> bytes:
        if self._file:
            return os.pread(self._file.fileno(), size, at)
        return bytes(memoryview(self._memory)[at : at + size])

    def _move_to_disk(self) -> None:
        # It has no name, so no other user can open it, and a crash leaves nothing behind.
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (It lasts as long as the spool.)
        _write(file, 0, self._memory)
        self._spools.used -= len(self._memory)
        self._file, self._memory = file, bytearray()


def _write(file: IO[bytes], at: int, data: bytes | bytearray) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file.fileno(), memoryview(data)[done:], at + done)


class SpooledReply(WireReply, kw_only=True):
    """A whole reply whose content is in a spool. `text` is empty for text, and None for JSON."""

    spool: Spool
    start: int
    size: int

    @property
    def content(self) -> bytes:
        return self.spool.read(self.start, self.size)

    def slices(self) -> Iterator[bytes]:
        for at in range(0, self.size, SLICE_BYTES):
            yield self.spool.read(self.start + at, min(SLICE_BYTES, self.size - at))


def spooled(
    reply: WireReply, spool: Spool, *, size: int, start: int = 0, is_text: bool = False
) -> SpooledReply:
    fields: dict[str, Any] = msgspec.structs.asdict(reply)
    fields.update(spool=spool, start=start, size=size, at=0, body=NO_BODY, text="")
    if not is_text:
        fields.update(text=None, content_type=None)
    return SpooledReply(**fields)


def in_memory(reply: WireReply) -> WireReply:
    """A plain reply, with its `body` or `text` filled in."""
    if not isinstance(reply, SpooledReply):
        return reply
    plain = WireReply(**{name: getattr(reply, name) for name in WireReply.__struct_fields__})
    if reply.text is None:
        plain.body = msgspec.Raw(reply.content)
    else:
        plain.text = reply.content.decode()
    return plain
