"""Reading `audit`: choosing records, and dropping what was written twice."""

from __future__ import annotations

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from math import inf

from ..schemas.bodies.lenient import UNREADABLE
from ..schemas.events.records import Record
from ..schemas.events.wire import TICKET, encode
from ..schemas.planning.embeddings import read_input_id
from ..schemas.stored.audit import AuditRecord, Outcome, read_audit
from ..schemas.stored.column_audit import expanded
from ..schemas.stored.tally import failure_of
from ..transport.connection import Connection
from ..transport.reader import Reader

# A repeat just inside a time range is known as one only if what it repeats is read too.
_LOOK_BACK = 500
# A record is written after the moment that it describes, and much later if Kafka was down.
_LATE_S = 3600
_PAGE = 4096
_MAX_PAGES = 128
_MAX_NAMES = 4096
_PACED_BYTES = 2**17
_PACED_RECORDS = 200

# Awaited after each short run, by a process that has other work to do.
Pace = Callable[[], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Filter:
    """Which requests to read. An empty field matches every request."""

    since: float = 0
    until: float = inf
    tenant: str = ""
    caller: str = ""  # A `*` at the end stands for any text.
    id: str = ""  # Also finds the inputs of a many-input request.
    fingerprint: str = ""  # Or the start of one.
    results: frozenset[str] = frozenset()  # As `AuditRecord.result_of` gives them.
    failure: str = ""  # The code that callers' requests failed with, or `*` for any.
    partition: int | None = None  # Of `requests`, like the offsets.
    offsets: range | None = None

    @property
    def needle(self) -> bytes:
        """Bytes that every match holds, as do its repeats. The rest need no decoding."""
        whole_id, code = read_input_id(self.id)[0], self.failure.replace("*", "error")
        return encode(whole_id or self.caller.removesuffix("*") or code or self.tenant)[1:-1]

    def narrow(self, record: AuditRecord) -> bool:
        """Leave only the matching requests in the record. False if it is of no interest."""
        if not (
            self.since <= record.at < self.until
            and self.tenant in ("", record.tenant)
            and record.fingerprint.startswith(self.fingerprint)
            and self.partition in (None, record.partition)
        ):
            return False
        if self.failure:
            record.left = []  # They have records of their own.
        if self.caller or self.id or self.results or self.failure or self.offsets is not None:
            record.requests = [each for each in record.requests if self._matches(record, each)]
            # A flight that a request left is still part of that request's story.
            return bool(record.requests) or any(self._matches(record, e) for e in record.left)
        return bool(record.requests or record.attempts or record.action)

    def is_wanted_id(self, found: str) -> bool:
        # A caller's own id, or a webhook's unsigned one, is followed by what makes it unique.
        return self.id in (found, read_input_id(found)[0]) or found.startswith(f"{self.id}@")

    def _is_wanted_failure(self, code: str) -> bool:
        return bool(code) and self.failure in ("*", code)

    def _matches(self, record: AuditRecord, outcome: Outcome) -> bool:
        caller = self.caller
        return (
            (not self.id or self.is_wanted_id(outcome.id))
            and (
                caller in ("", outcome.caller)
                or (caller[-1] == "*" and outcome.caller.startswith(caller[:-1]))
            )
            and (not self.results or record.result_of(outcome) in self.results)
            and (self.offsets is None or outcome.offset in self.offsets)
            and (not self.failure or self._is_wanted_failure(failure_of(record, outcome)))
        )


class Deduplicator:
    """What one partition has audited lately, in bounded memory.

    A new owner repeats only what its former owner had just finished. However long the partition
    had no owner, a repeat is therefore never far from its original in the log.
    """

    def __init__(self) -> None:
        self._pages: OrderedDict[int, array[int]] = OrderedDict()  # Who was at each offset.
        self._names: set[int] = set()
        self._older_names: set[int] = set()

    def drop_repeats(self, record: AuditRecord) -> None:
        """The first word on a request counts, as it does for its caller."""
        if record.attempts and not self._new_name((record.flight, record.attempts[-1].id)):
            record.attempts, record.action = [], ""
        asked = record.requests
        record.requests = [each for each in asked if self._is_new(record, each)]
        for failed in record.column.failed if record.column and asked != record.requests else ():
            failed.requests = []

    def _is_new(self, record: AuditRecord, outcome: Outcome) -> bool:
        if outcome.offset >= 0:
            if not self._new_at_its_offset(outcome):
                return False
            if record.kind == "unanswered":
                return True
        # A request that was written or forwarded twice has two offsets.
        return self._new_name((record.tenant, outcome.caller, outcome.id, record.flight))

    def _new_at_its_offset(self, outcome: Outcome) -> bool:
        """A log that has lost its end gives the same offsets to other requests."""
        number, place = divmod(outcome.offset, _PAGE)
        page = self._pages.get(number)
        if page is None:
            page = self._pages[number] = array("I", [0]) * _PAGE
            if len(self._pages) > _MAX_PAGES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(number)
        seen, page[place] = page[place], hash((outcome.caller, outcome.id)) % 2**32 or 1
        return seen != page[place]

    def _new_name(self, parts: tuple[str, ...]) -> bool:
        name = hash(parts)
        if name in self._names or name in self._older_names:
            return False
        if len(self._names) >= _MAX_NAMES:
            self._older_names, self._names = self._names, set()
        self._names.add(name)
        return True


class History:
    """One pass over `audit`. Records come in runs, each in order and from one partition."""

    def __init__(self, connection: Connection, wanted: Filter, pace: Pace | None = None) -> None:
        self._connection, self._wanted, self._pace = connection, wanted, pace
        self._topic = connection.topics.audit
        self._seen = defaultdict[int, Deduplicator](Deduplicator)
        self._ends: dict[int, int] = {}
        self.unreadable = 0  # From a newer release, or not Carpool's.
        self.trimmed = False  # Kafka has deleted records that may have been after `since`.

    async def scan(self) -> AsyncGenerator[list[AuditRecord]]:
        """What the topic holds now. Raises SetupError if it cannot be read."""
        wanted, topic = self._wanted, self._topic
        async with self._reader(following=False) as reader:
            partitions = [
                p for p in await reader.partitions(topic) if wanted.partition in (None, p)
            ]
            starts = await reader.beginnings(topic, partitions)
            ends = self._ends = await reader.ends(topic, partitions)
            if wanted.since:
                found = await reader.offsets_at(topic, dict.fromkeys(partitions, wanted.since))
                self.trimmed = any(0 < starts[p] == found[p] < ends[p] for p in partitions)
                starts = {p: max(starts[p], found[p] - _LOOK_BACK) for p in partitions}
            if wanted.until < inf:
                times = dict.fromkeys(partitions, wanted.until + _LATE_S)
                ends = await reader.offsets_at(topic, times)
            async with aclosing(reader.scan(topic, starts, ends)) as runs:
                async for run in runs:
                    for part in self._parts(run):
                        if records := await self._matching(part):
                            yield records

    async def follow(self) -> AsyncGenerator[list[AuditRecord]]:
        """What is written after the end of `scan`, which must have finished. It never ends."""
        starts = {(self._topic, partition): end for partition, end in self._ends.items()}
        async with (
            self._reader(following=True) as reader,
            aclosing(reader.follow(starts)) as runs,
        ):
            async for _, run in runs:
                for part in self._parts(run):
                    if records := await self._matching(part):
                        yield records

    def _parts(self, run: list[Record]) -> list[list[Record]]:
        """Kafka sends a whole batch, however few bytes are asked for."""
        if not self._pace:
            return [run]
        return [run[n : n + _PACED_RECORDS] for n in range(0, len(run), _PACED_RECORDS)]

    def _reader(self, following: bool) -> Reader:
        limit = {"max_bytes": _PACED_BYTES} if self._pace else {}
        return Reader(self._connection, following=following, **limit)

    async def _matching(self, run: list[Record]) -> list[AuditRecord]:
        if self._pace:
            await self._pace()
        records: list[AuditRecord] = []
        needle, narrow = self._wanted.needle, self._wanted.narrow
        for each in run:
            value = each.value or b""
            if needle not in value:
                continue
            try:
                record = read_audit(value)
            except UNREADABLE:
                self.unreadable += 1
                continue
            self._seen[each.partition].drop_repeats(record)
            records += filter(narrow, expanded(record))
        return records


async def look_up(connection: Connection, wanted: Filter, limit: int = 1000) -> list[AuditRecord]:
    """A request's story, oldest first. A ticket's includes the flights of its children."""
    records = await _first(History(connection, wanted), limit)
    for children in children_of(records, since=wanted.since):
        records += await _first(History(connection, children), limit - len(records))
    return sorted(records, key=lambda record: record.at)


async def _first(history: History, limit: int) -> list[AuditRecord]:
    records: list[AuditRecord] = []
    async with aclosing(history.scan()) as runs:
        while len(records) < limit and (run := await anext(runs, None)):
            records += run
    return records[:limit]


def children_of(records: Iterable[AuditRecord], *, since: float) -> list[Filter]:
    """For each ticket among these, its children. Each costs a scan, so a few must do."""
    children = (
        (ticket.partition, ticket.child_id or str(each.offset))  # As release 0.1 named them.
        for ticket in records
        if ticket.kind == "ticket"
        for each in ticket.requests or ticket.left
    )
    return [
        Filter(since=since, caller=f"{TICKET}{partition}:*", id=child_id)
        for partition, child_id in list(dict.fromkeys(children))[:5]
    ]
