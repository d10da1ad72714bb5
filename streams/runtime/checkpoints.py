"""Running checkpoints one at a time, and knowing from their commits that we are still the owner."""

from __future__ import annotations

import asyncio
import time

from ...transport.outbox import Outbox
from ..core.recovery.checkpoint import checkpoint
from ..core.recovery.holdings import Holdings
from ..core.state.position import Commit
from .faust_adapter import Group
from .supervisor import Supervisor


class Checkpoints:
    def __init__(
        self, *, holdings: Holdings, group: Group, outbox: Outbox, supervisor: Supervisor
    ) -> None:
        self._holdings, self._group = holdings, group
        self._outbox, self._supervisor = outbox, supervisor
        self._running = asyncio.Lock()
        self._next: asyncio.Task[bool] | None = None
        self._exact = False
        self.owner_until = 0.0  # No other worker can have our partitions before this.

    async def take(self, *, exact: bool = False) -> bool:
        """Wait for a checkpoint that begins after this call. Those who ask together share one."""
        self._exact |= exact
        if self._next is None:
            self._next = self._supervisor.spawn(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> bool:
        async with self._running:
            exact, self._exact, self._next = self._exact, False, None
            # After a failure the state is suspect, so the last checkpoint is the one to keep.
            if self._supervisor.failure.done():
                return False
            partitions = self._holdings.owned
            return await checkpoint(partitions, self._group, self._outbox, time.time(), exact)

    async def committed(self, numbers: set[int]) -> dict[int, Commit]:
        async with self._running:  # One that is under way may still write their rows.
            return await self._group.committed(numbers)

    @property
    def ownership_is_lapsing(self) -> bool:
        return self.owner_until - time.time() < self._group.session_s * 3 / 4

    async def confirm_ownership(self) -> bool:
        """Kafka takes a commit only from a member, which it then keeps for a session."""
        began = time.time()
        async with self._running:
            held = self._holdings.held
            commits = {number: each.position.committed for number, each in held.items()}
            if confirmed := bool(commits) and await self._group.commit(commits):
                self.owner_until = began + self._group.session_s
        return confirmed
