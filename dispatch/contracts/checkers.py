"""Child processes for schema checks that may be costly. Unlike a thread, one can be stopped."""

from __future__ import annotations

import asyncio
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from contextlib import suppress

import msgspec
import structlog

from . import schema_check
from .schema_check import LENGTH, Check

log = structlog.get_logger()

_PROCESSES = 2
# An answer is worth more than its check, so it does not wait long for a turn.
_MAX_WAIT_S = 5
# The process limits its own work. This is for one that is frozen.
_MAX_RUN_S = 30
# A round trip costs several turns of a busy event loop, so many answers share one.
_TURN_BYTES = 2**20
_TURN_S = 1
_read_account = msgspec.json.Decoder(str | None).decode


class _Job:
    """The checks of one answer."""

    def __init__(self, checks: list[Check]) -> None:
        loop = asyncio.get_running_loop()
        self.request = msgspec.msgpack.encode(checks)
        self.problem: asyncio.Future[str | None] = loop.create_future()
        self.patience = loop.call_later(_MAX_WAIT_S, self.end, None)

    def end(self, problem: str | None) -> None:
        if not self.problem.done():
            self.problem.set_result(problem)


class Checkers:
    """A tenant uses one process at a time, so tenants take turns. Each starts when first needed."""

    def __init__(self) -> None:
        self._lines: dict[str, tuple[deque[_Job], asyncio.Task[None]]] = {}
        self._slots = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []

    async def close(self) -> None:
        tasks = [task for _, task in self._lines.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while self._idle:
            await _stop(self._idle.pop())

    async def problem(self, tenant: str, checks: list[Check]) -> str | None:
        """What is wrong, or "" if nothing is. None if the checks could not be finished."""
        if tenant not in self._lines:
            line = deque[_Job]()
            self._lines[tenant] = line, asyncio.create_task(self._serve(tenant, line))
        self._lines[tenant][0].append(job := _Job(checks))
        try:
            return await job.problem
        finally:
            job.patience.cancel()

    async def _serve(self, tenant: str, line: deque[_Job]) -> None:
        try:
            while line:
                async with self._slots:
                    await self._take_turn(line)
        except OSError as error:
            log.warning("a schema cannot be checked", error=repr(error))
        finally:
            del self._lines[tenant]
            for job in line:
                job.end(None)

    async def _take_turn(self, line: deque[_Job]) -> None:
        """Jobs that the turn does not reach stay in line for the next."""
        while line and line[0].problem.done():
            line.popleft()
        if not line:
            return
        self._idle = [each for each in self._idle if each.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        unanswered = True
        try:
            jobs, ends_at = _send(process, line), 0.0
            for job in jobs:
                if not await _hear(process, job):
                    return
                # From the first verdict, since a new process may have been slow to start.
                ends_at = ends_at or time.monotonic() + _TURN_S
                if job is not jobs[-1] and time.monotonic() > ends_at:
                    return
            unanswered = False
        finally:
            if unanswered:
                await _stop(process)
            else:
                self._idle.append(process)


def _send(process: Process, line: deque[_Job]) -> list[_Job]:
    """Give the process a turn's worth of jobs from the front of the line."""
    assert process.stdin
    jobs: list[_Job] = []
    requests = bytearray()
    for job in line:
        if not job.problem.done():
            jobs.append(job)
            requests += LENGTH.pack(len(job.request)) + job.request
            if len(requests) >= _TURN_BYTES:
                break
    process.stdin.write(requests)
    return jobs


async def _hear(process: Process, job: _Job) -> bool:
    """End the job that the process is at. Whether the process finished it, and so can go on."""
    assert process.stdout
    job.patience.cancel()
    problem: str | None = ""
    with suppress(TimeoutError):
        async with asyncio.timeout(_MAX_RUN_S):
            while (line := await process.stdout.readline()).endswith(b"\n"):
                if (said := _read_account(line)) == "":
                    job.end(problem)
                    return True
                problem = said
    job.end(problem or None)
    return False


async def _start() -> Process:
    # -P keeps the working folder off its path, and a session of its own keeps Ctrl-C from it.
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        schema_check.__file__,
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        start_new_session=True,
    )


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
