"""Writing records to the new topics once each, however often the move is interrupted."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ...schemas.events.records import Headers, Record, header
from ...schemas.settings.environment import SetupError
from ...transport.connection import despite_outages
from ...transport.outbox import Outbox
from ...transport.pipeline_topics import Committer
from ...transport.reader import Reader
from ...transport.scanning import records_of
from ...transport.session import Session
from ..admin.announcing import MAX_UNWRITTEN_BYTES, Announcing

T = TypeVar("T")
# On each copy: the format's version, its stage, and the partition and offset of its original.
MOVED = "carpool-moved"


@dataclass(kw_only=True)
class Side(Announcing):
    """The old topics, or the new."""

    reader: Reader

    def everything(self, topic: str) -> AsyncGenerator[Record]:
        return records_of(self.reader, topic)

    async def ask_of_groups(self, ask: Callable[[Any], Awaitable[T]]) -> T:
        """`ask` is given an admin client. A broker that has just started has no coordinator yet."""

        async def once() -> T:
            async with self.connection.admin() as admin:
                return await ask(admin)

        return await despite_outages(once)

    async def commit(self, group: str, topic: str, offsets: dict[int, int]) -> None:
        if offsets:
            async with Session() as session:
                committer = Committer(self.connection, group=group, topic=topic, partitions=offsets)
                await (await session.open(committer)).commit(offsets)


class Origin(NamedTuple):
    stage: str  # Within a stage, each old partition is copied in the order of its offsets.
    partition: int
    offset: int


def origin_of(copy: Record) -> Origin | None:
    match (header(copy, MOVED) or b"").split():
        case []:
            return None
        case [b"1", stage, partition, offset]:
            return Origin(stage.decode(), int(partition), int(offset))
        case _:
            raise SetupError("A newer Carpool began this move. Finish it with that one.")


class Copier:
    """For one new topic. The copies themselves say how far an earlier run got."""

    def __init__(self, outbox: Outbox, topic: str) -> None:
        self._outbox, self._topic = outbox, topic
        self._copied_to: dict[tuple[int, str, int], int] = {}

    @classmethod
    async def open(cls, new: Side, topic: str) -> Copier:
        copier = cls(new.outbox, topic)
        async for copy in new.everything(topic):
            if origin := origin_of(copy):
                copier._copied_to[copy.partition, origin.stage, origin.partition] = origin.offset
        return copier

    async def copy(
        self,
        origin: Origin,
        *,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        timestamp_ms: int | None = None,
        headers: Headers = (),
    ) -> None:
        if origin.offset <= self._copied_to.get((partition, origin.stage, origin.partition), -1):
            return
        named = MOVED, b"1 %b %d %d" % (origin.stage.encode(), origin.partition, origin.offset)
        headers = [*(each for each in headers if each[0] != MOVED), named]
        self._outbox.send(self._topic, partition, key, value, timestamp_ms, headers)
        if self._outbox.size > MAX_UNWRITTEN_BYTES:
            await self._outbox.flush()
