"""What Carpool needs to know of Kafka's files: a folder for each partition, of log segments."""

import os
from pathlib import Path

_CLEAN_STOP = ".kafka_cleanshutdown"
_BATCH_HEAD_BYTES = 12  # Its offset, and the length of the rest.
_INDEX_ENTRY_BYTES = 8  # An offset, and the position of its batch.


def segments_of(partition: Path) -> list[Path]:
    """Oldest first."""
    return sorted(partition.glob("*.log"))


def needs_recovery(topics: Path) -> bool:
    """Whether the logs may have lost their tails. If so, Kafka will check them as it starts."""
    marker = topics / _CLEAN_STOP
    if marker.exists():
        newest = (last for folder in topics.glob("*-*") for last in segments_of(folder)[-1:])
        if not any(map(_is_torn, newest)):
            return False
        # Kafka believes its marker, and would write new records after the broken one.
        marker.unlink()
    return True


def _is_torn(segment: Path) -> bool:
    index, size = segment.with_suffix(".index"), segment.stat().st_size
    entries = index.read_bytes() if index.exists() else b""
    position = int.from_bytes(entries[-_INDEX_ENTRY_BYTES // 2 :])
    if position and position >= size:
        return True
    with segment.open("rb") as file:
        while position < size:
            file.seek(position)
            length = int.from_bytes(file.read(_BATCH_HEAD_BYTES)[8:])
            if not length:
                return True
            position += _BATCH_HEAD_BYTES + length
    return position != size


def sync(path: Path) -> None:
    """Put a file, or a folder's list of files, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
