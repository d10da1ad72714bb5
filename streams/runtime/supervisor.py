"""A worker's background tasks. If one of them raises, the worker has failed."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from ...transport.tasks import end

T = TypeVar("T")


class Supervisor:
    def __init__(self) -> None:
        # A broken invariant stops the worker. The next one resumes from the table.
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    async def cancel_all(self) -> None:
        await end(*self._tasks)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)


async def run_steps(steps: Iterable[None]) -> None:
    """Do long work that gives way between its steps."""
    for _ in steps:
        await asyncio.sleep(0)
