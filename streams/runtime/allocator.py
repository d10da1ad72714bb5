"""Making the C library give large blocks back to the system."""

from __future__ import annotations

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_large_blocks() -> None:
    """Once glibc has freed a large block, it puts others of up to 32 MiB on its heap.

    There the gaps that they leave stay resident. Fixed thresholds turn that off.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)  # Kafka's batches are smaller, and are reused.
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
