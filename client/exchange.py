"""Collecting the replies that one `Caller.call` or `Caller.stream` waits for.

A "call" here is the caller's, not a provider call. It is one request, or one for each
input to embed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from ..schemas.bodies.lenient import JSON_TYPE
from ..schemas.dialects.embedding import Vector
from ..schemas.errors import Fault, fault
from ..schemas.events import wire
from ..schemas.events.columns import ColumnReply
from ..schemas.events.wire import WireReply
from ..schemas.planning.blame import naming_input
from ..schemas.planning.embeddings import VectorReply
from ..schemas.planning.plan import Plan
from .replies import BROKEN
from .spool import SLICE_BYTES, Spool, Spools, in_memory, spooled

NO_ROOM = fault(
    "unavailable", "The answer fits neither in memory nor in the temporary folder", retry_after_s=5
)
# The vectors of a call with more inputs than this go to a spool.
_FEW_INPUTS = 8


class Arrival:
    """One reply, which may be for many requests. They share its bytes, however many there are."""

    __slots__ = ("_content", "_written", "reply", "whole")

    def __init__(self, reply: WireReply) -> None:
        self.reply = reply
        self.whole = None if reply.at or reply.status == "part" else reply
        self._content: bytes | None = None
        self._written: dict[tuple[Spool, int], tuple[Spool, int]] | None = None

    def write_to(self, spool: Spool, size: int) -> tuple[Spool, int]:
        """Add what is new to a reader with `size` bytes of a spool. Gives what it then has."""
        if self._content is None or self._written is None:
            self._content, self._written = self.reply.content, {}
        result = self._written.get((spool, size))
        if result is None:
            new = self._content[size - self.reply.at :]
            result = self._written[spool, size] = spool.holding(size, new), size + len(new)
        return result


class _Received:
    """The parts of one request's reply so far, without repeats, and all from one attempt."""

    __slots__ = ("attempt", "size", "spool")

    def __init__(self, attempt: str | None, spools: Spools) -> None:
        self.attempt = attempt
        self.spool = spools.for_attempt(attempt)
        self.size = 0  # Others may have put more in the spool.


