"""Getting an answer for every row into the work folder, with only so many in flight.

Requests go out under the work folder's own caller name, and its index records how far the replies
topic has been read. So what is answered after an interruption waits in Kafka for the next run.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice

from ...client.caller import Caller
from ...client.replies import (
    PartialReplies,
    column_reply_in,
    next_reply_position,
    reply_in,
    transient_position,
)
from ...schemas.errors import Fault
from ...schemas.events import wire
from ...schemas.events.columns import ColumnReply
from ...schemas.events.records import Record
from ...schemas.events.wire import WireReply
from ...schemas.planning.inputs import on_its_own
from ...schemas.planning.plan import Lane
from ...schemas.settings.environment import SetupError
from ...transport.reader import Positions, Reader
from ...transport.tasks import end
from .column_requests import ColumnRequests, Request
from .job import Progress
from .replies import explained, stored_reply, stored_vectors
from .reuse import KEY_CHARS
from .work import StoredReply, WorkFolder

_IN_FLIGHT_BYTES = 64 * 2**20
# Replies since the last save are read from Kafka again, so a long gap loses nothing.
_SAVE_S = 5
_SKEW_S = 60
# Longer than it takes to replace a dead worker.
_PATIENCE_S = 45
# Replies to columns are soon deleted, and a laptop may have slept through them.
_SILENCE_S = 300
_ECONOMY_SILENCE_S = 3600  # A batch is silent for hours.
# Two small calls show a worker whether base64 works. Floats would take it four times as long.
_MANY_ROWS, _FIRST_STEPS = 10_000, (1, 1)
_CHANGED = "The workers' models or routes changed during the run"
_FATAL_CODES = (
    "provider_auth",
    "quota_exhausted",
    "budget_exhausted",
    "rate_limited",
    "unavailable",
    "expired",
)


class Fetcher:
    def __init__(
        self,
        *,
        caller: Caller,
        tenant: str,
        work: WorkFolder,
        fatal_codes: tuple[str, ...],
        progress: Progress,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._caller, self._work, self._summary = caller, work, progress.summary
        self._progress, self._on_progress = progress, on_progress
        self._fatal_codes = _FATAL_CODES + fatal_codes
        self._topic = caller.connection.topics.replies(tenant)
        self._transient = caller.connection.topics.transient(tenant)
        self._columns = ColumnRequests(caller, work.caller)
        self._heard_at, self._silence_s = time.time(), _SILENCE_S
        self._name = work.caller.encode()
        self._pending: dict[str, int] = {}  # The size of each request, by key.
        self._pending_bytes = 0
        self._first_steps: list[int] = []
        self._tried_models: set[str] = set()
        self._calls: set[str] = set()
        self._parts = PartialReplies[str]()
        self._reply_came = asyncio.Event()
        self._expiry = math.inf  # No request of this run can expire before then.
        self._served_at = self._saved_at = time.monotonic()

    async def run(self, blocks: Iterable[list[Request]], in_flight: int) -> None:
        """Each block has keys and plans that are distinct, and have no answer in the work folder.

        Raises SetupError if no more rows can be answered for now.
        """
        async with Reader(self._caller.connection, following=True) as reader:
            partition, start = await next_reply_position(reader, self._topic, self._work.caller)
            settled = self._work.next_offset is None  # No earlier run's reply is still due.
            await self._catch_up(partition, start)
            starts = await transient_position(reader, self._transient, self._work.caller)
            starts[self._topic, partition] = start
            self._reading = asyncio.create_task(self._read(reader, starts))
            try:
                await self._send(blocks, in_flight)
                await self._wait(count=0, size=0)
                settled = True
            finally:
                await end(self._reading)
                if settled and not self._pending:
                    self._work.next_offset = None

    async def _catch_up(self, partition: int, start: int) -> None:
        """Store what was answered after an earlier run was interrupted."""
        left_at = self._work.next_offset
        if left_at is not None:
            async with Reader(self._caller.connection) as reader:
                async for run in reader.scan(self._topic, {partition: left_at}, {partition: start}):
                    self._take(run, lasting=True)
        self._work.next_offset = start
        self._work.save()

    async def _send(self, blocks: Iterable[list[Request]], in_flight: int) -> None:
        if self._summary.rows >= _MANY_ROWS:
            self._first_steps = list(_FIRST_STEPS)
        for block in blocks:
            for kind, alike in groupby(block, self._columns.kind_of):
                await self._send_alike(alike, in_columns=kind is not None, in_flight=in_flight)
            self._check()
            await asyncio.sleep(0)

    async def _send_alike(
        self, requests: Iterator[Request], *, in_columns: bool, in_flight: int
    ) -> None:
        for first in requests:
            if first[1].resolved.economy:  # A trial would wait for a batch of its own.
                self._first_steps, self._silence_s = [], _ECONOMY_SILENCE_S
                self._tried_models.add(first[1].lane.model)
            is_trial = self._may_be_misspelt(first[1].lane)
            room = in_flight - len(self._pending) if in_columns and not is_trial else 1
            if in_columns and not is_trial and self._first_steps:
                room, is_trial = self._first_steps.pop(0), True
            self._ask([first, *islice(requests, max(0, room - 1))], in_columns=in_columns)
            if is_trial:
                await self._wait(count=0, size=0)
            if len(self._pending) >= in_flight or self._pending_bytes > _IN_FLIGHT_BYTES:
                # Inputs that are sent together go to the provider together.
                await self._wait(count=in_flight * 3 // 4, size=_IN_FLIGHT_BYTES * 3 // 4)

    def _may_be_misspelt(self, lane: Lane) -> bool:
        """True once for a model that its route does not list. If it is misspelt, trying one row
        leaves one dead letter and not thousands."""
        listed = self._caller.control.cluster.catalogues.get(lane.route)
        if "model_not_found" not in self._fatal_codes or not listed or lane.model in listed:
            return False
        is_untried = lane.model not in self._tried_models
        self._tried_models.add(lane.model)
        return is_untried

    def _ask(self, requests: list[Request], *, in_columns: bool) -> None:
        key, plan = requests[0]
        if plan.batch_key and not plan.kept:
            self._progress.route_without_store = plan.lane.route
        self._expiry = min(self._expiry, time.time() + plan.resolved.timeout_s - _SKEW_S)
        sizes = {key: len(plan.input_json or plan.body) for key, plan in requests}
        self._pending |= sizes
        self._pending_bytes += sum(sizes.values())
        if in_columns:
            self._columns.send(requests)
        else:
            if plan.batch_key:
                plan = self._caller.planner.plan(plan.resolved.raw, on_its_own(plan))
            self._caller.write(plan, caller=self._work.caller, request_id=key, trace="")

    async def _wait(self, *, count: int, size: int) -> None:
        """Until no more than `count` requests, of no more than `size` bytes, are in flight."""
        while len(self._pending) > count or self._pending_bytes > size:
            self._reply_came.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._reply_came.wait()
            self._check()

    def _check(self) -> None:
        """Report progress and save it. Raises if replies can no longer be expected."""
        if self._reading.done():
            self._reading.result()
        self._on_progress(self._progress)
        now = time.monotonic()
        if now > self._saved_at + _SAVE_S:
            self._work.save(wait=False)
            self._saved_at = time.monotonic()
        if time.time() > self._heard_at + self._silence_s:
            self._heard_at = time.time()
            self._columns.send_again()
        if self._caller.has_workers():
            self._served_at = now
        elif now > self._served_at + _PATIENCE_S:
            raise SetupError(f"No worker has been heard from for {_PATIENCE_S} s")

    async def _read(self, reader: Reader, starts: Positions) -> None:
        async for topic, run in reader.follow(starts):
            self._reply_came.set()
            self._take(run, lasting=topic == self._topic)

    def _take(self, run: list[Record], *, lasting: bool) -> None:
        """`lasting`: they are from the topic that the next run would read on."""
        for record in run:
            if record.key == self._name:
                self._take_own(record)
            if lasting and not self._parts:  # Or the next run would need the first parts too.
                self._work.next_offset = record.offset + 1
        self._work.flush()

    def _take_own(self, record: Record) -> None:
        self._heard_at = time.time()
        if column := column_reply_in(record):
            self._on_column(column)
        elif reply := reply_in(record):
            whole = self._parts.add(reply.id, reply)
            if whole and (sent := self._columns.sent.pop(reply.id, None)):
                for key in sent.keys:  # The column has failed as a whole.
                    self._on_reply(key, whole, from_this_run=True)
            elif whole:
                self._on_reply(reply.id, whole)
        elif self._pending:
            # It may be a row's only reply, which the run would wait for without end.
            raise SetupError(f"A reply on {self._topic} cannot be read")

    def _on_column(self, reply: ColumnReply) -> None:
        if (sent := self._columns.sent.pop(reply.id, None)) is None:
            return
        if not sent.keys[0].startswith(reply.fingerprint[:KEY_CHARS]):
            raise SetupError(_CHANGED)
        inputs = zip(sent.keys, reply.cells, stored_vectors(reply), strict=True)
        for index, (key, cell, stored) in enumerate(inputs):
            if index not in reply.failures:
                attempt = reply.sources[cell.source].attempt
                self._work.put(key, cell.answered_at, stored)
                self._count(key, stored, paid=cell.served == "called", attempt=attempt)
        for index, failure in reply.failures.items():
            self._on_reply(sent.keys[index], wire.read_reply(failure), from_this_run=True)

    def _on_reply(self, key: str, reply: WireReply, *, from_this_run: bool = False) -> None:
        # An earlier run's request has the same id, and may have expired meanwhile.
        stale = not from_this_run and reply.status == "expired" and time.time() < self._expiry
        awaited = key in self._pending and not stale
        # The worker's fingerprint says which model and route really answered.
        as_asked = reply.error or key.startswith((reply.fingerprint or "?")[:KEY_CHARS])
        if not awaited and (reply.error or not as_asked):
            return
        if not as_asked:
            raise SetupError(_CHANGED)
        stored = stored_reply(reply, is_vector=key.endswith("v"))
        if reply.error and self._is_fatal(reply.error, stored.status):
            raise SetupError(explained(reply, reply.error).message)
        self._work.put(key, reply.answered_at or 0, stored)
        if awaited:
            paid = reply.served == "called" or bool(reply.error)
            self._count(key, stored, paid=paid, attempt=None if reply.error else reply.attempt)

    def _is_fatal(self, why: Fault, status: int) -> bool:
        """Whether the rows still to come would fail in the same way."""
        down = why.code == "provider_unavailable" and why.retry_after_s is not None
        no_model = status == 404 and "model_not_found" in self._fatal_codes
        return down or no_model or why.code in self._fatal_codes

    def _count(self, key: str, stored: StoredReply, *, paid: bool, attempt: str | None) -> None:
        # An earlier run's request for it may have been answered meanwhile.
        if (size := self._pending.pop(key, None)) is None:
            return
        self._pending_bytes -= size
        summary = self._summary
        if not paid:
            summary.cached += 1
            return
        summary.sent += 1
        summary.tokens += stored.tokens
        if attempt:
            self._calls.add(attempt)
            summary.calls = len(self._calls)
