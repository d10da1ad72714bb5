"""Telling the cluster what this worker serves and uses, and hearing the same of the others."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...dispatch.dispatcher import Dispatcher
from ...schemas.stored.control import HEARTBEAT_S, Message, Report

# News travels at once, but no more often than this.
_GAP_S = 0.01


class Heartbeat:
    """Publishes a report every `HEARTBEAT_S`, and sooner after `hurry()`."""

    def __init__(
        self,
        worker: str,
        publish: Callable[[Message], None],
        describe: Callable[[Report], None],
    ) -> None:
        """`describe` adds to each report what the dispatcher does not know."""
        self._worker = worker
        self._publish = publish
        self._describe = describe
        self._sequence = 0
        self._news = asyncio.Event()
        self._echo = asyncio.Event()  # Our latest report has been read back.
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
        """Publish a report now."""
        self.save_accounts(dispatcher)
        self._sequence += 1
        report = Report(worker=self._worker, sequence=self._sequence, at=dispatcher.clock())
        dispatcher.describe(report)
        self._describe(report)
        self._publish(report)

    def save_accounts(self, dispatcher: Dispatcher[Any]) -> None:
        if dispatcher.quotas.accounts.changed:
            self._publish(dispatcher.quotas.accounts.ledger(dispatcher.clock()))

    def hear(self, report: Report, dispatcher: Dispatcher[Any]) -> None:
        """Pass on any worker's report from `control`. `run` waits for its own to come back."""
        echo = (report.worker, report.sequence) == (self._worker, self._sequence)
        dispatcher.hear(report, echo=echo)
        if echo:
            self._echo.set()
