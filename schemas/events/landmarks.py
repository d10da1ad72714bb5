"""Knowing whether a log is still the one that was read.

After a power cut, an unclean election or a restored backup, Kafka may have lost the end of a
partition and given those offsets to other records. It only ever loses the end. So if one record
is still in its place, so are all the records before it.
"""

from __future__ import annotations

from zlib import crc32

import msgspec

from .records import Record

# Thinning leaves one for each power of two, which is far fewer than this.
_MAX_LANDMARKS = 64


class Landmark(msgspec.Struct, array_like=True, gc=False):
    """A record that was read, and that can be recognised again."""

    offset: int
    checksum: int | None  # None if only its offset is known.
    # For `requests`: how long the journal was once it held all unfinished work up to this record.
    journal_end: int | None = None

    @classmethod
    def of(cls, record: Record) -> Landmark:
        return cls(offset=record.offset, checksum=_checksum(record))

    def matches(self, record: Record | None) -> bool:
        return self.checksum is None or (record is not None and self.checksum == _checksum(record))


def _checksum(record: Record) -> int:
    return crc32(record.value or b"", record.timestamp % 2**32)


def extend(landmarks: list[Landmark], record: Record) -> None:
    landmarks.append(Landmark.of(record))
    if len(landmarks) > _MAX_LANDMARKS:
        thin(landmarks)


def thin(landmarks: list[Landmark]) -> None:
    """Keep them ever further apart going back, so that a small loss costs a small step back."""
    by_distance: dict[int, Landmark] = {}
    for landmark in landmarks:
        by_distance.setdefault((landmarks[-1].offset - landmark.offset).bit_length(), landmark)
    landmarks[:] = by_distance.values()
