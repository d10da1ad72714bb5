"""Records that end in the same large bytes, which are joined only as a batch is filled."""

from __future__ import annotations

from typing import NamedTuple

from ...schemas.events.records import Headers


class SharedRecord(NamedTuple):
    """Its value is its own `head` and then a `tail` that many records share, such as an answer."""

    key: bytes
    head: bytes
    tail: bytes
    headers: Headers
    streamed: bool
    after: int  # So many ordinary records of its partition must be acknowledged first.


class TailMemory:
    """Counts the memory of each tail once, for as long as any record needs it."""

    def __init__(self) -> None:
        self._users: dict[int, int] = {}  # By identity, since hashing a tail would read it all.
        self.size = 0

    def add(self, tail: bytes) -> None:
        users = self._users.get(id(tail), 0)
        self._users[id(tail)] = users + 1
        if not users:
            self.size += len(tail)

    def remove(self, tail: bytes) -> None:
        users = self._users.pop(id(tail)) - 1
        if users:
            self._users[id(tail)] = users
        else:
            self.size -= len(tail)
