"""Reading dead letters, and sending their requests again."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncGenerator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.errors import Refusal
from ...schemas.events.records import Record
from ...schemas.planning.planner import Planner, planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import DeadLetter, read_dead_letter
from ...schemas.stored.control import Cluster, Redriven
from ...transport.reader import Reader
from ...transport.session import Session
from ..running.parts import kafka
from ..text import utc_time
from .announcing import MAX_UNWRITTEN_BYTES, Announcing
from .redriving import events_of, may_have_acted

_LETTERS_PER_NOTE = 1000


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
    except UNREADABLE:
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

    def __init__(
        self, settings: Settings, control: Announcing, *, letters: Reader, requests: Reader
    ) -> None:
        self._settings, self._control, self._topics = settings, control, control.connection.topics
        self._reader, self._requests = letters, requests
        self._sent: list[int] = []  # Redriven, but not yet noted in `control`.

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, data_dir: Path) -> AsyncGenerator[Letters]:
        async with kafka(settings, data_dir) as parts, Session() as session:
            yield cls(
                settings,
                await Announcing.open(session, parts.connection),
                letters=await session.open(Reader(parts.connection)),
                requests=await session.open(Reader(parts.connection)),
            )

    @property
    def _planner(self) -> Planner:
        return planner_for(self._control.cluster.policy)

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
            elif not ids and may_have_acted(entry.letter, self._planner):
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

    async def _send_again(self, entry: Entry, timeout_s: float) -> int:
        """Returns how many requests were sent. Raises Refusal if the letter's is not valid."""
        letter, control, topic = entry.letter, self._control, self._topics.requests
        fetch = partial(self._requests.fetch, topic, letter.partition)
        events = await events_of(letter, self._planner, timeout_s=timeout_s, fetch=fetch)
        for event in events:
            control.outbox.send(topic, max(0, letter.partition), None, event.write())
            if control.outbox.size > MAX_UNWRITTEN_BYTES:
                await control.flush(what="requests")
        self._sent.append(entry.id)
        if len(self._sent) >= _LETTERS_PER_NOTE:
            await self._note_redrives()
        return len(events)

    async def _note_redrives(self) -> None:
        """Only once Kafka has the requests: a crash may repeat a redrive, but never loses one."""
        if self._sent:
            await self._control.flush(what="requests")
            sent, self._sent = self._sent, []
            await self._control.announce(Redriven(at=time.time(), letters=sent))


def _no_such_letter(letter_id: int) -> SetupError:
    return SetupError(f"There is no dead letter {letter_id}. See `carpool dlq list`.")
