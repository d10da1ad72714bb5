"""What the simulator answers, as pure functions, so that a caller can check what it got."""

import hashlib
import struct
from collections.abc import Sequence

import orjson

# Random bits can spell NaN or infinity. Fixing a float's top byte, all but the sign, keeps its
# magnitude between 1/128 and 1/32, which is also about what a real embedding holds.
_TOP_BYTE = bytes(byte & 0x80 | 0x3C for byte in range(256))


def answer_for(prompt: str) -> str:
    """The text that answers `prompt`. A sampled call gets " #<call number>" after it."""
    return f"[{hashlib.sha256(prompt.encode()).hexdigest()[:12]}] {prompt[:40]}".rstrip()


def vector_for(input: str | Sequence[int], dimensions: int, task_type: str | None = None) -> bytes:
    """The embedding of a text or token array, as little-endian float32. Not of unit length."""
    vector = bytearray(hashlib.shake_128(orjson.dumps([input, task_type])).digest(4 * dimensions))
    vector[3::4] = vector[3::4].translate(_TOP_BYTE)
    return bytes(vector)


def floats_for(
    input: str | Sequence[int], dimensions: int, task_type: str | None = None
) -> list[float]:
    """`vector_for` as an SDK returns it."""
    return list(struct.unpack(f"<{dimensions}f", vector_for(input, dimensions, task_type)))


def tokens_in(input: str | Sequence[int]) -> int:
    """What a text or token array is billed as."""
    return (len(input) + 3) // 4 if isinstance(input, str) else len(input)
