"""Background tasks that a process cannot do without."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any


def start_essential(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """If it fails, the loop's exception handler hears at once, not when the task is collected."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.result())
    return task


async def end(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel the tasks and wait until they have ended. Their errors are not raised."""
    live = {task for task in tasks if task}
    while live:
        # More than once, because aiokafka swallows a cancellation in places.
        for task in live:
            task.cancel()
        _, live = await asyncio.wait(live, timeout=1)
