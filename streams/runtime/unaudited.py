"""The failed attempts of flights that go on. The audit has those only once their flights end."""

from __future__ import annotations

from ...dispatch.call import Call
from ...schemas.stored.audit import Attempt
from ...schemas.stored.control import HEARTBEAT_S, Report
from ...schemas.stored.tally import Tally


class Unaudited:
    def __init__(self) -> None:
        self._calls: set[Call] = set()
        self._tally, self._counted_at = Tally(), 0.0

    def add(self, call: Call, attempt: Attempt) -> None:
        if attempt.first and attempt.result not in ("answered", "unsent"):
            self._calls.add(call)

    def describe(self, report: Report) -> None:
        # Reports are most frequent in a storm of 429s, which is when there is most to count.
        if report.at >= self._counted_at + HEARTBEAT_S / 2:
            self._tally, self._counted_at = self._count(), report.at
        report.unaudited_calls, report.unaudited_429s = self._tally.calls, self._tally.throttled
        report.unaudited_at = self._counted_at

    def _count(self) -> Tally:
        self._calls = {call for call in self._calls if call.active}
        tally = Tally()
        for call in self._calls:
            for attempt in call.attempts:
                tally.add_attempt(attempt)
        return tally
