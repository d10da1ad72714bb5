"""What is not set, and can be learnt only by calling. Pure: time is an argument."""

from __future__ import annotations

import math
from collections import deque


class LearntRate:
    """The cluster's limit, where the provider shows it only by refusing.

    It is at least what the provider admitted between two refusals, and less than the rate that
    was refused. We begin between the two, stay there a while, then go ever faster.
    """

    _MEMORY_S = 60
    _FEWEST = 5  # Fewer calls than this say nothing of a rate.

    def __init__(self) -> None:
        self._admitted: deque[list[int]] = deque(maxlen=self._MEMORY_S)  # Second, count.
        self._since_refusal = 0
        self._refused_at = self._resumed_at = -math.inf
        self._rate = 0.0
        self._ramp_s, self._steepness = 1.0, 1

    def per_s(self, now: float) -> float:
        """The calls a second to allow now, or 0 if no limit is known."""
        ramp = max(0, now - self._resumed_at) / self._ramp_s
        return self._rate * math.exp(ramp**self._steepness) if ramp < 3 else 0

    def count(self, calls: int, now: float) -> None:
        """Count any worker's calls as they start, and take them back if they are refused."""
        self._since_refusal += calls
        if not self._admitted or (calls > 0 and self._admitted[-1][0] != int(now)):
            self._admitted.append([int(now), 0])
        self._admitted[-1][1] += calls

    def learn(self, refused_at: float, until: float) -> None:
        """Call when a pause ends, by which time all the refusals that caused it are in."""
        pause_s = until - refused_at
        most = self.per_s(refused_at)
        if most and self._since_refusal >= self._FEWEST:
            least = self._since_refusal / max(refused_at - self._refused_at, pause_s, 1e-3)
            # One refusal may be chance, so it takes several to bring the rate far down.
            self._rate = max(math.sqrt(least * most), self._rate / 2)
            self._ramp_s, self._steepness = 20, 3
        else:
            # A first guess may be far too low, so it is left sooner.
            self._ramp_s, self._steepness = 5, 2
            total, self._rate = 0, 0
            for second, calls in reversed(self._admitted):
                age_s = max(0, refused_at - second - 1)
                if age_s >= self._MEMORY_S:
                    continue
                total += calls
                if total >= self._FEWEST:
                    self._rate = max(self._rate, total / max(age_s + pause_s, 1))
        self._refused_at, self._resumed_at, self._since_refusal = refused_at, until, 0
        self._ramp_s = max(self._ramp_s, 2 * pause_s)


class TokenScale:
    """How many tokens recent calls have used, for each one that was estimated."""

    _KEEP = 0.9

    def __init__(self) -> None:
        self._estimated = self._used = 0.0

    def of(self, estimate: int) -> int:
        return round(estimate * self._used / self._estimated) if self._estimated else estimate

    def learn(self, estimate: int, used: int) -> None:
        self._estimated = self._estimated * self._KEEP + estimate
        self._used = self._used * self._KEEP + used
