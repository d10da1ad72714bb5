"""The work folder beside OUT: every answer so far, and the rows that they belong to.

An answer is kept under its request's fingerprint, never under its place in the file. So a changed
row, model or route finds nothing stale, and an unchanged one is never paid for again.
"""

from __future__ import annotations

import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ...schemas.settings.environment import SetupError
from ...schemas.stored.tally import FILE_CALLER

_FORMAT = 1
_INDEX, _BODIES = "index.sqlite", "bodies"
_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS run (caller TEXT, next_offset INTEGER, size INTEGER);
CREATE TABLE IF NOT EXISTS answers (
    key TEXT UNIQUE, at REAL, status INTEGER, tokens INTEGER, model TEXT, error TEXT,
    start INTEGER, size INTEGER
);
CREATE INDEX IF NOT EXISTS failures ON answers (key) WHERE error != '';
CREATE TEMP TABLE rows (line INTEGER, id BLOB, keys TEXT, note TEXT);
CREATE TEMP TABLE seen (name TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class StoredReply(NamedTuple):
    """What is kept of one request's reply."""

    status: int
    tokens: int
    model: str
    error: str  # A `Fault` as JSON, if it failed.
    body: bytes  # For an embedding, the packed vector.


class Row(NamedTuple):
    line: int
    id: bytes  # As JSON.
    keys: str  # Of its answers, with spaces between. Empty if it could not be sent.
    note: str  # The job's own. With no keys, why it could not be sent.


class WorkFolder:
    """A SQLite index, and a file of bodies that only grows: SQLite is slow with large values."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._db = _open(folder)
        self._db.execute("DELETE FROM answers WHERE error != ''")  # They get another try.
        run = self._db.execute("SELECT * FROM run").fetchone()
        if not run:
            run = f"{FILE_CALLER}{secrets.token_hex(8)}", None, 0
            self._db.execute("INSERT INTO run VALUES (?, ?, ?)", run)
        self.caller: str = run[0]
        self.next_offset: int | None = run[1]  # Replies before it are stored. None: none is due.
        self._size: int = run[2]
        self._bodies = (folder / _BODIES).open("a+b", buffering=2**20)
        if self._bodies.tell() < self._size:
            raise SetupError(f"{folder} is damaged. Delete it.")
        self._bodies.truncate(self._size)

    def save(self) -> None:
        """Put every answer so far on disk, with the offset that they reach."""
        self._bodies.flush()
        os.fsync(self._bodies.fileno())  # Before the index may point into it.
        self._db.execute("UPDATE run SET next_offset = ?, size = ?", (self.next_offset, self._size))
        self._db.commit()

    def close(self, *, keep: bool) -> None:
        with closing(self._db), self._bodies:
            if keep:
                return self.save()
            for name in (_INDEX, f"{_INDEX}-journal", _BODIES):
                (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # Someone else's files are in it.
            self.folder.rmdir()

    def first_sight(self, name: str) -> bool:
        """Whether this run has not asked about this name before."""
        return bool(self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (name,)).rowcount)

    def holds_anything(self) -> bool:
        answered = self._db.execute("SELECT 1 FROM answers WHERE error = ''").fetchone()
        return self.next_offset is not None or bool(answered)

    def has(self, key: str, purged_at: float) -> bool:
        """Whether an answer is stored. One from before `purged_at` is deleted first."""
        if purged_at:
            self._db.execute("DELETE FROM answers WHERE key = ? AND at <= ?", (key, purged_at))
        return bool(self._db.execute("SELECT 1 FROM answers WHERE key = ?", (key,)).fetchone())

    def put(self, key: str, at: float, stored: StoredReply) -> None:
        values = (
            key,
            at,
            stored.status,
            stored.tokens,
            stored.model,
            stored.error,
            self._size,
            len(stored.body),
        )
        query = "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        if self._db.execute(query, values).rowcount:
            self._size += self._bodies.write(stored.body)

    def add(self, row: Row) -> None:
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", row)

    def rows(self) -> Iterator[tuple[Row, list[StoredReply]]]:
        """This run's rows in order, each with its answers."""
        self._bodies.flush()
        for row in map(Row._make, self._db.execute("SELECT * FROM rows ORDER BY rowid")):
            yield row, [self._get(key) for key in row.keys.split()]

    def _get(self, key: str) -> StoredReply:
        query = "SELECT status, tokens, model, error, start, size FROM answers WHERE key = ?"
        status, tokens, model, error, start, size = self._db.execute(query, (key,)).fetchone()
        return StoredReply(
            status=status,
            tokens=tokens,
            model=model,
            error=error,
            body=os.pread(self._bodies.fileno(), size, start),
        )


def _open(folder: Path) -> sqlite3.Connection:
    # One thread fetches, and then another writes OUT.
    db = sqlite3.connect(folder / _INDEX, timeout=0, check_same_thread=False)
    try:
        # The lock lasts as long as the process, so two runs never write one OUT.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA cache_size = -16000")
        db.execute("BEGIN EXCLUSIVE")
        if db.execute("PRAGMA user_version").fetchone()[0] not in (0, _FORMAT):
            raise SetupError(f"{folder} is from another version of Carpool. Delete it.")
        db.executescript(_SCHEMA)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise SetupError(f"Another run is using {folder}") from None
        raise
    return db
