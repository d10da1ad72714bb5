"""Finding a caller's replies in Kafka, and joining those that come in parts."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

from ..schemas.bodies.lenient import UNREADABLE
from ..schemas.errors import fault
from ..schemas.events import wire
from ..schemas.events.columns import ColumnReply, is_column_reply, read_column_reply
from ..schemas.events.records import Record
from ..schemas.events.topics import partition_of
from ..schemas.events.wire import WireReply
from ..schemas.settings.environment import SetupError
from ..transport.reader import Reader

BROKEN = fault("stream_broken", "The answer broke off, because its worker or provider was lost")

K = TypeVar("K", bound=Hashable)


async def next_reply_position(reader: Reader, topic: str, caller: str) -> tuple[int, int]:
    """The partition of a caller's replies, and the offset that it has reached.

    Ask before sending any request, or an early reply would be missed.
    """
    partition = partition_of(caller, len(await reader.partitions(topic)))
    ends = await reader.ends(topic, [partition])
    return partition, ends[partition]


async def transient_position(reader: Reader, topic: str, caller: str) -> dict[tuple[str, int], int]:
    """Likewise on a transient topic. Empty if the cluster has none that this caller may read."""
    try:
        partition, offset = await next_reply_position(reader, topic, caller)
    except SetupError:
        return {}
    return {(topic, partition): offset}


def column_reply_in(record: Record) -> ColumnReply | None:
    try:
        return (
            read_column_reply(record.value)
            if record.value and is_column_reply(record.value)
            else None
        )
    except UNREADABLE:
        return None


def reply_in(record: Record) -> WireReply | None:
    """None if the record is no reply. Anyone with access may write to the topic."""
    try:
        return wire.read_reply(record.value or b"")
    except UNREADABLE:
        return None


class PartialReplies(Generic[K]):
    """The parts that have come for each request, in memory.

    An `Exchange` follows the same rules with spools, since a gateway's memory is bounded and many
    of its requests share one answer's bytes.
    """

    def __init__(self) -> None:
        self._parts: dict[K, wire.Parts] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, request: K, reply: WireReply) -> WireReply | None:
        """The whole reply once its last part is here, or `BROKEN` if a part is missing."""
        if reply.status == "part":
            self._parts.setdefault(request, wire.Parts()).add(reply)
            return None
        parts = self._parts.pop(request, None)
        if not reply.at:
            return reply
        return (parts and parts.whole(reply)) or wire.failure(BROKEN)

    def add_to_first_attempt(self, request: K, part: WireReply) -> None:
        """For a stream, whose reader cannot start again with another attempt's text."""
        parts = self._parts.setdefault(request, wire.Parts())
        if parts.follows(part):
            parts.add(part)

    def text_so_far(self, request: K) -> bytes:
        return b"".join(self._parts[request].chunks)
