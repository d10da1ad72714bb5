"""The index's blocks: a file of vectors for each, and a row that finds each vector in it.

In SQLite itself a vector would take a third more room, and be written twice.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from zlib import crc32

from ...schemas.stored.answer import Answer, read_answer, write_answer
from ...schemas.stored.blocks import KEY_BYTES, Block, answer_in
from ...schemas.stored.cache import held_until

# The columns that deletions look at are named as in `answers`.
SCHEMA = """
CREATE TABLE IF NOT EXISTS blocks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, partition INTEGER, tenant TEXT,
    model TEXT, at REAL, expires REAL, pinned INTEGER, size INTEGER, width INTEGER, common BLOB,
    keys BLOB
);
CREATE INDEX IF NOT EXISTS blocks_by_expiry ON blocks (expires);
CREATE TABLE IF NOT EXISTS slots (
    key BLOB PRIMARY KEY, block INTEGER, slot INTEGER, tokens INTEGER, checksum INTEGER
) WITHOUT ROWID;
"""


class Damaged(sqlite3.DatabaseError):
    """A vector is not what was written."""


class BlockFiles:
    """Its methods raise sqlite3.DatabaseError or OSError. The caller commits."""

    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = db, folder
        self._dropped: list[int] = []
        folder.mkdir(mode=0o700, exist_ok=True)
        sizes: dict[int, int] = dict(db.execute("SELECT id, size FROM blocks"))
        self.size = sum(sizes.values())
        for name in set(os.listdir(folder)) - set(map(str, sizes)):  # Left by a crash.
            (folder / name).unlink()

    def add(self, block: Block) -> None:
        common, width, size = block.common, block.width, len(block.vectors)
        head, expires = write_answer(common), held_until(at=common.at, until=common.until)
        about = common.flight, common.partition, common.tenant, common.model, common.at, expires
        added = self._db.execute(
            "INSERT OR IGNORE INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
            (*about, size, width, head, block.keys),
        )
        if added.rowcount:
            number, replaced = added.lastrowid, set[bytes]()
            (self._folder / str(number)).write_bytes(block.vectors)
            self.size += size
        else:  # The topic is being read again, so older answers may have taken its keys back.
            query = "SELECT id FROM blocks WHERE name = ?"
            (number,) = self._db.execute(query, (common.flight,)).fetchone()
            replaced = self._answered_after(common.at, _split(block.keys))
        vectors, start = memoryview(block.vectors), crc32(head)
        rows = [
            (key, number, slot, tokens, _checksum(start, key, vectors[slot * width :][:width]))
            for slot, (key, tokens) in enumerate(zip(_split(block.keys), block.tokens, strict=True))
            if key not in replaced
        ]
        self._db.executemany("REPLACE INTO slots VALUES (?, ?, ?, ?, ?)", rows)
        self._db.execute(f"DELETE FROM answers WHERE key IN {marks(rows)}", [r[0] for r in rows])

    def _answered_after(self, at: float, keys: list[bytes]) -> set[bytes]:
        query = f"at > ? AND key IN {marks(keys)}"
        return {
            key
            for table in ("answers", "slots JOIN blocks ON id = block")
            for (key,) in self._db.execute(f"SELECT key FROM {table} WHERE {query}", (at, *keys))
        }

    def find(self, keys: Sequence[bytes]) -> dict[str, Answer]:
        query = f"SELECT block, slot, key, tokens, checksum FROM slots WHERE key IN {marks(keys)}"
        found: dict[str, Answer] = {}
        for number, rows in groupby(sorted(self._db.execute(query, keys)), itemgetter(0)):
            query = "SELECT width, common FROM blocks WHERE id = ?"
            try:
                width, head = self._db.execute(query, (number,)).fetchone()
                common, start = read_answer(head), crc32(head)
                with open(f"{self._folder}/{number}", "rb", buffering=0) as file:
                    for _, slot, key, tokens, checksum in rows:
                        vector, name = os.pread(file.fileno(), width, slot * width), key.hex()
                        if _checksum(start, key, vector) != checksum:
                            raise Damaged
                        found[name] = answer_in(
                            common, slot=slot, key=name, vector=vector, tokens=tokens
                        )
            except (FileNotFoundError, TypeError, ValueError) as error:
                raise Damaged from error
        return found

    def supersede(self, keys: Sequence[bytes]) -> None:
        """These have later answers of their own."""
        if self.size:
            self._db.executemany("DELETE FROM slots WHERE key = ?", [(key,) for key in keys])

    def drop_some(self, condition: str, values: Mapping[str, object]) -> bool:
        """One step of a deletion. Whether it found anything. Then commit, and `delete_files`."""
        query = f"SELECT id, size, keys FROM blocks WHERE {condition} LIMIT 4"
        rows: list[tuple[int, int, bytes]] = self._db.execute(query, values).fetchall()
        for number, size, keys in rows:
            slots = [(key, number) for key in _split(keys)]
            self._db.executemany("DELETE FROM slots WHERE key = ? AND block = ?", slots)
            self._db.execute("DELETE FROM blocks WHERE id = ?", (number,))
            self._dropped.append(number)
            self.size -= size
        return bool(rows)

    def evict_one(self) -> bool:
        """At random, which a key's hash does."""
        pick = "id = (SELECT block FROM slots WHERE key >= :key LIMIT 1)"
        return self.drop_some(pick, {"key": os.urandom(4)}) or self.drop_some(
            "id = (SELECT min(id) FROM blocks)", {}
        )

    def delete_files(self) -> None:
        while self._dropped:
            (self._folder / str(self._dropped.pop())).unlink(missing_ok=True)


def marks(values: Sequence[object]) -> str:
    return f"({','.join('?' * len(values))})"


def _split(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


def _checksum(start: int, key: bytes, vector: bytes | memoryview) -> int:
    return crc32(vector, crc32(key, start))
