"""The failed attempts of flights that go on. The audit has those only once their flights end."""

from __future__ import annotations

from ...dispatch.call import Call
from ...schemas.stored.audit import Attempt
from ...schemas.stored.control import Report
from ...schemas.stored.tally import Tally


class Unaudited:
    def __init__(self) -> None:
        self._calls: set[Call] = set()

    def add(self, call: Call, attempt: Attempt) -> None:
        if attempt.first and attempt.result not in ("answered", "unsent"):
            self._calls.add(call)

    def describe(self, report: Report) -> None:
        self._calls = {call for call in self._calls if call.active}
        tally = Tally()
        for call in self._calls:
            for attempt in call.attempts:
                tally.add_attempt(attempt)
        report.unaudited_calls, report.unaudited_429s = tally.calls, tally.throttled
