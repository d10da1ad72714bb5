"""Encoding a produce request with one copy of its batches. aiokafka makes five."""

from __future__ import annotations

import struct
from typing import Any

from aiokafka.protocol import produce, types

_produce: Any = produce
_types: Any = types
_text = _types.String("utf-8").encode


def encode(request: Any) -> bytes:
    """Version 7, which is what every broker since Kafka 2.1 is sent."""
    head = struct.pack(">hii", request.required_acks, request.timeout, len(request.topics))
    parts: list[bytes] = [_text(request.transactional_id), head]
    for topic, batches in request.topics:
        parts += _text(topic), struct.pack(">i", len(batches))
        for partition, batch in batches:
            parts += struct.pack(">ii", partition, len(batch)), batch
    return b"".join(parts)


def install() -> None:
    """For the whole process. Doing so again changes nothing."""
    _produce.ProduceRequest_v7.encode = encode