class Exchange:
    """Collects the replies to one call's requests, and sets `wake` when there is news.

    The call is over when every request has its reply, or at the first failure.
    """

    __slots__ = (
        "_handed_on",
        "_spools",
        "_streamed",
        "_texts",
        "_vectors",
        "failure",
        "missing",
        "outbox_round",
        "replies",
        "stream_head",
        "wake",
    )

    def __init__(self, *, count: int, spools: Spools, streamed: bool = False) -> None:
        self.replies: list[WireReply | None] = [None] * count
        self.missing = count
        self.failure: WireReply | None = None
        self.stream_head: WireReply | None = None  # A stream's first reply, without its text.
        self.outbox_round = 0  # The outbox's round that carries the last request to Kafka.
        self.wake: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._spools, self._streamed = spools, streamed
        self._texts: dict[int, _Received] = {}
        self._handed_on = 0  # How many bytes of a stream `next_run` has given.
        self._vectors = Spool(spools) if count > _FEW_INPUTS and spools.bounded else None

    @property
    def over(self) -> bool:
        return not self.missing or self.failure is not None

    def next_run(self) -> bytes:
        """The next bytes of a stream, or none if no more have come."""
        text = self._texts.get(0)
        if text is None or text.size == self._handed_on:
            return b""
        run = text.spool.read(self._handed_on, min(SLICE_BYTES, text.size - self._handed_on))
        self._handed_on += len(run)
        return run

    def add(self, index: int, arrival: Arrival) -> bool:
        """Take a reply. Whether it was the request's last."""
        reply = arrival.whole
        try:
            if reply is None or (self._streamed and not reply.error):
                reply = self._add_part(index, arrival)
            elif self._vectors and not reply.error:
                start = self._vectors.size
                self._vectors.append(reply.content)
                reply = spooled(reply, self._vectors, start=start, size=self._vectors.size - start)
        except OSError:
            reply = self.fail(NO_ROOM)
        if reply is None:
            return False
        self.replies[index] = reply
        if reply.error:
            self._fail_at(index, reply)
        self.missing -= 1
        if not self.missing:
            self._notify()
        return True

    def add_column(self, indexes: list[int], fingerprints: list[str], reply: ColumnReply) -> None:
        """Take the reply to the inputs that have these indexes and fingerprints."""
        if reply.failures:
            first = min(reply.failures)
            return self._fail_at(indexes[first], wire.read_reply(reply.failures[first]))
        as_asked = reply.fingerprint == fingerprints[0]
        try:
            loaders = self._keep_vectors(reply)
        except OSError:
            return self.fail(NO_ROOM)
        for index, asked, cell, load in zip(
            indexes, fingerprints, reply.cells, loaders, strict=True
        ):
            source = reply.sources[cell.source]
            self.replies[index] = VectorReply(
                v=1,
                id=reply.id,
                caller="",
                status="ok",
                served=cell.served,
                fingerprint=asked if as_asked else None,
                flight=reply.flight,
                route=source.route or None,
                http_status=200,
                answered_at=cell.answered_at,
                tokens=(cell.tokens, 0),
                usd=cell.usd or None,
                provider_request_id=source.provider_request_id or None,
                attempt=source.attempt or None,
                load=load,
            )
        self.missing -= len(indexes)
        if not self.missing:
            self._notify()

    def _keep_vectors(self, reply: ColumnReply) -> list[Callable[[], Vector]]:
        spool, loaders = self._vectors, list[Callable[[], Vector]]()
        for cell in reply.cells:
            about = cell.tokens, reply.sources[cell.source].model
            if spool is None:
                loaders.append(partial(Vector, cell.packed, *about))
            else:
                loaders.append(
                    partial(_spooled_vector, spool, spool.size, len(cell.packed), *about)
                )
                spool.append(cell.packed)
        return loaders

    def _add_part(self, index: int, arrival: Arrival) -> WireReply | None:
        """The whole reply once its last part is here. A gap before that part fails the call."""
        if self.failure:
            return None
        reply, text = arrival.reply, self._texts.get(index)
        if text is None or text.attempt != reply.attempt:
            if self._streamed and text and text.size:
                return self.fail(BROKEN)
            if reply.at:
                return None if reply.status == "part" else self.fail(BROKEN)
            text = self._texts[index] = _Received(reply.attempt, self._spools)
        if reply.at > text.size:  # Something before it is missing, and may yet be sent again.
            return None if reply.status == "part" else self.fail(BROKEN)
        text.spool, text.size = arrival.write_to(text.spool, text.size)
        if self._streamed and text.size:
            self.stream_head = self.stream_head or msgspec.structs.replace(
                reply, text="", body=wire.NO_BODY
            )
            self._notify()
        if reply.status == "part":
            return None
        is_text = reply.text is not None and reply.content_type != JSON_TYPE
        whole = spooled(reply, text.spool, size=text.size, is_text=is_text)
        if reply.error:
            whole = arrival.whole or in_memory(whole)
        arrival.whole = arrival.whole or whole
        return whole

    def fail(self, why: Fault) -> None:
        """End the call with this error, unless it is already over."""
        self._fail_with(wire.failure(why))

    def _fail_at(self, index: int, reply: WireReply) -> None:
        self._fail_with(naming_input(reply, index) if len(self.replies) > 1 else reply)

    def _fail_with(self, reply: WireReply) -> None:
        if not self.over:
            self.failure = reply
            self._notify()

    def _notify(self) -> None:
        if not self.wake.done():
            self.wake.set_result(None)


def _spooled_vector(spool: Spool, start: int, size: int, tokens: int, model: str) -> Vector:
    return Vector(packed=spool.read(start, size), tokens=tokens, model=model)


class PendingRequest:
    """A request that awaits its reply."""

    __slots__ = ("exchange", "index", "on_column", "partition", "plan")

    def __init__(self, exchange: Exchange, index: int, partition: int, plan: Plan | None) -> None:
        self.exchange, self.index, self.partition, self.plan = exchange, index, partition, plan
        self.on_column: Callable[[ColumnReply], None] | None = None
