"""Whether a quota's refusals are those of single requests, or of its key, money or route."""

from __future__ import annotations

# With no probe to go by, so many different requests must be refused in a row.
_ENOUGH_REQUESTS = 5
# Keys are mended and outages end, so the evidence is renewed this often.
_EVIDENCE_S = 10


class Doubts:
    """The refusals with HTTP 402, 403 or 500 since one quota's last success.

    Each status may be about one request (its size, its content, a file that it names) or about
    all of them. Bad requests often come in a row, so a count proves little. Once no single request
    explains the refusals, a harmless probe decides.
    """

    def __init__(self) -> None:
        self.refusals = 0
        self._suspects: set[str] = set()  # The requests that were in every refused attempt.
        self._different: set[str] = set()  # One request of each refused attempt.
        self._verdict: int | None = None  # The status that every request gets.
        self._probed_at: float | None = None

    def clear(self) -> None:
        """A call was answered."""
        self.refusals = 0
        self._suspects, self._different = set(), set()
        self._verdict = self._probed_at = None

    def refused(self, fingerprints: list[str]) -> None:
        """Count a refused attempt, which carried these requests."""
        if self.refusals:
            self._suspects.intersection_update(fingerprints)
        else:
            self._suspects = set(fingerprints)
        self.refusals += 1
        if len(self._different) < _ENOUGH_REQUESTS:
            self._different.add(fingerprints[0])

    def probed(self, verdict: int | None, now: float) -> None:
        """A probe was refused with the status `verdict`. None: it could tell nothing."""
        self._verdict, self._probed_at = verdict, now

    def needs_probe(self, now: float) -> bool:
        return bool(self.refusals) and not self._suspects and not self._is_fresh(now)

    def holds_for_all(self, status: int, now: float) -> bool:
        """Whether any request would now be refused with this status."""
        if not self._is_fresh(now):
            return False
        if self._verdict is None:
            return len(self._different) >= _ENOUGH_REQUESTS
        return status == self._verdict

    def _is_fresh(self, now: float) -> bool:
        return self._probed_at is not None and now - self._probed_at < _EVIDENCE_S
