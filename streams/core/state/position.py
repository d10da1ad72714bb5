"""How far a partition has read, and what it commits so that the next owner can trust that."""

from __future__ import annotations

from base64 import b64decode, b64encode
from typing import Literal, NamedTuple

import msgspec

from ....schemas.events.landmarks import Landmark


class Commit(NamedTuple):
    """A consumer group's entry for one partition."""

    offset: int = 0
    metadata: str = ""  # A `Bookmark`.


class Bookmark(msgspec.Struct, array_like=True, kw_only=True):
    """What the logs were like at a commit. It shows whether any has lost its end since."""

    v: Literal[1]
    landmarks: list[Landmark]  # In `requests`, oldest first.
    journal_end: int = 0
    kept_end: int = 0
    at: float = 0
    marks_since: float = 0  # Kafka may have lost webhooks' marks that were written before this.
    rows_lost: bool = False  # The journal lost its end, so `requests` must be read again.

    def commit(self, offset: int) -> Commit:
        return Commit(offset, b64encode(msgspec.msgpack.encode(self)).decode())

    @classmethod
    def of(cls, commit: Commit) -> Bookmark:
        try:
            return msgspec.msgpack.decode(b64decode(commit.metadata), type=Bookmark)
        except ValueError:  # A bare offset, from an earlier release or from an operator's reset.
            return cls(v=1, landmarks=_unchecked_before(commit.offset))


class Position:
    def __init__(self, commit: Commit) -> None:
        bookmark = Bookmark.of(commit)
        self.next_offset = commit.offset
        self.landmarks = bookmark.landmarks  # The last is the record before `next_offset`.
        self.committed, self.committed_landmarks = commit, list(self.landmarks)
        self.journal_end, self.kept_end = bookmark.journal_end, bookmark.kept_end
        self.marks_since = bookmark.marks_since
        self.rows_lost = bookmark.rows_lost
        self.commit_first = False  # `committed` must reach Kafka before any row does.
        # What had been committed, and when, before a loss made it go back.
        self._handled_offset, self._handled_at = 0, 0.0

    def go_back(self, landmarks: list[Landmark], or_else_to: int) -> None:
        """Read on after the last of these landmarks."""
        self._handled_offset = max(self._handled_offset, self.committed.offset)
        self._handled_at = max(self._handled_at, Bookmark.of(self.committed).at)
        if landmarks:
            self.next_offset, self.landmarks = landmarks[-1].offset + 1, list(landmarks)
        else:
            self.next_offset = min(or_else_to, self.next_offset)
            self.landmarks = _unchecked_before(self.next_offset)

    def note_lost_rows(self) -> None:
        """New rows will fill the journal's lost offsets, so the commit must say what happened."""
        bookmark = Bookmark.of(self.committed)
        bookmark.landmarks, bookmark.rows_lost = list(self.landmarks), True
        self.committed, self.commit_first = bookmark.commit(self.committed.offset), True

    def may_have_handled(self, offset: int, sent_at: float) -> bool:
        """Whether a request is being read again after a loss, which may have taken its outcome.

        No call changes state before a commit has covered its request, so later ones are safe.
        """
        return offset < self._handled_offset and sent_at <= self._handled_at


def _unchecked_before(offset: int) -> list[Landmark]:
    return [Landmark(offset=offset - 1, checksum=None, journal_end=0)] if offset else []
