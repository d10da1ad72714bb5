"""A worker's SQLite copy of `results.kept`. It can be deleted at any time, and is then rebuilt."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from zlib import crc32

from filelock import FileLock, Timeout

from ...schemas.events.landmarks import Landmark
from ...schemas.settings.environment import SetupError
from ...schemas.stored.answer import Answer
from ...schemas.stored.blocks import Block
from ...schemas.stored.cache import held_until
from ...schemas.stored.control import Purge
from ...schemas.stored.results import Mark, Result, read_result, write_result
from ...transport.disk import full_disk
from ..core.state.store import IndexLost
from . import index_blocks
from .index_blocks import BlockFiles, Damaged, marks

# An index in any other format is rebuilt from the topic.
_FORMAT = 2
_EVICTED_BYTES = 2**18
_SHRINKABLE_BYTES = 2**24
# A smaller block is not worth a file, so each of its vectors gets a row.
_FILE_BYTES = 2**15
# One step of a long deletion, after which requests have their turn.
_STEP_ROWS, _STEP_BYTES = 500, 2**21
# SQLite does not notice damage inside a long value, so each has a checksum.
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -32000;
PRAGMA wal_autocheckpoint = 10000;
PRAGMA journal_size_limit = 67108864;
CREATE TABLE IF NOT EXISTS answers (
    key BLOB UNIQUE NOT NULL, partition INTEGER, tenant TEXT, model TEXT, at REAL, expires REAL,
    pinned INTEGER, checksum INTEGER, value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_expiry ON answers (expires);
CREATE TABLE IF NOT EXISTS positions (
    partition INTEGER PRIMARY KEY, offset INTEGER, checksum INTEGER
);
CREATE TABLE IF NOT EXISTS source (name TEXT);
"""
_GET = "SELECT key, value, checksum FROM answers WHERE key = ?"
_PUT = """
INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET
    model = excluded.model, at = excluded.at, expires = excluded.expires,
    pinned = excluded.pinned, checksum = excluded.checksum, value = excluded.value
"""
_EVICT = """
DELETE FROM answers WHERE rowid IN (
    SELECT rowid FROM answers WHERE NOT pinned AND rowid >= coalesce(
        (SELECT rowid FROM answers WHERE key >= ? ORDER BY key LIMIT 1), 0
    ) ORDER BY rowid LIMIT ?
)
"""
_EXPIRED = "SELECT rowid, length(value), 1 FROM answers WHERE expires < ? LIMIT ?"
_PURGED = """NOT pinned AND at <= :at
    AND coalesce(:tenant, tenant) = tenant AND coalesce(:model, model) = model"""


