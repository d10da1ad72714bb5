"""Keeping a worker within `memory_mb`: who gets what, and giving freed blocks back."""

from __future__ import annotations

import ctypes
import platform
from typing import NamedTuple

_PROGRAM_MB = 128  # Python, its libraries and their buffers.
_MIN_UNWRITTEN_BYTES = 32 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class MemoryShares(NamedTuple):
    """In bytes."""

    lanes: int  # Requests that wait.
    answers: int  # Answers on their way from a provider to Kafka.
    cache: int
    unwritten: int  # Large records in the outbox. Past this, intake waits.

    @classmethod
    def of(cls, memory_mb: int) -> MemoryShares:
        total = max(memory_mb - _PROGRAM_MB, min(memory_mb, _PROGRAM_MB)) << 20
        return cls(
            lanes=total // 2,
            answers=total // 4,
            cache=total // 6,
            unwritten=max(total // 6, _MIN_UNWRITTEN_BYTES),
        )


def return_large_blocks() -> None:
    """Once glibc has freed a large block, it puts others of up to 32 MiB on its heap.

    There the gaps that they leave stay resident. Fixed thresholds turn that off.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)  # Kafka's batches are smaller, and are reused.
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
