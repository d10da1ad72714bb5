"""What is committed beside an offset, to tell the next owner if a log has lost its end."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Literal, NamedTuple

import msgspec

from ....schemas.events.landmarks import Landmark


class Commit(NamedTuple):
    offset: int = 0
    metadata: str = ""


class Bookmark(msgspec.Struct, array_like=True):
    v: Literal[1]
    landmarks: list[Landmark]  # In `requests`, oldest first.
    journal_end: int = 0
    kept_end: int = 0
    at: float = 0
    marks_since: float = 0  # Kafka may have lost webhooks' marks that were written before this.

    def commit(self, offset: int) -> Commit:
        return Commit(offset, b64encode(msgspec.msgpack.encode(self)).decode())

    @classmethod
    def of(cls, commit: Commit) -> Bookmark:
        try:
            return msgspec.msgpack.decode(b64decode(commit.metadata), type=Bookmark)
        except ValueError:  # A bare offset, from an earlier release or from an operator's reset.
            last = Landmark(offset=commit.offset - 1, checksum=None, journal_end=0)
            return cls(v=1, landmarks=[last] if commit.offset else [])
