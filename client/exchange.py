"""One call from its sending to its last reply. A many-input call is many requests."""

from __future__ import annotations

import asyncio

from ..schemas import wire
from ..schemas.errors import Fault, fault
from ..schemas.plan import Plan
from ..schemas.wire import Parts, WireReply

BROKEN = fault("stream_broken", "The answer broke off, because its worker or provider was lost")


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

    def add(self, index: int, reply: WireReply) -> WireReply | None:
        """Take a reply. If it is final, give it back whole."""
        if reply.error and not reply.at:
            self._fail_with(reply)
            return reply
        if reply.status == "part" or reply.at or self.chunks is not None:
            parts = self.parts.setdefault(index, Parts())
            if self.chunks is not None:
                if not parts.follows(reply):
                    return self.fail(BROKEN)
                if new := parts.add(reply):
                    self.first = self.first or reply
                    self.chunks.append(new)
                    self._notify()
            elif reply.status == "part":
                parts.add(reply)
            if reply.status == "part":
                return None
            if (whole := parts.whole(reply)) is None:
                return self.fail(BROKEN)
            reply = whole
        self.replies[index] = reply
        self.missing -= 1
        if reply.error:
            self._fail_with(reply)
        elif not self.missing:
            self._notify()
        return reply

    def fail(self, why: Fault) -> None:
        self._fail_with(wire.failure(why))

    def _fail_with(self, reply: WireReply) -> None:
        if self.failure is None and (self.missing or reply in self.replies):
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
