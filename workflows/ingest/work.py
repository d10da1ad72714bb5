"""The work folder beside OUT: the answers so far, and those that a finished run carries over.

An answer is kept under its request's fingerprint, never under its place in the file. So a changed
row, model or route finds nothing stale, and an unchanged one is never paid for again.
"""

from __future__ import annotations

import mmap
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...schemas.settings.environment import SetupError
from ...schemas.settings.fields import DAY_S
from ...schemas.stored.tally import FILE_CALLER
from .numbering import DIGEST, Mask, Numbering, Numbers, digests_of

# A model may change under its name, and nothing in an answer shows that.
CARRIED_S = 30 * DAY_S
# The system maps far more than each vector, so what it has mapped is let go after this many.
_MAPPED_ROWS = 256
_FORMAT = 2
_INDEX, _BODIES = "index.sqlite", "bodies"

# An entry's states. A carried answer comes from a run that finished.
EMPTY, FAILED, ANSWERED, CARRIED = range(4)
_ENTRY = np.dtype(
    [
        ("key", DIGEST),
        ("at", "<f8"),
        ("start", "<i8"),  # In the file of bodies. A failure's begins with its fault, on one line.
        ("size", "<u4"),
        ("tokens", "<u4"),
        ("status", "<u2"),
        ("model", "<u4"),  # Its row in the table of models.
        ("state", "u1"),
        ("wanted", "?"),  # By a row of this run.
        ("lasting", "?"),  # This run may carry it over.
    ]
)
Entries = NDArray[np.void]


class StoredReply(NamedTuple):
    """What is kept of one request's reply."""

    status: int
    tokens: int
    model: str
    error: str  # A `Fault` as JSON, if it failed.
    body: bytes  # For an embedding, the packed vector.


class Wanted(NamedTuple):
    """What the folder knows of some keys."""

    slots: Numbers  # Where each one's entry is.
    first: Mask  # No earlier row of this run has it.
    missing: Mask  # It is the first, and has no answer yet.


