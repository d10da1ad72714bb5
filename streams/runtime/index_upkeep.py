"""Looking after the index in the background: loading it, and deleting what has gone out of date."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiokafka.errors import KafkaError

from ...schemas.stored.cache import Cache
from ...transport.connection import Connection, Unreachable, despite_outages
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ..core.recovery.kept import IndexLoader
from .checkpoints import Checkpoints
from .index import SqliteIndex
from .supervisor import run_steps

_WRITE_S = 0.25
_SWEEP_S = 0.25
_EXPIRE_S = 10


class IndexUpkeep:
    def __init__(
        self,
        *,
        index: SqliteIndex,
        loader: IndexLoader,
        connection: Connection,
        outbox: Outbox,
        checkpoints: Checkpoints,
    ) -> None:
        self._index, self._loader, self._checkpoints = index, loader, checkpoints
        self._connection, self._outbox = connection, outbox
        self._loading = asyncio.Lock()

    async def warm_up(self) -> None:
        """Return once no partition is cold."""
        async with self._loading:
            while self._loader.is_needed:
                await despite_outages(self._load)

    async def _load(self) -> None:
        await self._outbox.flush()  # Some of the answers may be this worker's own.
        async with Reader(self._connection) as reader:
            await self._loader.warm_up(reader)

    async def save_positions(self) -> None:
        """If Kafka does not answer, a restart only has more to read."""
        if self._index.changed:
            with suppress(KafkaError, Unreachable, TimeoutError):
                async with Reader(self._connection) as reader:
                    await self._loader.save_positions(reader, self._checkpoints.confirm_ownership)

    async def keep_writing(self) -> None:
        """Apart from the sweep, which may be long: what is not written yet is held in memory."""
        while True:
            await asyncio.sleep(_WRITE_S)
            self._index.write()

    async def keep_sweeping(self) -> None:
        while True:
            await run_steps(self._index.sweep())
            await asyncio.sleep(_SWEEP_S)

    async def keep_expiring(self, cache: Cache, is_serving: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_EXPIRE_S)
            if is_serving():  # Otherwise expired answers may yet be needed to resume.
                cache.expire(time.time())
                await run_steps(self._index.expire(time.time()))
                await self.save_positions()
