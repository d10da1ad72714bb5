"""Carrying unfinished work, so that the new topics look as if a worker had stopped on them.

What rows name is copied first, and the offsets are committed after it. The rows are then written
with the new offsets. What was parked or never read follows the commit, as new requests.

With the same number of partitions, everything keeps its partition. With another, children are left
behind, since each names its ticket's partition, and only their replies are carried. Each ticket
then probes for the others, and sends them again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import FORWARDED, Headers, Made, Record, piece_of
from ...schemas.events.topics import partition_of
from ...schemas.planning.plan import ResolvedOptions
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.stored.answer import Answer
from ...streams.core.recovery.logs import result_in
from ...streams.core.router import child_reply_in, ticket_of
from ...streams.core.state.position import Bookmark, Commit
from ...streams.core.state.rows import FlightEntry, HeldEntry, RowData, write_row
from ...transport.reader import Reader
from ..disk.finished import FILLER
from ..disk.journal import live_rows
from .copying import Copier, Origin, Side, origin_of

_NOT_CLEAN = (
    "The last worker did not stop cleanly, so a request could be billed twice. Start Carpool on "
    "the old settings, let it serve for a minute, stop it with SIGTERM, and run this again."
)
_WORK = ("request", "event")  # As against cancels and polls.
_FETCH_BYTES = 8 * 2**20
_REPLIES_PER_ROW = 1000
# A row may name finished work for a few seconds.
_STALE_S = 60

Place = tuple[int, int]  # An old partition and offset.


class Unfinished:
    """What the old topics hold of it. `look` only reads."""

    def __init__(self, old: Side, new_count: int) -> None:
        self._old, self._topics = old, old.connection.topics
        self._planner = planner_for(old.cluster.policy)
        self._numbers = range(self._planner.policy.partitions)
        self._new_count, self._in_place = new_count, new_count == len(self._numbers)
        self.ends: dict[int, int] = {}  # Of `requests`.
        self.tenants: set[str] = set()
        self.flight_ids: set[str] = set()
        self.answers: list[Answer] = []  # That those flights have, in `results`.
        self._commits: dict[int, Commit] = {}
        self._rows: dict[tuple[int, bytes], RowData] = {}
        self._children: list[FlightEntry] = []
        self._tickets: set[str] = set()
        self._held: dict[Place, tuple[HeldEntry, str]] = {}  # With the key of each one's ticket.
        self._replied: set[tuple[str, str]] = set()  # The ticket and id of each child that has.
        self._parked: defaultdict[int, set[int]] = defaultdict(set)
        self._in_rows: set[Place] = set()

    async def look(self) -> None:
        """Raises SetupError unless it can all be carried with no call made twice."""
        self.ends = await self._old.reader.ends(self._topics.requests, self._numbers)
        await self._read_commits()
        await self._read_rows()
        self._check_batches()
        answered = await self._read_answers()
        unread_tickets = await self._survey_unread()
        for entry in self._children:
            for waiter in entry.callers:
                ticket = waiter.caller.rpartition(":")[2]
                is_paid = entry.may_have_acted or entry.id in answered
                has_replied = (ticket, waiter.id) in self._replied
                if is_paid and ticket in self._tickets | unread_tickets and not has_replied:
                    raise SetupError(_NOT_CLEAN)
        # Read as a new request, such a ticket would not wait for the reply that it has.
        if (unread_tickets - self._tickets) & {ticket for ticket, _ in self._replied}:
            raise SetupError(_NOT_CLEAN)

    def _check_batches(self) -> None:
        """A batch belongs to one partition, and finds its calls only there."""
        batches = (each for row in self._rows.values() for each in row.batches)
        waiting = {each.name for each in batches if each.step != "cleaning"}
        if waiting and not self._in_place:
            raise SetupError(
                f"Providers still have {len(waiting)} of Carpool's batches, which cannot be "
                f"divided. Keep kafka.partitions at {len(self._numbers)}, or take "
                '"batch" out of the routes\' economy and run Carpool until they have ended.'
            )

    def _home(self, number: int, key: str) -> int:
        """The new partition of what the old one, `number`, holds under this key."""
        return number if self._in_place else partition_of(key, self._new_count)

    async def _read_commits(self) -> None:
        reader, topics = self._old.reader, self._topics
        found: Any = await self._old.ask_of_groups(
            lambda admin: admin.list_consumer_group_offsets(topics.group)
        )
        self._commits = dict.fromkeys(self._numbers, Commit()) | {
            place.partition: Commit(max(0, at.offset), at.metadata or "")
            for place, at in found.items()
            if place.topic == topics.requests
        }
        marks = {number: Bookmark.of(commit) for number, commit in self._commits.items()}
        read = {number: each.landmarks for number, each in marks.items()}
        surviving = await reader.surviving(topics.requests, read)
        journal_ends = await reader.ends(topics.journal, marks)
        for number, each in marks.items():
            lost_rows = each.rows_lost or journal_ends[number] < each.journal_end
            if lost_rows or surviving[number] != each.landmarks:
                raise SetupError(_NOT_CLEAN)

    async def _read_rows(self) -> None:
        for number, _, key, row in await live_rows(self._old.reader, self._topics.journal):
            self._rows[number, key] = row
            self._sort_flights(number, row)
            for parked in row.parked:
                self._parked[number].update(parked.offsets)
            await self._note_held(number, row.held)

    def _sort_flights(self, number: int, row: RowData) -> None:
        """Leaves in the row only what is carried."""
        for flight_id, entry in list(row.flights.items()):
            self._in_rows.update((number, each.offset) for each in entry.waiters)
            if not self._in_place:
                children = [each for each in entry.waiters if each.caller.startswith(wire.TICKET)]
                self._children.append(replace(entry, waiters=children))
                entry.waiters = [w for w in entry.waiters if not w.caller.startswith(wire.TICKET)]
                if not entry.waiters or _is_column(row.options[entry.options]):
                    del row.flights[flight_id]
                    continue
            self.tenants.add(entry.tenant)
            self.flight_ids.add(entry.id)
            self._tickets.add(entry.key)

    async def _note_held(self, number: int, entries: list[HeldEntry]) -> None:
        by_offset = {each.offset: each for each in entries}
        self._in_rows.update((number, offset) for offset in by_offset)
        for entry in entries:
            if entry.value is not None:
                self._hold(entry.record(number), entry)
        named = [each.offset for each in entries if each.value is None]
        async for record in self._fetch(self._old.reader, number, named):
            if by_offset[record.offset].timestamp in (0, record.timestamp):
                self._hold(record, by_offset[record.offset])

    def _hold(self, record: Record, entry: HeldEntry) -> None:
        if reply := child_reply_in(record):
            self._held[record.partition, record.offset] = entry, ticket_of(reply)
            if reply.status != "part":
                self._replied.add((ticket_of(reply), reply.id))
        elif resolved := self._options_of(record):
            self._held[record.partition, record.offset] = entry, resolved.ticket
            self._tickets.add(resolved.ticket)
            self.tenants.add(resolved.tenant)

    async def _read_answers(self) -> set[str]:
        """The flights that were answered around the last commit, or after it."""
        reader, answered = self._old.reader, set[str]()
        at = {number: Bookmark.of(commit).at for number, commit in self._commits.items()}
        for topic in (self._topics.results, self._topics.kept):
            starts = await reader.offsets_at(topic, {n: each - _STALE_S for n, each in at.items()})
            async for run in reader.scan(topic, starts, await reader.ends(topic, at)):
                for record in run:
                    if not isinstance(answer := result_in(record), Answer):
                        continue
                    number = record.partition
                    # Only its old offsets tie it to requests that were read after the commit.
                    if (
                        answer.at > at[number]
                        and answer.joinable_before > self._commits[number].offset
                    ):
                        raise SetupError(_NOT_CLEAN)
                    answered.add(answer.flight)
                    if topic == self._topics.results and answer.flight in self.flight_ids:
                        self.answers.append(answer)
        return answered

    async def _survey_unread(self) -> set[str]:
        """Holds the children's replies among them, and returns the tickets that they begin."""
        tickets: set[str] = set()
        async for record in self._unread():
            if child_reply_in(record):
                self._hold(record, HeldEntry(record.offset, record.timestamp))
            elif (resolved := self._options_of(record)) and resolved.options.kind in _WORK:
                tickets.add(resolved.ticket)
                self.tenants.add(resolved.tenant)
        return tickets

    def _options_of(self, record: Record) -> ResolvedOptions | None:
        try:
            return self._planner.resolve_options(wire.read_event(record.value or b"")[2])
        except Refusal:
            return None

    async def _fetch(
        self, reader: Reader, number: int, offsets: Iterable[int]
    ) -> AsyncGenerator[Record]:
        """In order. One that Kafka lacks comes with no value, so that its loss is carried too."""
        wanted = sorted(set(offsets))
        while wanted:
            found = await reader.fetch(self._topics.requests, number, wanted[:1000], _FETCH_BYTES)
            del wanted[: len(found)]
            for offset, record in sorted(found.items()):
                yield record or Made(number, offset, timestamp=0, key=None, value=None)

    async def _unread(self) -> AsyncGenerator[Record]:
        """What is parked, and what follows the commits."""
        for number, commit in self._commits.items():
            parked = [offset for offset in self._parked[number] if offset < commit.offset]
            async for record in self._fetch(self._old.reader, number, parked):
                yield record
        async for record in self._from({n: each.offset for n, each in self._commits.items()}):
            if (record.partition, record.offset) not in self._in_rows:
                yield record

    async def _from(self, starts: dict[int, int]) -> AsyncGenerator[Record]:
        topic = self._topics.requests
        firsts = await self._old.reader.beginnings(topic, starts)
        starts = {number: max(start, firsts[number]) for number, start in starts.items()}
        async with Reader(self._old.connection) as rereader:
            async for run in self._old.reader.scan(topic, starts, self.ends, join=False):
                for record in run:
                    if not (piece := piece_of(record)):
                        yield record
                    elif piece[1] + 1 == piece[2]:  # Its first pieces may lie before the start.
                        async for whole in self._fetch(rereader, record.partition, [record.offset]):
                            yield whole

    # Writing

    async def carry(self, new: Side, counts: Counter[str]) -> None:
        copier = await Copier.open(new, new.connection.topics.requests)
        homes: defaultdict[Place, set[int]] = defaultdict(set)
        for (number, _), row in self._rows.items():
            for entry in row.flights.values():
                for offset in (entry.first, *(each.offset for each in entry.waiters)):
                    homes[number, offset].add(self._home(number, entry.key))
        held = {place: each for place, each in self._held.items() if each[1] in self._tickets}
        for place, (_, ticket) in held.items():
            homes[place].add(self._home(place[0], ticket))
        for number in self._numbers:
            named = [offset for own, offset in homes if own == number]
            async for record in self._fetch(self._old.reader, number, named):
                for home in homes[number, record.offset]:
                    await _copy(copier, "named", record, home, record.headers)
        await new.outbox.flush()

        offsets: dict[tuple[int, int, int], int] = {}  # By new partition and old place.
        async for copy in new.everything(new.connection.topics.requests):
            if (origin := origin_of(copy)) and origin.stage == "named":
                offsets[copy.partition, origin.partition, origin.offset] = copy.offset
        self._write_flights(new, offsets)
        self._write_held(new, held, offsets)
        topics, after = new.connection.topics, {place[0]: at + 1 for place, at in offsets.items()}
        await new.commit(topics.group, topics.requests, after)
        deliveries = {ticket for _, ticket in held.values()} - self._flight_keys()
        counts["unfinished"] += len(self.flight_ids) + len(deliveries)
        await self._carry_as_new(self._unread(), copier, counts)

    async def carry_late(self, new: Side, read_to: list[int], counts: Counter[str]) -> bool:
        """What producers have written to the old topic since. Returns whether there was any."""
        self.ends = await self._old.reader.ends(self._topics.requests, self._numbers)
        if all(self.ends[number] <= offset for number, offset in enumerate(read_to)):
            return False
        copier = await Copier.open(new, new.connection.topics.requests)
        late = self._from(dict(enumerate(read_to)))
        await self._carry_as_new(late, copier, counts)
        return True

    def _flight_keys(self) -> set[str]:
        return {entry.key for row in self._rows.values() for entry in row.flights.values()}

    def _write_flights(self, new: Side, offsets: dict[tuple[int, int, int], int]) -> None:
        for (number, key), row in self._rows.items():
            rows: dict[int, RowData] = {}
            if row.batches and self._in_place:
                rows[number] = RowData(v=1, options=row.options, batches=row.batches)
            for flight_id, entry in row.flights.items():
                home = self._home(number, entry.key)
                own = rows.setdefault(home, RowData(v=1, options=row.options))
                waiters = [
                    replace(w, offset=offsets[home, number, w.offset]) for w in entry.waiters
                ]
                first = offsets[home, number, entry.first]
                own.flights[flight_id] = replace(entry, first=first, waiters=waiters, lease_until=0)
            for home, own in rows.items():
                _write_row(new, home, key.replace(b"/", b"-"), own)

    def _write_held(
        self,
        new: Side,
        held: dict[Place, tuple[HeldEntry, str]],
        offsets: dict[tuple[int, int, int], int],
    ) -> None:
        by_home: defaultdict[int, list[HeldEntry]] = defaultdict(list)
        for place, (entry, ticket) in sorted(held.items()):
            home = self._home(place[0], ticket)
            by_home[home].append(replace(entry, offset=offsets[home, *place], value=None))
        for home, entries in by_home.items():
            for at in range(0, len(entries), _REPLIES_PER_ROW):
                row = RowData(v=1, held=entries[at : at + _REPLIES_PER_ROW])
                _write_row(new, home, b"held-%d" % at, row)

    async def _carry_as_new(
        self, records: AsyncGenerator[Record], copier: Copier, counts: Counter[str]
    ) -> None:
        """The worker that reads one forwards it, if its key has not already put it in its place."""
        async for record in records:
            if record.key == FILLER.encode() or child_reply_in(record):
                continue
            resolved = self._options_of(record)
            if self._in_place:
                await _copy(copier, "unread", record, record.partition, record.headers)
            elif not _is_left_behind(record):
                key = (resolved and resolved.ticket) or (record.key or b"").decode(errors="replace")
                headers = [each for each in record.headers if each[0] != FORWARDED]
                await _copy(copier, "unread", record, self._home(record.partition, key), headers)
            counts["unfinished"] += bool(resolved and resolved.options.kind in _WORK)


def _is_column(options: bytes) -> bool:
    """Its inputs no longer share a partition, and its caller, a gateway or a file run, is gone."""
    return "column" in msgspec.json.decode(options)


def _is_left_behind(record: Record) -> bool:
    try:
        _, caller, options, _, _, _ = wire.read_event(record.value or b"")
    except Refusal:
        return False  # It is refused on the new topics, as it would have been on the old.
    return caller.startswith(wire.TICKET) or _is_column(options)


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