class WorkFolder:
    """A file of bodies that only grows, and an entry for each. SQLite holds the entries in blocks.

    One thread fetches. Another may call `entries`, `reply` and `vectors` meanwhile.
    """

    def __init__(self, folder: Path, *, fresh: bool = False) -> None:
        """With `fresh`, it keeps only the answers of a run that was interrupted."""
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._db = _open(folder)
        run = self._db.execute("SELECT caller, next_offset, size, bodies FROM run").fetchone()
        self.caller: str = run[0]
        self.next_offset: int | None = run[1]  # Replies before it are stored. None: none is due.
        self._size: int = run[2]
        self._bodies_name: str = run[3]
        self._bodies = (folder / self._bodies_name).open("a+b", buffering=2**20)
        if self._bodies.tell() < self._size:
            raise SetupError(f"{folder} is damaged. Delete it.")
        self._bodies.truncate(self._size)
        self._models = [name for (name,) in self._db.execute("SELECT name FROM models")]
        self._numbering, self._entries = Numbering(), np.zeros(0, _ENTRY)
        self._changing = threading.Lock()
        self._arrived: list[tuple[str, float, StoredReply]] = []
        self._unsaved: list[Entries] = []
        self._saver, self._saving = ThreadPoolExecutor(1), Future[None]()
        self._saving.set_result(None)
        if fresh and self.next_offset is None:
            self._db.execute("DELETE FROM blocks")  # It counts from the first save.
            self.caller = _new_caller()
        self._load(carried_since=np.inf if fresh else time.time() - CARRIED_S)

    def _load(self, carried_since: float) -> None:
        for (block,) in self._db.execute("SELECT entries FROM blocks ORDER BY rowid"):
            entries = np.frombuffer(block, _ENTRY)
            expired = (entries["state"] == CARRIED) & (entries["at"] < carried_since)
            entries = entries[(entries["state"] != FAILED) & ~expired]  # They get another try.
            slots = self._slots(entries["key"])
            self._entries[slots] = entries
        self._entries["wanted"] = False

    def _slots(self, digests: NDArray[Any]) -> Numbers:
        slots, _ = self._numbering.number(digests)
        with self._changing:
            if (count := self._numbering.count) > len(self._entries):
                grown = np.zeros(count * 3 // 2, _ENTRY)
                grown[: len(self._entries)] = self._entries
                self._entries = grown
        return slots

    # Fetching

    def want(self, keys: Sequence[str], *, purged_at: Any, lasting: Any) -> Wanted:
        """Note the keys of some rows. An answer from before `purged_at` is forgotten, and so is a
        carried one unless it is `lasting`. Each of those is one value, or one for each key."""
        self.flush()
        slots = self.slots_of(keys)
        entries = self._entries[slots]
        first = np.zeros(len(slots), np.bool_)
        first[np.unique(slots, return_index=True)[1]] = True
        first &= ~entries["wanted"]
        purged = (entries["at"] <= purged_at) & (np.asarray(purged_at) > 0)
        stale = purged | ((entries["state"] == CARRIED) & np.logical_not(lasting))
        entries["state"][stale], entries["wanted"], entries["lasting"] = EMPTY, True, lasting
        with self._changing:
            self._entries[slots[first]] = entries[first]
        return Wanted(slots=slots, first=first, missing=first & (entries["state"] == EMPTY))

    @property
    def is_resumed(self) -> bool:
        """Whether it has answers from a run that did not finish."""
        return ANSWERED in self._entries["state"]

    def slots_of(self, keys: Sequence[str]) -> Numbers:
        return self._slots(digests_of(keys))

    def put(self, key: str, at: float, stored: StoredReply) -> None:
        """It counts from the next `flush`. A key keeps the first reply that it gets."""
        self._arrived.append((key, at, stored))

    def flush(self) -> None:
        arrived, self._arrived = self._arrived, []
        if not arrived:
            return
        digests = digests_of(key for key, _, _ in arrived)
        slots = self._slots(digests)
        firsts = np.sort(np.unique(slots, return_index=True)[1])
        places = firsts[self._entries["state"][slots[firsts]] == EMPTY]
        arrived = [arrived[int(place)] for place in places.tolist()]
        replies = [stored for _, _, stored in arrived]
        bodies = [f"{r.error}\n".encode() + r.body if r.error else r.body for r in replies]
        self._bodies.writelines(bodies)
        self._bodies.flush()
        self._models += {each.model for each in replies}.difference(self._models)
        entries = self._entries[slots[places]]
        entries["key"], entries["at"] = digests[places], [at for _, at, _ in arrived]
        entries["size"] = list(map(len, bodies))
        entries["start"] = _starts(entries, self._size)
        entries["tokens"] = [each.tokens for each in replies]
        entries["status"] = [each.status for each in replies]
        entries["model"] = [self._models.index(each.model) for each in replies]
        entries["state"] = [FAILED if each.error else ANSWERED for each in replies]
        self._size += int(entries["size"].sum())
        self._unsaved.append(entries)
        with self._changing:
            self._entries[slots[places]] = entries

    def save(self, *, wait: bool = True) -> None:
        """Put every answer so far on disk, with the offset that they reach.

        Without `wait`, a thread does it, unless that is still busy with the last save.
        """
        if not wait and not self._saving.done():
            return
        self._saving.result()
        self.flush()
        blocks, self._unsaved = self._unsaved, []
        run = self.caller, self.next_offset, self._size, self._bodies_name
        self._saving = self._saver.submit(self._commit, blocks, list(self._models), run)
        if wait:
            self._saving.result()

    def _commit(self, blocks: list[Entries], models: list[str], run: tuple[object, ...]) -> None:
        os.fsync(self._bodies.fileno())  # Before an entry may point into it.
        if blocks:
            self._db.execute("INSERT INTO blocks VALUES (?)", (np.concatenate(blocks).tobytes(),))
        self._db.executemany("INSERT OR IGNORE INTO models VALUES (?, ?)", enumerate(models))
        self._db.execute("UPDATE run SET caller = ?, next_offset = ?, size = ?, bodies = ?", run)
        self._db.commit()

    # Writing OUT

    def entries(self, slots: Numbers) -> Entries:
        with self._changing:
            return self._entries[slots]

    def reply(self, entry: np.void) -> StoredReply:
        error, body = b"", os.pread(self._bodies.fileno(), int(entry["size"]), int(entry["start"]))
        if entry["state"] == FAILED:
            error, _, body = body.partition(b"\n")
        return StoredReply(
            status=int(entry["status"]),
            tokens=int(entry["tokens"]),
            model=self._models[int(entry["model"])],
            error=error.decode(),
            body=body,
        )

    def vectors(self, entries: Entries) -> NDArray[np.float32]:
        """A row for each entry. There must be some, and all of one size."""
        size = int(entries["size"][0])
        # Mapped, because a read for each vector would wait for Python's lock each time.
        mapped = mmap.mmap(self._bodies.fileno(), 0, access=mmap.ACCESS_READ)
        windows = sliding_window_view(np.frombuffer(mapped, np.uint8), size)
        vectors = np.empty((len(entries), size), np.uint8)
        for first in range(0, len(entries), _MAPPED_ROWS):
            rows = slice(first, first + _MAPPED_ROWS)
            vectors[rows] = windows[entries["start"][rows]]
            mapped.madvise(mmap.MADV_DONTNEED)
        return vectors.view("<f4")

    # Ending

    def forget(self, slots: Sequence[int], *, at_once: bool) -> None:
        """Ask for these again in the next run, or else in the first one after this has finished."""
        field, value = ("state", EMPTY) if at_once else ("lasting", False)
        self._entries[field][list(slots)] = value

    def close(self, *, finished: bool) -> bool:
        """Keep what the next run can use, and say whether there is any. If not, the folder goes."""
        with closing(self._db), self._bodies, self._saver:
            self._saving.exception()
            self.flush()
            entries = self._entries[self._entries["state"] >= ANSWERED]
            if finished:
                entries = entries[
                    entries["lasting"] & (entries["wanted"] | (entries["state"] == CARRIED))
                ]
                entries["state"] = CARRIED
                self.caller, self.next_offset = _new_caller(), None
            elif self.next_offset is None:
                # A file with a bad row never succeeds, and its answers must grow old all the same.
                entries = entries[~(entries["wanted"] & (entries["at"] < time.time() - CARRIED_S))]
            keep = bool(len(entries)) or self.next_offset is not None
            if keep:
                self._replace_entries(entries, compact=finished)
            for path in (*self.folder.glob(f"{_BODIES}*"), *self.folder.glob(f"{_INDEX}*")):
                if not keep or (path.name.startswith(_BODIES) and path.name != self._bodies_name):
                    path.unlink(missing_ok=True)
        with suppress(OSError):  # It is kept, or someone else's files are in it.
            self.folder.rmdir()
        return keep

    def _replace_entries(self, entries: Entries, *, compact: bool) -> None:
        if compact and (size := int(entries["size"].sum())) < self._size:
            # Under a new name, so that a crash leaves the old entries with the old bodies.
            name = f"{_BODIES}-{secrets.token_hex(4)}"
            with (self.folder / name).open("wb") as file:
                file.writelines(self.reply(entry).body for entry in entries)
                file.flush()
                os.fsync(file.fileno())
            entries["start"] = _starts(entries, 0)
            self._bodies_name, self._size = name, size
        self._db.execute("DELETE FROM blocks")
        parts = np.array_split(entries, 1 + len(entries) // 2**20)  # SQLite limits a value's size.
        self._db.executemany("INSERT INTO blocks VALUES (?)", ((p.tobytes(),) for p in parts))
        run = self.caller, self.next_offset, self._size, self._bodies_name
        self._commit([], self._models, run)

    def abandon(self) -> None:
        """Close it as it was found."""
        with closing(self._db), self._bodies, self._saver:
            pass


def _starts(entries: Entries, first: int) -> Numbers:
    sizes = entries["size"].astype(np.int64)
    return first + np.cumsum(sizes) - sizes


def _new_caller() -> str:
    """Under an old name, a worker would take a new request for a copy of an old one."""
    return f"{FILE_CALLER}{secrets.token_hex(8)}"


def _open(folder: Path) -> sqlite3.Connection:
    db = sqlite3.connect(folder / _INDEX, timeout=0, check_same_thread=False)
    try:
        # The lock lasts as long as the process, so two runs never write one OUT.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > _FORMAT:
            raise SetupError(f"{folder} is from a newer version of Carpool. Delete it.")
        if found < _FORMAT:
            _make_tables(db, has_format_1=found == 1)
        db.commit()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise SetupError(f"Another run is using {folder}") from None
        raise
    return db


def _make_tables(db: sqlite3.Connection, *, has_format_1: bool) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS run (caller TEXT, next_offset INTEGER, size INTEGER)")
    db.execute(f"ALTER TABLE run ADD COLUMN bodies TEXT DEFAULT '{_BODIES}'")
    if not db.execute("SELECT 1 FROM run").fetchone():
        db.execute("INSERT INTO run (caller, size) VALUES (?, 0)", (_new_caller(),))
    db.execute("CREATE TABLE blocks (entries BLOB)")
    db.execute("CREATE TABLE models (number INTEGER PRIMARY KEY, name TEXT)")
    if has_format_1:  # It had a row for each answer, and the same file of bodies.
        models: dict[str, int] = {}
        query = "SELECT key, at, start, size, tokens, status, model FROM answers WHERE error = ''"
        answers = db.execute(query)
        while rows := answers.fetchmany(2**16):
            entries = [
                (key, *row[1:6], models.setdefault(row[6], len(models)), ANSWERED, False, False)
                for key, row in zip(digests_of(row[0] for row in rows), rows, strict=True)
            ]
            db.execute("INSERT INTO blocks VALUES (?)", (np.array(entries, _ENTRY).tobytes(),))
        db.executemany("INSERT INTO models VALUES (?, ?)", enumerate(models))
        db.execute("DROP TABLE answers")
    db.execute(f"PRAGMA user_version = {_FORMAT}")
