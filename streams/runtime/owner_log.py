"""The `owners` topic, and a worker's copy of it in a file that lasts as long as the process."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import aclosing, suppress
from pathlib import Path

from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.events.landmarks import Landmark
from ...schemas.events.records import Record
from ...schemas.settings.environment import SetupError
from ...schemas.stored.owners import OwnerRecord, read_owner, write_owner
from ...transport.connection import Connection, despite_outages
from ...transport.disk import full_disk
from ...transport.durable import DurableWrites
from ...transport.outbox import Outbox
from ...transport.reader import Reader

# A lookup that misses reads on at once. This only keeps it from having far to go.
_READ_S = 10
_STEP_ROWS = 500
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE owners (key BLOB PRIMARY KEY, until REAL, value BLOB NOT NULL) WITHOUT ROWID;
CREATE INDEX by_expiry ON owners (until) WHERE until IS NOT NULL;
"""


class OwnerLog:
    """Whatever `write` has returned from, in any worker, is found by any later `find`."""

    def __init__(self, connection: Connection, outbox: Outbox, folder: Path) -> None:
        self._topic, self._outbox, self._folder = connection.topics.owners, outbox, folder
        self._durable = DurableWrites(connection, outbox)
        self._reader = Reader(connection, max_bytes=2**18)
        self._last: Landmark | None = None  # The last record that was read.
        self._reading = asyncio.Lock()
        self._readings_begun = self._last_finished = 0

    async def start(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(dir=self._folder)
        os.close(handle)
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.executescript(_SCHEMA)
        os.unlink(path)  # So that a crash leaves nothing behind.
        await self._durable.start()
        await self._reader.start()

    async def close(self) -> None:
        await self._reader.close()
        self._db.close()

    def known(self, key: bytes) -> OwnerRecord | None:
        """From the copy alone, which may be behind the topic."""
        row = self._execute("SELECT value FROM owners WHERE key = ?", (key,)).fetchone()
        return read_owner(row[0]) if row else None

    async def find(self, keys: Collection[bytes]) -> dict[bytes, OwnerRecord]:
        found = await self._look_up(keys)
        if len(found) < len(keys):
            await self._catch_up()
            found |= await self._look_up([key for key in keys if key not in found])
        return found

    async def _look_up(self, keys: Collection[bytes]) -> dict[bytes, OwnerRecord]:
        found: dict[bytes, OwnerRecord] = {}
        for number, key in enumerate(keys, 1):
            if record := self.known(key):
                found[key] = record
            if number % _STEP_ROWS == 0:
                await asyncio.sleep(0)
        return found

    async def write(self, records: Mapping[bytes, OwnerRecord]) -> None:
        """Return once Kafka has them."""
        for key, record in records.items():
            send = self._durable.send if record.until is None else self._outbox.send
            send(self._topic, 0, key, write_owner(record))
        await self._outbox.flush()
        # A full disk stops the worker at its next reading, and need not fail this answer.
        with suppress(SetupError):
            for key, record in records.items():
                self._put(key, record)

    async def keep_up(self) -> None:
        while True:
            await self._catch_up()
            while self.expire(time.time()):
                await self._outbox.flush()
            await asyncio.sleep(_READ_S)

    def expire(self, now: float) -> bool:
        """Delete some of the records whose time has passed, here and from the topic."""
        query = "SELECT key FROM owners WHERE until < ? LIMIT ?"
        rows = self._execute(query, (now, _STEP_ROWS)).fetchall()
        for (key,) in rows:
            self._outbox.send(self._topic, 0, key, None)
            self._put(key, None)
        return bool(rows)

    async def _catch_up(self) -> None:
        """Return after a reading that began later than this call. Many callers share one."""
        begun_before = self._readings_begun
        async with self._reading:
            if self._last_finished <= begun_before:
                self._readings_begun += 1
                await despite_outages(self._read_on)
                self._last_finished = self._readings_begun

    async def _read_on(self) -> None:
        reader, topic = self._reader, self._topic
        ends = await reader.ends(topic, [0])
        # A log that has lost its end gives those offsets to other records.
        if self._last is None or not await self._read(self._last.offset, ends, first=self._last):
            self._last = None
            await self._read((await reader.beginnings(topic, [0]))[0], ends, first=None)

    async def _read(self, start: int, ends: dict[int, int], first: Landmark | None) -> bool:
        """Read to the end, unless the log does not go on from the record `first`."""
        async with aclosing(self._reader.scan(self._topic, {0: start}, ends)) as runs:
            async for run in runs:
                if first and not (run[0].offset == first.offset and first.matches(run[0])):
                    return False
                first = None
                self._take(run)
                await asyncio.sleep(0)
        return first is None

    def _take(self, run: list[Record]) -> None:
        self._execute("BEGIN")
        for record in run:
            try:
                owner = read_owner(record.value or b"")
            except UNREADABLE:
                owner = None  # It was deleted, or is from a newer release. Its id is refused.
            self._put(record.key or b"", owner)
        self._execute("COMMIT")
        self._last = Landmark.of(run[-1])

    def _execute(self, statement: str, values: tuple[object, ...] = ()) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except sqlite3.DatabaseError as error:
            if full := full_disk(self._folder):
                raise SetupError(f"The owners of ids cannot be written. {full}") from error
            raise

    def _put(self, key: bytes, record: OwnerRecord | None) -> None:
        if record is None:
            self._execute("DELETE FROM owners WHERE key = ?", (key,))
        else:
            row = key, record.until, write_owner(record)
            self._execute("REPLACE INTO owners VALUES (?, ?, ?)", row)
