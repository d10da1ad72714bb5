"""429s that come whatever the load, as from a provider whose capacity is shared. Pure."""

from __future__ import annotations

import math

# One sign may be a limit that has been lowered.
_SIGNS_NEEDED = 2
_SLOWER, _FEWER = 0.9, 0.8
# Strays are at most one call in so many, give or take a few that chance brings together.
_ONE_IN, _TOGETHER = 10, 4
_MEMORY_S = 300


class Strays:
    """Tells when slowing down has not stopped the 429s, and then which ones need no pause.

    A limit does not refuse a lighter load than it has just carried, so each such 429 is a sign.
    After enough signs, 429s are excused for as long as they stay few. If there is a limit after
    all, they soon grow many, and it is learnt as usual.
    """

    def __init__(self) -> None:
        self._carried_per_s = 0.0  # The most from pause to pause, since the last sign.
        self._largest_crowd = 0
        self._signs = 0
        self._paused_at = self._seen_at = -math.inf
        self._owed = 0  # The answers that it would take to make the latest 429s few.

    def are_shown(
        self, *, admitted_per_s: float, refused_per_s: float, crowd: int, now: float
    ) -> bool:
        """Weigh a pause, and tell whether it is the last sign that was needed.

        `refused_per_s` is the pace that was in force, or 0, and `crowd` the calls that were open.
        """
        if now - self._paused_at > _MEMORY_S:
            self._carried_per_s, self._largest_crowd, self._signs = 0, 0, 0
        self._paused_at = now
        is_slower = 0 < refused_per_s < _SLOWER * self._carried_per_s
        if is_slower and crowd <= _FEWER * self._largest_crowd:
            self._signs, self._carried_per_s = self._signs + 1, 0
        self._carried_per_s = max(self._carried_per_s, admitted_per_s)
        self._largest_crowd = max(self._largest_crowd, crowd)
        if self._signs < _SIGNS_NEEDED:
            return False
        self._signs, self._owed, self._seen_at = 0, 0, now
        return True

    def forget_rate(self) -> None:
        self._carried_per_s = 0

    def answered(self, now: float) -> None:
        if self._owed == 1:  # The 429s stayed few, so they were strays too.
            self._seen_at = now
        self._owed = max(0, self._owed - 1)

    def excuse(self, now: float) -> bool:
        """Count a 429. True if it is taken for a stray."""
        if now - self._seen_at > _MEMORY_S:
            return False
        self._owed += _ONE_IN - 1
        if self._owed <= _ONE_IN * _TOGETHER:
            return True
        self._owed, self._seen_at = 0, -math.inf  # They grow with the load after all.
        return False
