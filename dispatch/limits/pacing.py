"""How fast calls may start. Pure: time is an argument."""

from __future__ import annotations

import math

FIRST_WINDOW = 16
# Long enough for the report of one worker's call to reach the others.
_TURN_S = 0.1


class Bucket:
    """A token bucket that may go into debt, so that a large cost is never refused."""

    def __init__(self, rate: float, burst: float) -> None:
        self.rate, self.burst = rate, burst
        self.ready_at = -math.inf  # When its debt is paid.

    def level(self, now: float) -> float:
        return min(self.burst, (now - self.ready_at) * self.rate)

    def take(self, amount: float, now: float) -> None:
        self.ready_at = now - (self.level(now) - amount) / self.rate

    def resize(self, rate: float, burst: float, now: float) -> None:
        level = self.level(now)
        if level < self.burst:
            self.ready_at = now - level / rate
        self.rate, self.burst = rate, burst


class SharedRate:
    """A limit per minute that holds for the whole cluster.

    Every worker charges everyone's use to its own copy of one bucket, so a busy worker gets what
    idle ones leave. A second bucket holds it to an equal part while others are waiting too.
    """

    # The margin pays for bursts and for reports on their way, so that no minute is over.
    _USABLE_PART = 0.97

    def __init__(self, per_minute: float, burst: float, now: float) -> None:
        self._cluster_bucket = Bucket(rate=1, burst=0)
        self._own_bucket = Bucket(rate=1, burst=0)
        self._workers = self._waiting = 1
        self._ahead = 0
        self._cost = 1.0  # Of our last call.
        self.unreported = 0.0  # Our use since our last report.
        self.resize(per_minute, burst, now)

    def resize(self, per_minute: float, burst: float, now: float) -> None:
        self.per_minute, self._burst = per_minute, burst
        rate, spare = per_minute * self._USABLE_PART / 60, max(0, burst - 1)
        self._cluster_bucket.resize(rate, spare, now)
        # With nothing to spare, a timer that fires late would cost part of a slot.
        own_spare = max(min(spare, 0.5), burst / self._workers - 1)
        self._own_bucket.resize(rate / self._waiting, own_spare, now)

    @property
    def per_s(self) -> float:
        return self._cluster_bucket.rate

    def level(self, now: float) -> float:
        return self._cluster_bucket.level(now)

    def divide(self, workers: int, waiting: int, ahead: int, now: float) -> None:
        """`waiting` counts this worker. `ahead` of the others have waited longer than it has."""
        self._ahead = ahead
        if (workers, waiting) != (self._workers, self._waiting):
            self._workers, self._waiting = workers, waiting
            self.resize(self.per_minute, self._burst, now)

    def ready_at(self) -> float:
        """When this worker's next call may start."""
        ready_at, slot_s = self._cluster_bucket.ready_at, self._cost / self._cluster_bucket.rate
        if self._cost * self._waiting > self._burst:
            # There is no room for a call from each at once, so they go in turn.
            ready_at += self._ahead * min(_TURN_S, slot_s)
        elif self._waiting > 1 and not self._ahead:
            # It is our turn, and a busy worker would take each slot before we saw it free.
            ready_at -= slot_s
        return max(ready_at, self._own_bucket.ready_at)

    def take(self, amount: float, now: float, own: bool = True) -> None:
        """Charge our `own` use or another worker's. A negative amount corrects an estimate."""
        self._cluster_bucket.take(amount, now)
        if own:
            self._own_bucket.take(amount, now)
            self.unreported += abs(amount)
            self._cost = amount if amount > 0 else self._cost

    def is_urgent(self, now: float) -> bool:
        """Whether the others might go over the limit unless they hear of our use now."""
        much = 2 * self.unreported * self._workers >= self._burst
        tight = self.unreported > 0 and 2 * self._cluster_bucket.level(now) < self._burst
        return self._workers > 1 and (much or tight)

    def at_most(self, remaining: float, now: float) -> None:
        """The provider has said how much is left."""
        next_call = max(1, min(self._cost, self.per_minute / 10))
        excess = self._cluster_bucket.level(now) - (remaining - next_call)
        if excess > 0:
            self._cluster_bucket.take(excess, now)
        # The others have heard the same, and may all use it before they hear from each other.
        own_excess = self._own_bucket.level(now) - remaining / self._workers
        if self._workers > 1 and own_excess > 0:
            self._own_bucket.take(own_excess, now)


class Window:
    """Bounds the calls that might yet be refused, and doubles while none is.

    Without it, a burst would learn of a limit only after all of it had been sent.
    """

    _PATIENCE_S = 0.25

    def __init__(self) -> None:
        self.size = FIRST_WINDOW
        # A refusal comes back quickly, so a call that has run this long was admitted.
        self.patience_s = self._PATIENCE_S
        self._unproven: dict[str, float] = {}  # When each attempt started, oldest first.

    def ready_at(self, now: float) -> float:
        while len(self._unproven) >= self.size:
            attempt, started = next(iter(self._unproven.items()))
            if now < started + self.patience_s:
                return started + self.patience_s
            del self._unproven[attempt]
            self.size += 1
        return now

    def start(self, attempt: str, now: float) -> None:
        self._unproven[attempt] = now

    def end(self, attempt: str, admitted: bool) -> None:
        full = 2 * len(self._unproven) > self.size
        if self._unproven.pop(attempt, None) is not None and admitted and full:
            self.size += 1

    def refused_after(self, took_s: float) -> None:
        """Learn how long a refusal takes to come back."""
        self.patience_s = min(2, max(self._PATIENCE_S, 1.5 * took_s))

    def shut(self) -> None:
        """Begin again with one call at a time."""
        self.size = 1
        self._unproven.clear()
