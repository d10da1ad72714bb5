"""The calls that workers report of flights that go on, less those that the audit has had since."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from ...schemas.stored.audit import Attempt, AuditRecord
from ...schemas.stored.control import Report
from ...schemas.stored.tally import Tally

# Far longer than any report stands, even by another machine's clock.
_RECENT_S = 60
_MAX_RECENT = 10_000


class Unaudited:
    """A report stands for a second or more, and a flight that it counts may end meanwhile."""

    def __init__(self) -> None:
        # Attempts that gave no answer, each after its flight's end and partition.
        self._recent = deque[tuple[float, int, Attempt]](maxlen=_MAX_RECENT)

    def add(self, record: AuditRecord, now: float) -> None:
        for attempt in record.attempts if record.at > now - _RECENT_S else ():
            if attempt.result != "answered":
                self._recent.append((record.at, record.partition, attempt))

    def beyond_the_audit(self, reports: Iterable[Report]) -> tuple[int, int]:
        """How many calls only these reports have, and how many of them got 429."""
        calls = throttled = 0
        for report in (each for each in reports if each.unaudited_calls):
            in_both, held = Tally(), set(report.partitions)
            for ended_at, partition, attempt in self._recent:
                was_counted = attempt.at + attempt.took_s <= report.unaudited_at < ended_at
                if was_counted and partition in held:
                    in_both.add_attempt(attempt)
            calls += max(0, report.unaudited_calls - in_both.calls)
            throttled += max(0, report.unaudited_429s - in_both.throttled)
        return calls, throttled
