"""Finding the unfinished work on the old topics, and whether it can be carried. It only reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import Made, Record, piece_of
from ...schemas.events.topics import partition_of
from ...schemas.planning.plan import ResolvedOptions
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.stored.answer import Answer
from ...streams.core.recovery.logs import result_in
from ...streams.core.router import child_reply_in, ticket_of
from ...streams.core.state.position import Bookmark, Commit
from ...streams.core.state.rows import FlightEntry, HeldEntry, RowData
from ...transport.reader import Reader
from ..disk.journal import live_rows
from .copying import Side

_NOT_CLEAN = (
    "The last worker did not stop cleanly, so a request could be billed twice. Start Carpool on "
    "the old settings, let it serve for a minute, stop it with SIGTERM, and run this again."
)
WORK = ("request", "event")  # As against cancels and polls.
_FETCH_BYTES = 8 * 2**20
# A row may name finished work for a few seconds.
_STALE_S = 60

Place = tuple[int, int]  # An old partition and offset.


class Unfinished:
    """Call `look` first."""

    def __init__(self, old: Side, new_count: int) -> None:
        self._old, self._topics = old, old.connection.topics
        self._planner = planner_for(old.cluster.policy)
        self.numbers = range(self._planner.policy.partitions)
        self._new_count, self.in_place = new_count, new_count == len(self.numbers)
        self.ends: dict[int, int] = {}  # Of `requests`.
        self.tenants: set[str] = set()
        self.flight_ids: set[str] = set()
        self.answers: list[Answer] = []  # That those flights have, in `results`.
        self._commits: dict[int, Commit] = {}
        self.rows: dict[tuple[int, bytes], RowData] = {}
        self._children: list[FlightEntry] = []
        self.tickets: set[str] = set()
        self.held: dict[Place, tuple[HeldEntry, str]] = {}  # With the key of each one's ticket.
        self._replied: set[tuple[str, str]] = set()  # The ticket and id of each child that has.
        self._parked: defaultdict[int, set[int]] = defaultdict(set)
        self._in_rows: set[Place] = set()

    async def look(self) -> None:
        """Raises SetupError unless it can all be carried with no call made twice."""
        self.ends = await self._old.reader.ends(self._topics.requests, self.numbers)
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
                if is_paid and ticket in self.tickets | unread_tickets and not has_replied:
                    raise SetupError(_NOT_CLEAN)
        # Read as a new request, such a ticket would not wait for the reply that it has.
        if (unread_tickets - self.tickets) & {ticket for ticket, _ in self._replied}:
            raise SetupError(_NOT_CLEAN)

    def _check_batches(self) -> None:
        """A batch belongs to one partition, and finds its calls only there."""
        batches = (each for row in self.rows.values() for each in row.batches)
        waiting = {each.name for each in batches if each.step != "cleaning"}
        if waiting and not self.in_place:
            raise SetupError(
                f"Providers still have {len(waiting)} of Carpool's batches, which cannot be "
                f"divided. Keep kafka.partitions at {len(self.numbers)}, or take "
                '"batch" out of the routes\' economy and run Carpool until they have ended.'
            )

    def home(self, number: int, key: str) -> int:
        """The new partition of what the old one, `number`, holds under this key."""
        return number if self.in_place else partition_of(key, self._new_count)

    async def _read_commits(self) -> None:
        reader, topics = self._old.reader, self._topics
        found: Any = await self._old.ask_of_groups(
            lambda admin: admin.list_consumer_group_offsets(topics.group)
        )
        self._commits = dict.fromkeys(self.numbers, Commit()) | {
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
            self.rows[number, key] = row
            self._sort_flights(number, row)
            for parked in row.parked:
                self._parked[number].update(parked.offsets)
            await self._note_held(number, row.held)

    def _sort_flights(self, number: int, row: RowData) -> None:
        """Leaves in the row only what is carried."""
        for flight_id, entry in list(row.flights.items()):
            self._in_rows.update((number, each.offset) for each in entry.waiters)
            if not self.in_place:
                children = [each for each in entry.waiters if each.caller.startswith(wire.TICKET)]
                self._children.append(replace(entry, waiters=children))
                entry.waiters = [w for w in entry.waiters if not w.caller.startswith(wire.TICKET)]
                if not entry.waiters or is_column(row.options[entry.options]):
                    del row.flights[flight_id]
                    continue
            self.tenants.add(entry.tenant)
            self.flight_ids.add(entry.id)
            self.tickets.add(entry.key)

    async def _note_held(self, number: int, entries: list[HeldEntry]) -> None:
        by_offset = {each.offset: each for each in entries}
        self._in_rows.update((number, offset) for offset in by_offset)
        for entry in entries:
            if entry.value is not None:
                self._hold(entry.record(number), entry)
        named = [each.offset for each in entries if each.value is None]
        async for record in self.fetch(number, named):
            if by_offset[record.offset].timestamp in (0, record.timestamp):
                self._hold(record, by_offset[record.offset])

    def _hold(self, record: Record, entry: HeldEntry) -> None:
        if reply := child_reply_in(record):
            self.held[record.partition, record.offset] = entry, ticket_of(reply)
            if reply.status != "part":
                self._replied.add((ticket_of(reply), reply.id))
        elif resolved := self.options_of(record):
            self.held[record.partition, record.offset] = entry, resolved.ticket
            self.tickets.add(resolved.ticket)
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
        async for record in self.unread():
            if child_reply_in(record):
                self._hold(record, HeldEntry(record.offset, record.timestamp))
            elif (resolved := self.options_of(record)) and resolved.options.kind in WORK:
                tickets.add(resolved.ticket)
                self.tenants.add(resolved.tenant)
        return tickets

    def options_of(self, record: Record) -> ResolvedOptions | None:
        try:
            return self._planner.resolve_options(wire.read_event(record.value or b"")[2])
        except Refusal:
            return None

    async def fetch(
        self, number: int, offsets: Iterable[int], reader: Reader | None = None
    ) -> AsyncGenerator[Record]:
        """In order. One that Kafka lacks comes with no value, so that its loss is carried too."""
        wanted, reader = sorted(set(offsets)), reader or self._old.reader
        while wanted:
            found = await reader.fetch(self._topics.requests, number, wanted[:1000], _FETCH_BYTES)
            del wanted[: len(found)]
            for offset, record in sorted(found.items()):
                yield record or Made(number, offset, timestamp=0, key=None, value=None)

    async def unread(self) -> AsyncGenerator[Record]:
        """What is parked, and what follows the commits."""
        for number, commit in self._commits.items():
            parked = [offset for offset in self._parked[number] if offset < commit.offset]
            async for record in self.fetch(number, parked):
                yield record
        async for record in self._records_from(
            {n: each.offset for n, each in self._commits.items()}
        ):
            if (record.partition, record.offset) not in self._in_rows:
                yield record

    async def late(self, read_to: list[int]) -> AsyncGenerator[Record] | None:
        """What producers have written past these offsets. None if there is nothing."""
        self.ends = await self._old.reader.ends(self._topics.requests, self.numbers)
        if all(self.ends[number] <= offset for number, offset in enumerate(read_to)):
            return None
        return self._records_from(dict(enumerate(read_to)))

    async def _records_from(self, starts: dict[int, int]) -> AsyncGenerator[Record]:
        topic = self._topics.requests
        firsts = await self._old.reader.beginnings(topic, starts)
        starts = {number: max(start, firsts[number]) for number, start in starts.items()}
        async with Reader(self._old.connection) as rereader:
            async for run in self._old.reader.scan(topic, starts, self.ends, join=False):
                for record in run:
                    if not (piece := piece_of(record)):
                        yield record
                    elif piece[1] + 1 == piece[2]:  # Its first pieces may lie before the start.
                        async for whole in self.fetch(record.partition, [record.offset], rereader):
                            yield whole


def is_column(options: bytes) -> bool:
    """Its inputs no longer share a partition, and its caller, a gateway or a file run, is gone."""
    return "column" in msgspec.json.decode(options)
