"""Whether a route is down, and when to try it again. Pure."""

from __future__ import annotations


class Breaker:
    """Opens after a run of failures, then lets one probe through now and then."""

    _FAILURES = 5
    _LONGEST_GAP_S = 2
    _FORGET_S = 60

    def __init__(self) -> None:
        self.open = False
        self.probe_at = 0.0
        self._failures = 0
        self._first_failed_at = self._last_failed_at = 0.0

    def open_for_s(self, now: float) -> float:
        """How long the route has been failing, or -1 if the breaker is closed."""
        return now - self._first_failed_at if self.open else -1

    def start(self, now: float) -> None:
        if self.open:
            self.probe_at = now + self._LONGEST_GAP_S

    def failed(self, started: float, wait_s: float, now: float, *, in_doubt: bool = False) -> None:
        """Count a failed attempt. `wait_s` is how long the provider asked us to stay away.

        A failure that is `in_doubt` may be its request's own, so it does not open the breaker.
        """
        if not self._failures or started - self._last_failed_at > self._FORGET_S:
            self._first_failed_at = now
        self._failures, self._last_failed_at = self._failures + 1, now
        if self._failures >= self._FAILURES and (self.open or not in_doubt):
            gap_s = min(self._LONGEST_GAP_S, max(0.25, (now - self._first_failed_at) / 2))
            self.open, self.probe_at = True, now + max(gap_s, wait_s)

    def answered(self) -> None:
        self.open = False
        self.probe_at = 0
        self._failures = 0
