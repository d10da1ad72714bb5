"""One call from its sending to its last reply. A many-input call is many requests."""

from __future__ import annotations

import asyncio

from ..schemas import wire
from ..schemas.errors import Fault, fault
from ..schemas.plan import Plan
from ..schemas.wire import Parts, WireReply

BROKEN = fault("stream_broken", "The answer broke off, because its worker or provider was lost")


class Arrival:
    """One reply, which may be for many requests. They share its bytes, however many there are."""

    __slots__ = ("content", "reply", "whole")

    def __init__(self, reply: WireReply) -> None:
        self.reply = reply
        self.content: bytes | None = None
        self.whole = None if reply.at or reply.status == "part" else reply

    def add_to(self, parts: Parts) -> bytes | None:
        self.content = self.content or self.reply.content
        return parts.add(self.reply, self.content)


class Exchange:
    __slots__ = ("chunks", "failure", "first", "missing", "parts", "replies", "round", "wake")

    def __init__(self, count: int, streamed: bool = False) -> None:
        self.replies: list[WireReply | None] = [None] * count
        self.missing = count
        self.failure: WireReply | None = None
        self.parts: dict[int, Parts] = {}
        self.first: WireReply | None = None  # Of a stream.
        self.chunks: list[bytes] | None = [] if streamed else None  # Not yet handed on.
        self.round = 0  # Of the outbox.
        self.wake: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def over(self) -> bool:
        return not self.missing or self.failure is not None

    def add(self, index: int, arrival: Arrival) -> bool:
        """Take a reply. Whether it was the request's last."""
        reply = arrival.whole
        if reply is None or (self.chunks is not None and not reply.error):
            reply = self._add_part(index, arrival)
        if reply is None:
            return False
        self.replies[index] = reply
        if reply.error:
            self._fail_with(reply)
        self.missing -= 1
        if not self.missing:
            self._notify()
        return True

    def _add_part(self, index: int, arrival: Arrival) -> WireReply | None:
        reply, parts = arrival.reply, self.parts.setdefault(index, Parts())
        if self.chunks is not None and not parts.follows(reply):
            return self.fail(BROKEN)
        new = arrival.add_to(parts)
        if new and self.chunks is not None and not self.failure:
            self.first = self.first or reply
            self.chunks.append(new)
            self._notify()
        if reply.status == "part":
            return None
        if new is None:
            return self.fail(BROKEN)
        arrival.whole = arrival.whole or parts.whole(reply)
        return arrival.whole

    def fail(self, why: Fault) -> None:
        self._fail_with(wire.failure(why))

    def _fail_with(self, reply: WireReply) -> None:
        if not self.over:
            self.failure = reply
            self._notify()

    def _notify(self) -> None:
        if not self.wake.done():
            self.wake.set_result(None)


class Sent:
    """A request that awaits its reply."""

    __slots__ = ("exchange", "index", "partition", "plan")

    def __init__(self, exchange: Exchange, index: int, partition: int, plan: Plan | None) -> None:
        self.exchange, self.index, self.partition, self.plan = exchange, index, partition, plan
