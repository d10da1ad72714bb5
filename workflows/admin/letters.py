"""Reading dead letters, and sending their requests again."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import Record
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import DeadLetter, Outcome, read_dead_letter
from ...schemas.stored.control import Cluster, Redriven
from ...transport.connection import Connection
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ...transport.session import Session
from ..running.parts import kafka
from ..text import utc_time

_PATIENCE_S = 30
_LETTERS_PER_NOTE = 1000
_MAX_UNWRITTEN_BYTES = 16 * 2**20


class _Event(NamedTuple):
    """A request that is not yet written out. A letter's many waiters share one body."""

    id: str
    caller: str
    options: bytes
    body: bytes
    trace: str

    def write(self) -> bytes:
        return wire.write_event(self.id, self.caller, self.options, self.body, self.trace)


class Entry(NamedTuple):
    id: int  # Its offset.
    letter: DeadLetter
    redriven_at: float | None

    def matches(self, *, tenant: str | None, code: str | None) -> bool:
        return tenant in (None, self.letter.tenant) and code in (None, self.letter.reason.code)


def entry_in(record: Record, cluster: Cluster) -> Entry | None:
    """None for a record that is not Carpool's."""
    try:
        letter = read_dead_letter(record.value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    redriven_at = cluster.redriven_at(record.offset, letter.at)
    return Entry(id=record.offset, letter=letter, redriven_at=redriven_at)


@dataclass
class Redrive:
    """What became of each letter, by its id."""

    requests_sent: dict[int, int] = field(default_factory=dict[int, int])
    skipped: dict[int, str] = field(default_factory=dict[int, str])  # With the reason.
    has_workers: bool = False  # If not, the requests wait in Kafka.


class Letters:
    """The dead letters topic. Get one from `Letters.open`."""

    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings, self._connection, self._topics = settings, connection, connection.topics
        self._control, self._outbox = Control(connection), Outbox(connection)
        self._reader, self._requests = Reader(connection), Reader(connection)
        self._sent: list[int] = []  # Redriven, but not yet noted in `control`.

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, data_dir: Path) -> AsyncGenerator[Letters]:
        async with kafka(settings, data_dir) as parts, Session() as session:
            letters = cls(settings, parts.connection)
            for client in (letters._control, letters._outbox, letters._reader, letters._requests):
                await session.open(client)
            yield letters

    async def latest(
        self,
        limit: int,
        *,
        tenant: str | None = None,
        code: str | None = None,
        with_redriven: bool = False,
    ) -> tuple[list[Entry], int]:
        """The last `limit` letters that match, oldest first, and how many match in all.

        Their requests are left out, since each may be megabytes long. `find` gives one whole.
        """
        entries: deque[Entry] = deque(maxlen=limit)
        total = 0
        async for entry in self.read():
            if entry.matches(tenant=tenant, code=code) and (with_redriven or not entry.redriven_at):
                entries.append(
                    entry._replace(letter=msgspec.structs.replace(entry.letter, event=""))
                )
                total += 1
        return list(entries), total

    async def find(self, letter_id: int) -> Entry:
        """Raises SetupError if there is no such letter."""
        found = [entry async for entry in self.read([letter_id])]
        if not found:
            raise _no_such_letter(letter_id)
        return found[0]

    async def redrive(
        self,
        ids: Collection[int],
        *,
        tenant: str | None = None,
        code: str | None = None,
        again: bool = False,
        timeout_s: float | None = None,
    ) -> Redrive:
        """Send these letters' requests again or, with no ids, those of every letter that is safe.

        On return Kafka has the requests. `again` includes letters that were redriven before.
        """
        done, timeout_s = Redrive(), timeout_s or self._settings.job_timeout_s
        async for entry in self.read(ids):
            if not entry.matches(tenant=tenant, code=code):
                continue
            if entry.redriven_at and not again:
                if ids:
                    when = utc_time(entry.redriven_at)
                    done.skipped[entry.id] = f"It was redriven at {when}; --again sends it anyway"
            elif not ids and self._may_have_acted(entry.letter):
                why = "Its call may have taken effect, so it is redriven only by its id"
                done.skipped[entry.id] = why
            else:
                try:
                    done.requests_sent[entry.id] = await self._send_again(entry, timeout_s)
                except Refusal as refusal:
                    done.skipped[entry.id] = f"It would be refused: {refusal}"
        await self._note_redrives()
        workers = self._control.cluster.workers(time.time())
        done.has_workers = any(report.partitions for report in workers)
        return done

    async def read(self, ids: Collection[int] = ()) -> AsyncGenerator[Entry]:
        """Oldest first: these, or else all. Letters that come meanwhile are left out."""
        topic, reader = self._topics.dead_letters, self._reader
        await reader.partitions(topic)
        starts, ends = await reader.beginnings(topic, [0]), await reader.ends(topic, [0])
        for number in ids:
            if not starts[0] <= number < ends[0]:
                raise _no_such_letter(number)
        async for run in reader.scan(topic, starts, ends):
            for record in run:
                is_wanted = not ids or record.offset in ids
                if is_wanted and (entry := entry_in(record, self._control.cluster)):
                    yield entry

    def _may_have_acted(self, letter: DeadLetter) -> bool:
        """Whether it changes state, and is not known to have been turned down."""
        if letter.reason.code == "outcome_unknown":
            return True
        harmless = ("unsent", "throttled", "exhausted", "rejected")
        # A ticket's letter lists no attempts.
        if letter.kind == "malformed" or (
            letter.attempts and all(each.result in harmless for each in letter.attempts)
        ):
            return False
        try:
            _, _, options, body, _, _ = wire.read_event(letter.event.encode())
            return planner_for(self._control.cluster.policy).plan(options, body).changes_state
        except Refusal:
            return False  # `redrive` says why.

    async def _send_again(self, entry: Entry, timeout_s: float) -> int:
        """Send a request for each waiter, and return how many. Raises Refusal if it is not valid.

        Each has its caller and id of old, so the reply goes where the failure went.
        """
        letter = entry.letter
        if letter.kind == "malformed" and "\ufffd" in letter.event:
            raise Refusal("invalid_request", "The event was not UTF-8")
        from_a_hook = any(each.caller.startswith("webhook:") for each in letter.waiters)
        if letter.kind == "malformed" and from_a_hook:
            # It holds the sender's payload, which must never be read as a request event.
            why = "It is a webhook's payload. Mend the template, and have the sender redeliver it"
            raise Refusal("invalid_request", why)
        request_id, caller, options, body, _, trace = wire.read_event(letter.event.encode())
        planner = planner_for(self._control.cluster.policy)
        # A reply for many ids would be lost on a waiter that did not ask for one.
        fresh = {"timeout_s": timeout_s, "redrive": True, "wait_for_route": None, "grouped": None}
        options = wire.change_options(options, **fresh)
        given = planner.resolve_options(options).options
        # A worker renders an event, under the settings that it has by then.
        shape = "" if given.kind == "event" else planner.plan(options, body).shape
        if source := given.source:
            # Or the worker would drop it as a redelivery.
            again = source.model_dump(exclude_none=True) | {"redrive_of": letter.offset}
            options = wire.change_options(options, source=again)

        events = (
            []
            if letter.waiters
            else [_Event(id=request_id, caller=caller, options=options, body=body, trace=trace)]
        )
        reshaped: list[Outcome] = []
        for each in letter.waiters:
            if each.shape == shape or source:
                own = wire.change_options(options, key_name=each.key_name)
                events.append(
                    _Event(
                        id=each.id,
                        caller=each.caller,
                        options=own,
                        body=body,
                        trace=each.traceparent,
                    )
                )
            else:
                reshaped.append(each)
        # These want their vector in another form than the letter's request, so theirs are needed.
        offsets = [each.offset for each in reshaped]
        found = await self._requests.fetch(self._topics.requests, letter.partition, offsets)
        for each in reshaped:
            record = found.get(each.offset)
            with suppress(Refusal):  # Kafka no longer has it, or has another in its place.
                request_id, caller, options, body, _, trace = wire.read_event(
                    (record.value if record else None) or b""
                )
                same_tenant = planner.resolve_options(options).tenant == letter.tenant
                if same_tenant and (caller, request_id) == (each.caller, each.id):
                    options = wire.change_options(options, **fresh)
                    events.append(
                        _Event(
                            id=request_id, caller=caller, options=options, body=body, trace=trace
                        )
                    )

        for event in events:
            self._outbox.send(self._topics.requests, max(0, letter.partition), None, event.write())
            if self._outbox.size > _MAX_UNWRITTEN_BYTES:
                await self._flush()
        self._sent.append(entry.id)
        if len(self._sent) >= _LETTERS_PER_NOTE:
            await self._note_redrives()
        return len(events)

    async def _note_redrives(self) -> None:
        """Only once Kafka has the requests: a crash may repeat a redrive, but never loses one."""
        if self._sent:
            await self._flush()
            publish(self._outbox, self._connection, Redriven(at=time.time(), letters=self._sent))
            self._sent = []
            await self._flush()

    async def _flush(self) -> None:
        try:
            await asyncio.wait_for(self._outbox.flush(), _PATIENCE_S)
        except TimeoutError:
            raise SetupError("Kafka is not taking writes. Run the command again.") from None


def _no_such_letter(letter_id: int) -> SetupError:
    return SetupError(f"There is no dead letter {letter_id}. See `carpool dlq list`.")
