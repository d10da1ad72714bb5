"""Deciding what the table's rows hold: whatever is still unfinished when a checkpoint comes.

Work that ends between two checkpoints is never written. A row gains entries only from the owner
that made it, and loses them only when they are finished or written elsewhere. So a former owner
that wakes up can bring finished work back, but cannot erase any.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from .rows import HeldEntry, RowData, write_row

_ROW_BYTES = 200_000
# A row this small is added to and rewritten freely, which keeps a trickle from making many rows.
_SMALL_BYTES = 16_000
# A large row is rewritten when half of it is finished, or else after this long.
_STALE_S = 5


# A Struct, since one is made for every request, and that is several times as quick as a dataclass.
class Member(msgspec.Struct, eq=False, kw_only=True):
    """Something that must survive a crash until it is done."""

    row: Row | None = None
    done: bool = False

    def write(self, data: RowData) -> int:
        """Add this to a row, and say about how many bytes that takes."""
        raise NotImplementedError


class Held(Member):
    """A record that a ticket has taken in, and will be given again after a crash."""

    entry: HeldEntry

    def write(self, data: RowData) -> int:
        data.held.append(self.entry)
        return 200 + len(self.entry.value or b"")


@dataclass(slots=True, eq=False)
class Row:
    key: bytes
    members: list[Member]
    size: int = 0
    finished: int = 0


Write = tuple[bytes, bytes | None]


class Journal:
    def __init__(self, keys: Iterator[str]) -> None:
        self._keys = keys
        self._fresh: list[Member] = []
        self._open: Row | None = None
        self._rows: dict[Row, None] = {}
        self._dirty: dict[Row, float | None] = {}  # When each must be rewritten at the latest.
        self._replaced: list[bytes] = []
        self.add = self._fresh.append

    @property
    def busy(self) -> bool:
        return bool(self._fresh or self._dirty or self._replaced)

    def finish(self, member: Member, urgent: bool = False) -> None:
        member.done = True
        if member.row:
            member.row.finished += 1
            self.touch(member, urgent)

    def touch(self, member: Member, urgent: bool = True) -> None:
        """Its entry has changed. Unless that is urgent, a crash may yet find the old one."""
        if member.row and (urgent or member.row not in self._dirty):
            self._dirty[member.row] = 0 if urgent else None

    def rewrite_all(self) -> None:
        self._dirty = dict.fromkeys(self._rows, 0)

    def replace(self, keys: Iterable[bytes]) -> None:
        """Delete a former owner's rows, once what they hold is in ours."""
        self._replaced += keys

    def checkpoint(self, now: float, exact: bool = False) -> list[Write]:
        """The rows to write, in an order that loses nothing if only the first few arrive."""
        fresh = [member for member in self._fresh if not member.done]
        self._fresh.clear()
        writes: list[Write] = []
        if fresh:
            if (row := self._open) and row.size < _SMALL_BYTES:
                self._dirty.pop(row, None)
                del self._rows[row]
                fresh[:0] = [member for member in row.members if not member.done]
                writes = self._fill(fresh, row.key)
            else:
                writes = self._fill(fresh, None)
        for row, due in list(self._dirty.items()):
            due = self._dirty[row] = now + _STALE_S if due is None else due
            worthwhile = row.size < _SMALL_BYTES or 2 * row.finished >= len(row.members)
            if exact or worthwhile or now >= due:
                del self._dirty[row]
                writes.append(self._rewrite(row))
        writes += [(key, None) for key in self._replaced]
        self._replaced = []
        return writes

    def _fill(self, members: list[Member], reused: bytes | None) -> list[Write]:
        writes: list[Write] = []
        pending = iter(members)
        while member := next(pending, None):
            row = self._open = Row(reused or next(self._keys).encode(), [])
            self._rows[row] = None
            data, reused = RowData(v=1), None
            while member:
                member.row = row
                row.members.append(member)
                row.size += member.write(data)
                member = next(pending, None) if row.size < _ROW_BYTES else None
            writes.append((row.key, write_row(data)))
        # The reused row may have lost something that is now in one of the others.
        return writes[::-1]

    def _rewrite(self, row: Row) -> Write:
        row.members = [member for member in row.members if not member.done]
        row.finished = 0
        if not row.members:
            self._rows.pop(row, None)
            if row is self._open:
                self._open = None
            return row.key, None
        data = RowData(v=1)
        row.size = sum(member.write(data) for member in row.members)
        return row.key, write_row(data)