class SqliteIndex:
    """Any method raises SetupError if the disk is full. Damage empties the index."""

    def __init__(
        self, folder: Path, source: str, max_bytes: int, on_lost: Callable[[], None] = lambda: None
    ) -> None:
        """`source` names the cluster and topic. An index of any other is thrown away."""
        self._folder, self._source = folder, f"{_FORMAT} {source}"
        self._max_bytes, self._on_lost = max_bytes, on_lost
        self._pending: dict[str, tuple[Answer | Mark, bytes]] = {}
        self._pending_blocks: list[Block] = []
        self._pending_slots: dict[str, tuple[Block, int]] = {}
        self._purges: list[Purge] = []  # In force, though their rows are not all deleted yet.
        self.changed = False
        self.generation = 0  # Goes up whenever it is emptied.
        with self._naming_a_full_disk():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock, self._path = _free_slot(folder)
            try:
                self._db = self._open()
            except sqlite3.DatabaseError:
                self._db = self._recreate()

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path)
        try:
            db.executescript(_SCHEMA + index_blocks.SCHEMA)
            with db:
                db.execute(
                    "INSERT INTO source SELECT ? WHERE NOT EXISTS (SELECT 1 FROM source)",
                    (self._source,),
                )
            if db.execute("SELECT name FROM source").fetchone() != (self._source,):
                raise sqlite3.DatabaseError("another source")
            self._blocks = BlockFiles(db, self._path.with_suffix(".vectors"))
        except sqlite3.DatabaseError:
            db.close()
            raise
        return db

    def _recreate(self) -> sqlite3.Connection:
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        return self._open()

    @contextmanager
    def _naming_a_full_disk(self) -> Generator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            if full := full_disk(self._folder):
                raise SetupError(f"The index cannot be written. {full}") from error
            raise

    @contextmanager
    def _transaction(self) -> Generator[None]:
        try:
            with self._naming_a_full_disk(), self._db:
                yield
            self._blocks.delete_files()
        except sqlite3.DatabaseError:
            self._start_again()

    def _start_again(self) -> None:
        self._db.close()
        with self._naming_a_full_disk():
            self._db = self._recreate()
        self.generation += 1
        self._on_lost()

    def close(self) -> None:
        with suppress(SetupError):  # The topic has it all.
            self.write()
        self._db.close()
        self._lock.release()

    # Answers

    def get(self, key: str) -> Answer | Mark | None:
        return self.get_many([key]).get(key)

    def get_mark(self, key: str) -> Mark | None:
        """Several are looked up for each event, and none is in a block or ever purged."""
        if pending := self._pending.get(key):
            found = pending[0]
        else:
            try:
                row = self._db.execute(_GET, (bytes.fromhex(key),)).fetchone()
                found = row and _checked(*row)
            except sqlite3.DatabaseError:
                self._start_again()
                raise IndexLost from None
        return found if isinstance(found, Mark) else None

    def get_many(self, keys: Sequence[str]) -> dict[str, Answer | Mark]:
        found: dict[str, Answer | Mark] = {}
        unseen: list[bytes] = []
        for key in keys:
            if pending := self._pending.get(key):
                found[key] = pending[0]
            elif slot := self._pending_slots.get(key):
                found[key] = slot[0].answer(slot[1], key)
            else:
                unseen.append(bytes.fromhex(key))
        try:
            found |= self._read(unseen)
        except sqlite3.DatabaseError:
            self._start_again()
            raise IndexLost from None
        for purge in self._purges:
            found = {
                key: each
                for key, each in found.items()
                if isinstance(each, Mark) or not purge.covers(each)
            }
        return found

    def _read(self, keys: list[bytes]) -> dict[str, Answer | Mark]:
        if not keys:
            return {}
        found: dict[str, Answer | Mark] = {**self._blocks.find(keys)} if self._blocks.size else {}
        query = f"SELECT key, value, checksum FROM answers WHERE key IN {marks(keys)}"
        for key, value, checksum in self._db.execute(query, keys).fetchall():
            if isinstance(result := _checked(key, value, checksum), Answer | Mark):
                found[key.hex()] = result
        return found

    def all_keys(self) -> Iterator[str]:
        """Of what has been written, always in the same order."""
        query = "SELECT key FROM answers UNION SELECT key FROM slots ORDER BY key"
        return (key.hex() for (key,) in self._db.execute(query))

    def put(self, result: Answer | Mark, value: bytes) -> None:
        self._pending[result.key] = result, value
        self.changed = True

    def put_block(self, block: Block) -> None:
        if len(block.vectors) < _FILE_BYTES:
            for answer in block.answers():
                self.put(answer, write_result(answer))
            return
        self._pending_blocks.append(block)
        for slot, key in enumerate(block.fingerprints):
            self._pending_slots[key] = block, slot
            self._pending.pop(key, None)
        self.changed = True

    def write(self) -> None:
        """Store what has been put, in one transaction, and keep within the cap."""
        if not self._pending and not self._pending_blocks:
            return
        rows = [_row(result, value) for result, value in self._pending.values()]
        size = sum(len(value) for _, value in self._pending.values())
        with self._transaction():
            for block in self._pending_blocks:
                self._blocks.add(block)
            self._db.executemany(_PUT, rows)
            answers = (each for each, _ in self._pending.values() if isinstance(each, Answer))
            self._blocks.supersede([bytes.fromhex(each.key) for each in answers])
            self._make_room(size // len(rows) if rows else _EVICTED_BYTES)
        self._pending, self._pending_blocks, self._pending_slots = {}, [], {}

    def _make_room(self, row_bytes: int) -> None:
        """Evict at random: with the oldest first, a scan a little too large would always miss.

        Keys are hashes, so one picks a place. Its neighbours go too, which frees whole pages.
        """
        run, misses = 1 + min(_EVICTED_BYTES, self._max_bytes // 50) // row_bytes, 0
        while (size := self.size()) > self._max_bytes and misses < 3:
            if 2 * self._blocks.size > size and self._blocks.evict_one():
                continue
            start = os.urandom(4) if misses < 2 else None
            evicted = self._db.execute(_EVICT, (start, run)).rowcount
            misses += not evicted and not (start is None and self._blocks.evict_one())

    def size(self) -> int:
        pragmas = ("page_count", "freelist_count", "page_size")
        pages, free, size = (self._db.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
        return (pages - free) * size + self._blocks.size

    # Deleting. Each of these gives way between its steps, and does nothing unless it is iterated.

    def purge(self, purge: Purge) -> None:
        """Takes effect at once. `sweep` frees the space."""
        self._purges.append(purge)

    def sweep(self) -> Iterator[None]:
        while self._purges:
            self.write()
            purge = self._purges[0]
            values = {"at": purge.at, "tenant": purge.tenant, "model": purge.model}
            yield from self._delete_where(_PURGED, values)
            del self._purges[0]
            if not purge.tenant and not purge.model:
                self._shrink()

    def _shrink(self) -> None:
        """Deleted rows stay in the file until it is written anew, which holds up the worker."""
        with self._transaction():
            if self.size() < _SHRINKABLE_BYTES:
                self._db.execute("VACUUM")
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def expire(self, now: float) -> Iterator[None]:
        while self._delete_some(_EXPIRED, (now, _STEP_ROWS)) is not None:
            yield
        yield from self._delete_blocks("expires < :now", {"now": now})

    def forget(self, partition: int) -> Iterator[None]:
        yield from self._delete_where("partition = :partition", {"partition": partition})

    def _delete_where(self, condition: str, values: Mapping[str, object]) -> Iterator[None]:
        query = f"""SELECT rowid, length(value), {condition} FROM answers
            WHERE rowid > :after ORDER BY rowid LIMIT {_STEP_ROWS}"""
        after = 0
        while (after := self._delete_some(query, {**values, "after": after})) is not None:
            yield
        yield from self._delete_blocks(condition, values)

    def _delete_blocks(self, condition: str, values: Mapping[str, object]) -> Iterator[None]:
        found = True
        while found:
            found = False
            with self._transaction():
                found = self._blocks.drop_some(condition, values)
            yield

    def _delete_some(
        self, query: str, values: Mapping[str, object] | tuple[object, ...]
    ) -> int | None:
        """`query` gives rows' ids, sizes and whether they go. Returns the last id looked at."""
        last, deleted_bytes = None, 0
        with self._transaction():
            for last, size, unwanted in self._db.execute(query, values).fetchall():
                if unwanted:
                    self._db.execute("DELETE FROM answers WHERE rowid = ?", (last,))
                    if (deleted_bytes := deleted_bytes + size) > _STEP_BYTES:
                        break
        return last

    # How much of the topic it holds

    def positions(self) -> dict[int, Landmark]:
        """By partition, the last record of the topic that is known to be in the index."""
        rows: list[tuple[int, int, int]] = []
        with self._transaction():
            rows = self._db.execute("SELECT * FROM positions").fetchall()
        return {partition: Landmark(offset, checksum) for partition, offset, checksum in rows}

    def advance(self, positions: Mapping[int, Landmark], generation: int) -> None:
        """Does nothing if the index has been emptied since that generation."""
        self.write()
        if generation == self.generation:
            rows = [(number, each.offset, each.checksum) for number, each in positions.items()]
            with self._transaction():
                self._db.executemany("REPLACE INTO positions VALUES (?, ?, ?)", rows)


def _checksum(key: bytes, value: bytes) -> int:
    return crc32(value, crc32(key))


def _checked(key: bytes, value: object, checksum: int) -> Result:
    if not isinstance(value, bytes) or _checksum(key, value) != checksum:
        raise Damaged
    return read_result(value)


def _row(result: Answer | Mark, value: bytes) -> tuple[object, ...]:
    key, expires = bytes.fromhex(result.key), held_until(at=result.at, until=result.until)
    model = result.model if isinstance(result, Answer) else ""
    about = result.partition, result.tenant, model, result.at, expires, result.pinned
    return key, *about, _checksum(key, value), value


def _free_slot(folder: Path) -> tuple[FileLock, Path]:
    """Workers that share a data folder each take an index of their own."""
    for slot in count():
        lock = FileLock(folder / f"{slot}.lock", blocking=False)
        with suppress(Timeout):
            lock.acquire()
            return lock, folder / f"{slot}.sqlite"
    raise AssertionError
