"""A worker's SQLite copy of `results.kept`. It can be deleted at any time, and is then rebuilt."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..schemas.answer import Answer, read_answer
from ..schemas.cache import MIN_STAY_S
from ..schemas.control import Purge

_FORMAT = 1
_EVICTED_BYTES = 2**18
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -32000;
PRAGMA wal_autocheckpoint = 10000;
PRAGMA journal_size_limit = 67108864;
CREATE TABLE IF NOT EXISTS answers (
    key BLOB UNIQUE NOT NULL, tenant TEXT, model TEXT, at REAL, expires REAL, pinned INTEGER,
    value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_expiry ON answers (expires);
CREATE TABLE IF NOT EXISTS positions (partition INTEGER PRIMARY KEY, next_offset INTEGER);
CREATE TABLE IF NOT EXISTS source (name TEXT);
"""
_PUT = """
INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET
    model = excluded.model,
    at = excluded.at, expires = excluded.expires, pinned = excluded.pinned, value = excluded.value
"""
_EVICT = """
DELETE FROM answers WHERE rowid IN (
    SELECT rowid FROM answers WHERE NOT pinned AND rowid >= coalesce(
        (SELECT rowid FROM answers WHERE key >= ? ORDER BY key LIMIT 1), 0
    ) ORDER BY rowid LIMIT ?
)
"""
_EXPIRE = """
DELETE FROM answers WHERE rowid IN (SELECT rowid FROM answers WHERE expires < ? LIMIT 5000)
"""


class SqliteIndex:
    def __init__(self, folder: Path, source: str, max_bytes: int) -> None:
        """`source` names the cluster and topic. An index of any other is thrown away."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock, self._path = _free_slot(folder)
        self._source = f"{_FORMAT} {source}"
        self._max_bytes = max_bytes
        self._pending: dict[str, tuple[Answer, bytes]] = {}
        self.changed = False
        try:
            self._db = self._open()
        except sqlite3.DatabaseError:
            self._db = self._recreate()

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path)
        try:
            db.executescript(_SCHEMA)
            with db:
                db.execute(
                    "INSERT INTO source SELECT ? WHERE NOT EXISTS (SELECT 1 FROM source)",
                    (self._source,),
                )
            if db.execute("SELECT name FROM source").fetchone() != (self._source,):
                raise sqlite3.DatabaseError("another source")
        except sqlite3.DatabaseError:
            db.close()
            raise
        return db

    def _recreate(self) -> sqlite3.Connection:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        return self._open()

    def clear(self) -> None:
        self._db.close()
        self._db = self._recreate()

    def close(self) -> None:
        self.write()
        self._db.close()
        self._lock.release()

    def get(self, key: str) -> Answer | None:
        if pending := self._pending.get(key):
            return pending[0]
        query = "SELECT value FROM answers WHERE key = ?"
        row = self._db.execute(query, (bytes.fromhex(key),)).fetchone()
        return read_answer(row[0]) if row else None

    def put(self, answer: Answer, value: bytes) -> None:
        self._pending[answer.key] = answer, value
        self.changed = True

    def write(self) -> None:
        """Store what has been put, in one transaction, and keep within the cap."""
        if not self._pending:
            return
        rows = [
            (
                *(bytes.fromhex(key), each.tenant, each.model, each.at),
                *(max(each.until, each.at + MIN_STAY_S), each.pinned, value),
            )
            for key, (each, value) in self._pending.items()
        ]
        with self._db:
            self._db.executemany(_PUT, rows)
            self._make_room(sum(len(row[-1]) for row in rows) // len(rows))
        self._pending.clear()

    def _make_room(self, row_bytes: int) -> None:
        """Evict at random: with the oldest first, a scan a little too large would always miss.

        Keys are hashes, so one picks a place. Its neighbours go too, which frees whole pages.
        """
        run, misses = 1 + min(_EVICTED_BYTES, self._max_bytes // 50) // row_bytes, 0
        while self.size() > self._max_bytes and misses < 3:
            start = os.urandom(4) if misses < 2 else None
            misses += not self._db.execute(_EVICT, (start, run)).rowcount

    def size(self) -> int:
        pragmas = ("page_count", "freelist_count", "page_size")
        pages, free, size = (self._db.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
        return (pages - free) * size

    def expire(self, now: float) -> None:
        with self._db:
            self._db.execute(_EXPIRE, (now,))

    def purge(self, purge: Purge) -> None:
        self.write()
        with self._db:
            self._db.execute(
                "DELETE FROM answers WHERE NOT pinned AND at <= :at"
                " AND coalesce(:tenant, tenant) = tenant AND coalesce(:model, model) = model",
                {"at": purge.at, "tenant": purge.tenant, "model": purge.model},
            )

    def positions(self) -> dict[int, int]:
        """By partition, the offset up to which the topic is in the index."""
        return dict(self._db.execute("SELECT * FROM positions"))

    def advance(self, positions: Mapping[int, int]) -> None:
        self.write()
        with self._db:
            self._db.executemany("REPLACE INTO positions VALUES (?, ?)", positions.items())


def _free_slot(folder: Path) -> tuple[FileLock, Path]:
    """Workers that share a data folder each take an index of their own."""
    for slot in count():
        lock = FileLock(folder / f"{slot}.lock", blocking=False)
        with suppress(Timeout):
            lock.acquire()
            return lock, folder / f"{slot}.sqlite"
    raise AssertionError
