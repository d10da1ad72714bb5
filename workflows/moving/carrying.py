"""Carrying unfinished work, so that the new topics look as if a worker had stopped on them.

What rows name is copied first, and the offsets are committed after it. The rows are then written
with the new offsets. What was parked or never read follows the commit, as new requests.

With the same number of partitions, everything keeps its partition. With another, children are left
behind, since each names its ticket's partition, and only their replies are carried. Each ticket
then probes for the others, and sends them again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import FORWARDED, Headers, Record
from ...streams.core.router import child_reply_in
from ...streams.core.state.rows import HeldEntry, RowData, write_row
from ..disk.finished import FILLER
from .copying import Copier, Origin, Side, origin_of
from .unfinished import WORK, Place, Unfinished, is_column

_REPLIES_PER_ROW = 1000

_Offsets = dict[tuple[int, int, int], int]  # Of each copy, by its partition and its old place.


class Carrier:
    def __init__(self, work: Unfinished, new: Side, counts: Counter[str]) -> None:
        self._work, self._new, self._counts = work, new, counts

    async def carry(self) -> None:
        new = self._new
        copier = await Copier.open(new, new.connection.topics.requests)
        homes: defaultdict[Place, set[int]] = defaultdict(set)
        for (number, _), row in self._work.rows.items():
            for entry in row.flights.values():
                for offset in (entry.first, *(each.offset for each in entry.waiters)):
                    homes[number, offset].add(self._work.home(number, entry.key))
        held = {
            place: each for place, each in self._work.held.items() if each[1] in self._work.tickets
        }
        for place, (_, ticket) in held.items():
            homes[place].add(self._work.home(place[0], ticket))
        for number in self._work.numbers:
            named = [offset for own, offset in homes if own == number]
            async for record in self._work.fetch(number, named):
                for home in homes[number, record.offset]:
                    await _copy(copier, "named", record, home, record.headers)
        await new.outbox.flush()

        offsets: _Offsets = {}
        async for copy in new.everything(new.connection.topics.requests):
            if (origin := origin_of(copy)) and origin.stage == "named":
                offsets[copy.partition, origin.partition, origin.offset] = copy.offset
        self._write_flights(offsets)
        self._write_held(held, offsets)
        topics, after = new.connection.topics, {place[0]: at + 1 for place, at in offsets.items()}
        await new.commit(topics.group, topics.requests, after)
        deliveries = {ticket for _, ticket in held.values()} - self._flight_keys()
        self._counts["unfinished"] += len(self._work.flight_ids) + len(deliveries)
        await self._carry_as_new(self._work.unread(), copier)

    async def carry_late(self, read_to: list[int]) -> bool:
        """What producers have written to the old topic since. Returns whether there was any."""
        if late := await self._work.late(read_to):
            copier = await Copier.open(self._new, self._new.connection.topics.requests)
            await self._carry_as_new(late, copier)
        return late is not None

    def _flight_keys(self) -> set[str]:
        return {entry.key for row in self._work.rows.values() for entry in row.flights.values()}

    def _write_flights(self, offsets: _Offsets) -> None:
        for (number, key), row in self._work.rows.items():
            rows: dict[int, RowData] = {}
            if row.batches and self._work.in_place:
                rows[number] = RowData(v=1, options=row.options, batches=row.batches)
            for flight_id, entry in row.flights.items():
                home = self._work.home(number, entry.key)
                own = rows.setdefault(home, RowData(v=1, options=row.options))
                waiters = [
                    replace(w, offset=offsets[home, number, w.offset]) for w in entry.waiters
                ]
                first = offsets[home, number, entry.first]
                own.flights[flight_id] = replace(entry, first=first, waiters=waiters, lease_until=0)
            for home, own in rows.items():
                _write_row(self._new, home, key.replace(b"/", b"-"), own)

    def _write_held(self, held: dict[Place, tuple[HeldEntry, str]], offsets: _Offsets) -> None:
        by_home: defaultdict[int, list[HeldEntry]] = defaultdict(list)
        for place, (entry, ticket) in sorted(held.items()):
            home = self._work.home(place[0], ticket)
            by_home[home].append(replace(entry, offset=offsets[home, *place], value=None))
        for home, entries in by_home.items():
            for at in range(0, len(entries), _REPLIES_PER_ROW):
                row = RowData(v=1, held=entries[at : at + _REPLIES_PER_ROW])
                _write_row(self._new, home, b"held-%d" % at, row)

    async def _carry_as_new(self, records: AsyncGenerator[Record], copier: Copier) -> None:
        """The worker that reads one forwards it, if its key has not already put it in its place."""
        async for record in records:
            if record.key == FILLER.encode() or child_reply_in(record):
                continue
            resolved = self._work.options_of(record)
            if self._work.in_place:
                await _copy(copier, "unread", record, record.partition, record.headers)
            elif not _is_left_behind(record):
                key = (resolved and resolved.ticket) or (record.key or b"").decode(errors="replace")
                headers = [each for each in record.headers if each[0] != FORWARDED]
                await _copy(
                    copier, "unread", record, self._work.home(record.partition, key), headers
                )
            self._counts["unfinished"] += bool(resolved and resolved.options.kind in WORK)


def _is_left_behind(record: Record) -> bool:
    try:
        _, caller, options, _, _, _ = wire.read_event(record.value or b"")
    except Refusal:
        return False  # It is refused on the new topics, as it would have been on the old.
    return caller.startswith(wire.TICKET) or is_column(options)


async def _copy(copier: Copier, stage: str, record: Record, home: int, headers: Headers) -> None:
    # Its deadline counts from its timestamp, which also names a ticket's children.
    await copier.copy(
        Origin(stage, record.partition, record.offset),
        partition=home,
        key=record.key,
        value=record.value,
        timestamp_ms=record.timestamp,
        headers=headers,
    )


def _write_row(new: Side, partition: int, name: bytes, row: RowData) -> None:
    """Under the same key in every run. As in the table, that begins with the partition."""
    key = b"%d/moved-%b" % (partition, name)
    new.outbox.send(new.connection.topics.journal, partition, key, write_row(row))
