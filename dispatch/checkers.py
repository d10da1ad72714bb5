"""Child processes for schema checks that may be costly. Unlike a thread, one can be stopped."""

from __future__ import annotations

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import defaultdict
from contextlib import AsyncExitStack, suppress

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
_read_account = msgspec.json.Decoder(str | None).decode


class Checkers:
    """A tenant uses one process at a time, so tenants take turns. Each starts when first needed."""

    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slots = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def problem(self, tenant: str, checks: list[Check]) -> str | None:
        """What is wrong, or "" if nothing is. None if the checks could not be finished."""
        try:
            async with AsyncExitStack() as turn:
                async with asyncio.timeout(_MAX_WAIT_S):
                    await turn.enter_async_context(self._turns[tenant])
                    await turn.enter_async_context(self._slots)
                async with asyncio.timeout(_MAX_RUN_S):
                    return await self._run(checks)
        except TimeoutError:
            return None
        except OSError as error:
            log.warning("a schema cannot be checked", error=repr(error))
            return None

    async def _run(self, checks: list[Check]) -> str | None:
        self._idle = [each for each in self._idle if each.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        assert process.stdin and process.stdout
        problem: str | None = ""
        finished = False
        try:
            request = msgspec.msgpack.encode(checks)
            process.stdin.write(LENGTH.pack(len(request)) + request)
            while (line := await process.stdout.readline()).endswith(b"\n"):
                if (said := _read_account(line)) == "":
                    finished = True
                    return problem
                problem = said
            return problem or None
        finally:
            if finished:
                self._idle.append(process)
            else:
                await _stop(process)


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
