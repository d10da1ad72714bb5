"""Getting an answer for every row into the work folder, with only so many in flight.

Requests go out under the work folder's own caller name, and its index records how far the replies
topic has been read. So what is answered after an interruption waits in Kafka for the next run.
"""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from ...client.caller import Caller
from ...client.replies import PartialReplies, next_reply_position, reply_in
from ...schemas.dialects.values import error_in, text_of
from ...schemas.errors import Fault
from ...schemas.events import wire
from ...schemas.events.records import Record
from ...schemas.events.wire import WireReply
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Lane, Plan
from ...schemas.settings.environment import SetupError
from ...transport.reader import Reader
from ...transport.tasks import end
from .job import Progress
from .reuse import KEY_CHARS
from .work import StoredReply, WorkFolder

_IN_FLIGHT_BYTES = 64 * 2**20
# Replies since the last save are read from Kafka again, so a long gap loses nothing.
_SAVE_S = 5
_SKEW_S = 60
# Longer than it takes to replace a dead worker.
_PATIENCE_S = 45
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
        self._name = work.caller.encode()
        self._pending: dict[str, int] = {}  # The size of each request, by key.
        self._pending_bytes = 0
        self._tried_models: set[str] = set()
        self._calls: set[str] = set()
        self._parts = PartialReplies[str]()
        self._reply_came = asyncio.Event()
        self._expiry = math.inf  # No request of this run can expire before then.
        self._served_at = self._saved_at = time.monotonic()

    async def run(self, blocks: Iterable[list[tuple[str, Plan]]], in_flight: int) -> None:
        """Each block has keys and plans that are distinct, and have no answer in the work folder.

        Raises SetupError if no more rows can be answered for now.
        """
        async with Reader(self._caller.connection, following=True) as reader:
            partition, start = await next_reply_position(reader, self._topic, self._work.caller)
            settled = self._work.next_offset is None  # No earlier run's reply is still due.
            await self._catch_up(partition, start)
            self._reading = asyncio.create_task(self._read(reader, partition, start))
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
                    self._take(run)
        self._work.next_offset = start
        self._work.save()

    async def _send(self, blocks: Iterable[list[tuple[str, Plan]]], in_flight: int) -> None:
        for block in blocks:
            for key, plan in block:
                self._ask(key, plan)
                if self._may_be_misspelt(plan.lane):
                    await self._wait(count=0, size=0)
                if len(self._pending) >= in_flight or self._pending_bytes > _IN_FLIGHT_BYTES:
                    # Inputs that are sent together go to the provider together.
                    await self._wait(count=in_flight * 3 // 4, size=_IN_FLIGHT_BYTES * 3 // 4)
            self._check()
            await asyncio.sleep(0)

    def _may_be_misspelt(self, lane: Lane) -> bool:
        """True once for a model that its route does not list. If it is misspelt, trying one row
        leaves one dead letter and not thousands."""
        listed = self._caller.control.cluster.catalogues.get(lane.route)
        if "model_not_found" not in self._fatal_codes or not listed or lane.model in listed:
            return False
        is_untried = lane.model not in self._tried_models
        self._tried_models.add(lane.model)
        return is_untried

    def _ask(self, key: str, plan: Plan) -> None:
        if plan.batch_key and not plan.kept:
            self._progress.route_without_store = plan.lane.route
        self._expiry = min(self._expiry, time.time() + plan.resolved.timeout_s - _SKEW_S)
        self._pending[key] = len(plan.body)
        self._pending_bytes += len(plan.body)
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
        if self._caller.has_workers():
            self._served_at = now
        elif now > self._served_at + _PATIENCE_S:
            raise SetupError(f"No worker has been heard from for {_PATIENCE_S} s")

    async def _read(self, reader: Reader, partition: int, start: int) -> None:
        async for _, run in reader.follow({(self._topic, partition): start}):
            self._reply_came.set()
            self._take(run)

    def _take(self, run: list[Record]) -> None:
        for record in run:
            reply = reply_in(record) if record.key == self._name else None
            if reply:
                whole = self._parts.add(reply.id, reply)
                if whole:
                    self._on_reply(reply.id, whole)
                if self._parts:
                    continue  # The next run would need the first parts too.
            elif record.key == self._name and self._pending:
                # It may be a row's only reply, which the run would wait for without end.
                raise SetupError(f"A reply on {self._topic} cannot be read")
            self._work.next_offset = record.offset + 1
        self._work.flush()

    def _on_reply(self, key: str, reply: WireReply) -> None:
        # An earlier run's request has the same id, and may have expired meanwhile.
        stale = reply.status == "expired" and time.time() < self._expiry
        awaited = key in self._pending and not stale
        # The worker's fingerprint says which model and route really answered.
        as_asked = reply.error or key.startswith((reply.fingerprint or "?")[:KEY_CHARS])
        if not awaited and (reply.error or not as_asked):
            return
        if not as_asked:
            raise SetupError("The workers' models or routes changed during the run")
        stored = _stored(reply, is_vector=key.endswith("v"))
        if reply.error and self._is_fatal(reply.error, stored.status):
            raise SetupError(_explained(reply, reply.error).message)
        self._work.put(key, reply.answered_at or 0, stored)
        if awaited:
            self._pending_bytes -= self._pending.pop(key)
            self._count(reply, stored)

    def _is_fatal(self, why: Fault, status: int) -> bool:
        """Whether the rows still to come would fail in the same way."""
        down = why.code == "provider_unavailable" and why.retry_after_s is not None
        no_model = status == 404 and "model_not_found" in self._fatal_codes
        return down or no_model or why.code in self._fatal_codes

    def _count(self, reply: WireReply, stored: StoredReply) -> None:
        summary = self._summary
        if reply.served == "called" or reply.error:
            summary.sent += 1
            summary.tokens += stored.tokens
            if reply.attempt and not reply.error:
                self._calls.add(reply.attempt)
                summary.calls = len(self._calls)
        else:
            summary.cached += 1


def _explained(reply: WireReply, why: Fault) -> Fault:
    """The fault with the provider's own words, which Carpool keeps out of its messages."""
    said = text_of(error_in(reply.content).get("message"))[:500]
    return msgspec.structs.replace(why, message=f"{why.message}: {said}") if said else why


def _stored(reply: WireReply, is_vector: bool) -> StoredReply:
    status, tokens = reply.http_status or 200, sum(reply.tokens or ())
    if is_vector and not reply.error:
        vector = embeddings.vector_of(reply)
        return StoredReply(
            status=status, tokens=tokens, model=vector.model, error="", body=vector.packed
        )
    error = wire.encode(_explained(reply, reply.error)).decode() if reply.error else ""
    return StoredReply(status=status, tokens=tokens, model="", error=error, body=_json_of(reply))


def _json_of(reply: WireReply) -> bytes:
    """The provider's body as one line of JSON, or as a JSON string if it is anything else."""
    if reply.text is None:
        return reply.content
    if "json" in (reply.content_type or ""):  # With a lone surrogate, JSON travels as text.
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(reply.content), allow_nan=False).encode()
    return wire.encode(reply.text)
