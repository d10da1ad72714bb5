"""A partition's unfinished batches in its journal. The dispatcher runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import get_args

from msgspec.structs import replace

from ....schemas.stored.audit import Attempt, AuditRecord, Trail
from ....schemas.stored.discounts import BatchEntry, BatchStep
from .journal import Journal, Member
from .rows import RowData


class _Batch(Member, kw_only=True):
    entry: BatchEntry

    def write(self, data: RowData) -> int:
        data.batches.append(self.entry)
        return 500 + len(self.entry.keys)


class JournalledBatches:
    """The dispatcher's `BatchJournal`."""

    def __init__(
        self,
        *,
        journal: Journal,
        audit: Trail,
        is_owned: Callable[[], bool],
        is_warm: Callable[[], bool],
        tick: Callable[[float], None],
    ) -> None:
        self._journal, self._audit = journal, audit
        self._is_owned, self._is_warm, self._tick = is_owned, is_warm, tick
        self._batches: dict[str, _Batch] = {}

    @property
    def owned(self) -> bool:
        return self._is_owned()

    @property
    def ready(self) -> bool:
        return self._is_warm()

    def restore(self, stored: Iterable[BatchEntry]) -> list[BatchEntry]:
        """Take over a former owner's. If two rows have one batch, the later step holds."""
        steps = get_args(BatchStep)
        latest = {
            each.name: each for each in sorted(stored, key=lambda each: steps.index(each.step))
        }
        for entry in latest.values():
            self._keep(entry)
        return list(latest.values())

    def write(self, entry: BatchEntry, now: float) -> None:
        self._tick(now)  # Vectors that have just come are stored by a timer.
        self._keep(entry)

    def _keep(self, entry: BatchEntry) -> None:
        if batch := self._batches.get(entry.name):
            batch.entry = replace(entry)
            self._journal.touch(batch)
        else:
            batch = self._batches[entry.name] = _Batch(entry=replace(entry))
            self._journal.add(batch)

    def erase(self, entry: BatchEntry) -> None:
        if batch := self._batches.pop(entry.name, None):
            self._journal.finish(batch, urgent=True)

    def audit_unclaimed(self, entry: BatchEntry, attempt: Attempt, now: float) -> None:
        record = AuditRecord(v=1, kind="flight", at=now, tenant=entry.tenant, requests=[])
        record.partition, record.url, record.action = self._audit.partition, entry.path, "abandoned"
        record.route, record.model = entry.route, entry.model
        record.attempts, record.usd = [attempt], attempt.usd
        self._audit.records.append(record)
