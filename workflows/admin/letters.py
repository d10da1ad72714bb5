"""Reading dead letters, and sending their requests again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import DeadLetter, Outcome, read_dead_letter
from ...schemas.stored.control import Redriven
from ...transport.connection import Connection
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ..running.parts import kafka

_PATIENCE_S = 30
_LETTERS_PER_NOTE = 1000
_MAX_UNWRITTEN_BYTES = 16 * 2**20


class Entry(NamedTuple):
    id: int  # Its offset.
    letter: DeadLetter
    redriven_at: float | None


class Letters:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._topics = connection, connection.topics
        self._control, self._outbox = Control(connection), Outbox(connection)
        self._reader, self._requests = Reader(connection), Reader(connection)
        self._sent: list[int] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, data_dir: Path) -> AsyncGenerator[Letters]:
        async with AsyncExitStack() as stack:
            own = cls((await stack.enter_async_context(kafka(settings, data_dir))).connection)
            for part in (own._control, own._outbox, own._reader, own._requests):
                stack.push_async_callback(part.close)
                await part.start()
            yield own

    @property
    def has_workers(self) -> bool:
        return any(report.partitions for report in self._control.cluster.workers(time.time()))

    async def read(self, ids: Collection[int] = ()) -> AsyncGenerator[Entry]:
        """Oldest first: these, or else all. Letters that come meanwhile are left out."""
        topic, reader = self._topics.dead_letters, self._reader
        redriven = {n: note.at for note in self._control.cluster.redrives for n in note.letters}
        await reader.partitions(topic)
        starts, ends = await reader.beginnings(topic, [0]), await reader.ends(topic, [0])
        for number in ids:
            if not starts[0] <= number < ends[0]:
                raise SetupError(f"There is no dead letter {number}. See `carpool dlq list`.")
        async for run in reader.scan(topic, starts, ends):
            for record in run:
                if not ids or record.offset in ids:
                    with suppress(msgspec.DecodeError, UnicodeDecodeError):  # Not Carpool's.
                        letter = read_dead_letter(record.value or b"")
                        # A note from before the letter is about another, which Kafka has lost.
                        at = redriven.get(record.offset, 0)
                        yield Entry(record.offset, letter, at if at >= letter.at else None)

    def may_have_acted(self, letter: DeadLetter) -> bool:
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

    async def redrive(self, entry: Entry, timeout_s: float) -> int:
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
        plan = planner.plan(options, body)
        if source := plan.resolved.options.source:
            # Or the worker would drop it as a redelivery.
            again = source.model_dump(exclude_none=True) | {"redrive_of": letter.offset}
            options = wire.change_options(options, source=again)

        events = [] if letter.waiters else [(request_id, caller, options, body, trace)]
        reshaped: list[Outcome] = []
        for each in letter.waiters:
            if each.shape == plan.shape or source:
                own = wire.change_options(options, key_name=each.key_name)
                events.append((each.id, each.caller, own, body, each.traceparent))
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
                    events.append((request_id, caller, options, body, trace))

        for event in events:
            value = wire.write_event(*event)
            self._outbox.send(self._topics.requests, max(0, letter.partition), None, value)
            if self._outbox.size > _MAX_UNWRITTEN_BYTES:
                await self._flush()
        self._sent.append(entry.id)
        if len(self._sent) >= _LETTERS_PER_NOTE:
            await self.note_redrives()
        return len(events)

    async def note_redrives(self) -> None:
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
