"""Counting the values in JSON without parsing it.

Parsed, a value of two bytes can take a hundred, and a microsecond in which nobody else is served.
So a body's size in bytes does not bound what it costs.
"""

from __future__ import annotations

from collections.abc import Iterator

# The most memory that one parsed value takes, with its key.
VALUE_BYTES = 150
_SLICE_BYTES = 2**18
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# Converting an integer takes time by the square of its length.
_LONG_NUMBER = b"0" * 100


def count_values(body: bytes, limit: int) -> int:
    """About how many values there are. Counting stops once it is past `limit`.

    An empty object or array counts twice, and a number of 100 digits or more counts by the digit.
    """
    count = 0
    for text in _outside_strings(body):
        marks = text.count(b",") + text.count(b"[") + text.count(b"{")
        # A value has at most two strings. Counting them too ends the work on what is not JSON.
        count += max(marks, text.count(b'"') // 2)
        count += text.translate(_AS_ZEROS).count(_LONG_NUMBER) * len(_LONG_NUMBER)
        if count > limit:
            break
    return count


def _outside_strings(body: bytes) -> Iterator[bytes]:
    """The body in slices, with a lone quote in place of each string."""
    in_string, carried = False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        text, carried = carried + body[start : start + _SLICE_BYTES], b""
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
            if text.endswith(b"\\"):  # It escapes the next slice's first byte.
                carried = b"\\"
        pieces = text.split(b'"')
        yield b'"'.join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
