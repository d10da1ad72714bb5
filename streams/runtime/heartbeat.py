"""Telling the cluster what this worker serves and uses, and hearing the same of the others."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from ...dispatch.dispatcher import Dispatcher
from ...schemas.stored.control import HEARTBEAT_S, Message, Report

# News travels at once, but no more often than this.
_GAP_S = 0.01


class Heartbeat:
    def __init__(
        self,
        worker: str,
        publish: Callable[[Message], None],
        describe: Callable[[Report], None],
    ) -> None:
        self._worker, self._publish, self._describe = worker, publish, describe
        self._sequences = count(1)
        self._sequence = 0
        self._news, self._echo = asyncio.Event(), asyncio.Event()
        self.hurry = self._news.set

    async def run(self, dispatcher: Dispatcher[Any]) -> None:
        while True:
            self._news.clear()
            self._echo.clear()
            self.beat(dispatcher)
            # Claims on shared limits are safe only with one report on its way at a time.
            await self._echo.wait()
            await asyncio.sleep(_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._news.wait()

    def beat(self, dispatcher: Dispatcher[Any]) -> None:
        self.save_accounts(dispatcher)
        self._sequence = next(self._sequences)
        report = Report(worker=self._worker, sequence=self._sequence, at=dispatcher.clock())
        dispatcher.describe(report)
        self._describe(report)
        self._publish(report)

    def save_accounts(self, dispatcher: Dispatcher[Any]) -> None:
        if dispatcher.quotas.accounts.changed:
            self._publish(dispatcher.quotas.accounts.ledger(dispatcher.clock()))

    def hear(self, report: Report, dispatcher: Dispatcher[Any]) -> None:
        echo = (report.worker, report.sequence) == (self._worker, self._sequence)
        dispatcher.hear(report, echo)
        if echo:
            self._echo.set()
