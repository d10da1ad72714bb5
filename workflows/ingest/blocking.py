"""Running a job from a program that may have an event loop and logs of its own."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import structlog
import uvloop

T = TypeVar("T")


def quieten_logs() -> None:
    """Unless the program has set its logs up, each step of a worker's start would be printed."""
    if not structlog.is_configured():
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    for library in map(logging.getLogger, ("aiokafka", "faust", "mode")):
        if not library.hasHandlers():
            library.addHandler(logging.NullHandler())


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, since a notebook's own has a loop already. An interrupt cancels the work."""
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)

    async def watch() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(watch())

    with ThreadPoolExecutor(1, thread_name_prefix="carpool") as pool:
        running = pool.submit(run)
        try:
            wait([running])
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
    return running.result()
