"""The work file beside OUT: every answer so far, and the rows that they belong to.

An answer is kept under its request's fingerprint, never under its place in the file. So a changed
row, model or route finds nothing stale, and an unchanged one is never paid for again.
"""

from __future__ import annotations

import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...schemas.environment import SetupError

_FORMAT = 1
_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS run (caller TEXT, next_offset INTEGER);
CREATE TABLE IF NOT EXISTS answers (
    key TEXT UNIQUE, at REAL, status INTEGER, tokens INTEGER, model TEXT, error TEXT, body BLOB
);
CREATE INDEX IF NOT EXISTS failures ON answers (key) WHERE error != '';
CREATE TEMP TABLE rows (line INTEGER, id BLOB, keys TEXT, note TEXT);
CREATE TEMP TABLE seen (name TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class Stored(NamedTuple):
    """A reply."""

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


class Work:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = sqlite3.connect(path, timeout=0)
        try:
            # The lock lasts as long as the process, so two runs never write one OUT.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._db.execute("PRAGMA cache_size = -16000")
            self._db.execute("BEGIN EXCLUSIVE")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            (tables,) = self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()
            if tables and version != _FORMAT:
                raise sqlite3.DatabaseError
            self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self._db.close()
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                raise SetupError(f"Another run is using {path}") from None
            raise SetupError(f"{path} is not a work file of this Carpool. Delete it.") from None
        self._db.execute("DELETE FROM answers WHERE error != ''")  # They get another try.
        if not (run := self._db.execute("SELECT * FROM run").fetchone()):
            run = f"file-{secrets.token_hex(8)}", None
            self._db.execute("INSERT INTO run VALUES (?, ?)", run)
        self.caller: str = run[0]
        self.next_offset: int | None = run[1]  # Replies before it are stored. None: none is due.

    def save(self) -> None:
        self._db.execute("UPDATE run SET next_offset = ?", (self.next_offset,))
        self._db.commit()

    def close(self, keep: bool) -> None:
        if keep:
            self.save()
        else:
            self.path.unlink(missing_ok=True)
        self._db.close()
        Path(f"{self.path}-journal").unlink(missing_ok=True)

    def first_sight(self, name: str) -> bool:
        """Whether this run has not asked about this name before."""
        return bool(self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (name,)).rowcount)

    def holds_anything(self) -> bool:
        answered = self._db.execute("SELECT 1 FROM answers WHERE error = ''").fetchone()
        return self.next_offset is not None or bool(answered)

    def has(self, key: str, purged_at: float) -> bool:
        if purged_at:
            self._db.execute("DELETE FROM answers WHERE key = ? AND at <= ?", (key, purged_at))
        return bool(self._db.execute("SELECT 1 FROM answers WHERE key = ?", (key,)).fetchone())

    def put(self, key: str, at: float, stored: Stored) -> None:
        query = "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)"
        self._db.execute(query, (key, at, *stored))

    def add(self, row: Row) -> None:
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", row)

    def rows(self) -> Iterator[tuple[Row, list[Stored]]]:
        """This run's rows in order, each with its answers."""
        query = "SELECT status, tokens, model, error, body FROM answers WHERE key = ?"
        for row in map(Row._make, self._db.execute("SELECT * FROM rows ORDER BY rowid")):
            found = (self._db.execute(query, (key,)).fetchone() for key in row.keys.split())
            yield row, [Stored._make(each) for each in found]
