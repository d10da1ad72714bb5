"""Reading the audit: the latest requests, one request's story, and the totals."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import aclosing
from operator import attrgetter

from ...client.history import Filter, History, look_up
from ...schemas.events.wire import TICKET
from ...schemas.stored.audit import AuditRecord
from ...schemas.stored.tally import Tally
from ...transport.connection import Connection
from .report import Report

OnRecords = Callable[[list[AuditRecord]], None]

_MAX_STORY_RECORDS = 100_000


async def read_story(connection: Connection, wanted: Filter) -> list[AuditRecord]:
    """Every record of the request `wanted.id`, oldest first. Empty if it has not ended."""
    return await look_up(connection, wanted, limit=_MAX_STORY_RECORDS)


class Audit:
    """One pass over the records that match. Call `scan` or `summarise`, and then maybe `follow`."""

    def __init__(
        self, connection: Connection, wanted: Filter, report: Report | None = None
    ) -> None:
        """`summarise` also adds to the `report`."""
        self._history, self._report = History(connection, wanted), report
        self.totals = Tally()

    @property
    def unreadable(self) -> int:
        """How many records were from a newer release, or not Carpool's."""
        return self._history.unreadable

    async def scan(self, on_records: OnRecords) -> None:
        """Pass on what the audit holds now, without adding it to `totals`."""
        async with aclosing(self._history.scan()) as runs:
            async for records in runs:
                on_records(records)

    async def summarise(self, *, latest: int = 0) -> list[AuditRecord]:
        """Add what the audit holds now to `totals`. Returns the latest records with a caller."""
        kept: list[AuditRecord] = []

        def add(records: list[AuditRecord]) -> None:
            for record in records:
                self.totals.add(record)
                if self._report:
                    self._report.add(record)
            if latest:
                kept.extend(filter(_has_a_caller, records))
                kept.sort(key=attrgetter("at"))
                del kept[:-latest]

        await self.scan(add)
        return kept

    async def follow(self, on_records: OnRecords) -> None:
        """Add new records to `totals` and pass them on, until cancelled."""
        async with aclosing(self._history.follow()) as runs:
            async for records in runs:
                for record in records:
                    self.totals.add(record)
                on_records(records)


def _has_a_caller(record: AuditRecord) -> bool:
    """A ticket's child requests are Carpool's own."""
    return any(not outcome.caller.startswith(TICKET) for outcome in record.requests)
