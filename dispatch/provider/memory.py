"""Bounded memory for answers, from the provider's socket until Kafka has them.

An answer that has no room is not read any further, so TCP holds the rest at the provider.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

# Up to these sizes an answer needs no room to be read, or to be sent on.
_FREE_READ_BYTES = 2**18
_FREE_SEND_BYTES = 2**16
# On its way to Kafka an answer is stored once, and encoded for its first waiter and for the rest.
_COPIES = 3
POLL_S = 0.01


class Unwritten(Protocol):
    """What Kafka has not acknowledged yet."""

    @property
    def large_size(self) -> int:
        """Bytes in large records."""
        ...

    @property
    def congested(self) -> bool:
        """Whether even small records should wait."""
        ...


class _Nothing:
    large_size = 0
    congested = False


class Pool:
    """An owner may hold as much as it leaves free, so there is always room for a smaller one.

    One owner at a time may take any amount. Otherwise half-read answers could fill the pool and
    wait for each other, and an answer larger than the pool could never be read.
    """

    def __init__(self, max_bytes: int, used_elsewhere: Callable[[], int] = lambda: 0) -> None:
        self._max_bytes, self._used_elsewhere = max_bytes, used_elsewhere
        self._held: dict[object, int] = {}
        self._total = 0
        self._unlimited: object = None
        self._waiting: dict[object, tuple[int, asyncio.Future[None]]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def take(self, owner: object, size: int) -> bool:
        """Hold `size` bytes in all, if there is room now."""
        others, elsewhere = self._total - self._held.get(owner, 0), self._used_elsewhere()
        if 2 * size <= self._max_bytes - others - elsewhere:
            self._held[owner], self._total = size, others + size
            if owner is self._unlimited:  # A stream may last for minutes, and others need a turn.
                self._unlimited = None
            return True
        if owner is self._unlimited:
            return True
        is_next = next(iter(self._waiting), owner) is owner
        if self._unlimited is None and is_next and 2 * elsewhere <= self._max_bytes:
            self._total -= self._held.pop(owner, 0)
            self._unlimited = owner
            return True
        return False

    async def wait(self, owner: object, size: int) -> None:
        """Return once `take` has succeeded."""
        granted = asyncio.get_running_loop().create_future()
        self._waiting[owner] = size, granted
        self._poll_soon()
        try:
            await granted
        finally:
            self._waiting.pop(owner, None)

    def release(self, owner: object) -> None:
        self._total -= self._held.pop(owner, 0)
        if owner is self._unlimited:
            self._unlimited = None

    def _poll_soon(self) -> None:
        # Nothing tells the pool when what is used elsewhere has shrunk.
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(POLL_S, self._poll)

    def _poll(self) -> None:
        self._timer = None
        for owner, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self.take(owner, size):
                del self._waiting[owner]
                granted.set_result(None)
        self._poll_soon()


class AnswerMemory:
    """One worker's room for answers. Each `owner` must be released in the end."""

    def __init__(self, max_bytes: int, unwritten: Unwritten | None = None) -> None:
        self.unwritten = unwritten or _Nothing()
        # The rest is for the copies that parsing makes, of one answer at a time.
        self._reading = Pool(max_bytes // 4)
        self._sending = Pool(max_bytes // 2, lambda: self.unwritten.large_size)

    def room_to_read(self, owner: object, size: int) -> Awaitable[None] | None:
        """What to wait for, if anything, before reading on with `size` bytes in memory."""
        size -= _FREE_READ_BYTES
        if size <= 0 or self._reading.take(owner, size):
            return None
        return self._reading.wait(owner, size)

    def room_to_send(self, owner: object, size: int) -> Awaitable[None] | None:
        """What to wait for, if anything, before handing on a whole answer of `size` bytes."""
        if size <= _FREE_SEND_BYTES or self._sending.take(owner, _COPIES * size):
            return None
        return self._sending.wait(owner, _COPIES * size)

    async def until_uncongested(self) -> None:
        while self.unwritten.congested:
            await asyncio.sleep(10 * POLL_S)

    def release(self, owner: object) -> None:
        self._reading.release(owner)
        self._sending.release(owner)
