"""Reading the partitions that one caller's replies come on, for any number of tenants."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence

from ..schemas.events.records import Record
from ..schemas.events.topics import partition_of
from ..schemas.settings.environment import SetupError
from ..transport.connection import Connection
from ..transport.reader import Positions, Reader
from ..transport.session import Session
from ..transport.tasks import end, start_essential

# Each fetch names all of its reader's partitions. With one reader, every reply would cost in
# proportion to the number of tenants.
_TENANTS_PER_READER = 32


class Listener:
    def __init__(
        self, connection: Connection, caller: str, on_records: Callable[[list[Record]], None]
    ) -> None:
        self._connection, self._caller, self._on_records = connection, caller, on_records
        self._session = Session()
        self._tenants: set[str] = set()
        self.with_transient: set[str] = set()  # The tenants whose transient topic it reads.

    async def close(self) -> None:
        await self._session.aclose()

    async def add(self, tenants: Iterable[str]) -> None:
        """No reply that is written after this returns is missed. Raises SetupError."""
        if not (new := sorted(set(tenants) - self._tenants)):
            return
        counts: dict[str, int] = {}
        for at in range(0, len(new), _TENANTS_PER_READER):
            async with Session() as session:
                reader = await session.open(Reader(self._connection, following=True))
                counts = counts or await reader.partition_counts()
                task = await self._follow(reader, new[at : at + _TENANTS_PER_READER], counts)
                session.push_async_callback(end, task)
                self._session.push_async_exit(session.pop_all())

    async def _follow(
        self, reader: Reader, tenants: Sequence[str], counts: dict[str, int]
    ) -> asyncio.Task[None]:
        topics = self._connection.topics
        if missing := [name for name in map(topics.replies, tenants) if name not in counts]:
            raise SetupError(reader.why_unseen(missing[0]))
        with_transient = [tenant for tenant in tenants if topics.transient(tenant) in counts]
        names = [*map(topics.replies, tenants), *map(topics.transient, with_transient)]
        starts = await reader.ends_of((n, partition_of(self._caller, counts[n])) for n in names)
        self._tenants.update(tenants)
        self.with_transient.update(with_transient)
        return start_essential(self._read(reader, starts))

    async def _read(self, reader: Reader, starts: Positions) -> None:
        async for _, run in reader.follow(starts):
            self._on_records(run)
