"""How fast calls may start. Pure: time is an argument."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from zlib import crc32

# A refusal comes back quickly. A call that has run this long is taken to have been admitted.
ADMITTED_AFTER_S = 0.25
FIRST_WINDOW = 16


class Bucket:
    """A token bucket that may go into debt, so that a large cost is never refused."""

    def __init__(self, rate: float, burst: float, now: float) -> None:
        self.rate, self.burst = rate, burst
        self._level, self._at = burst, now

    def level(self, now: float) -> float:
        self._level = min(self.burst, self._level + max(0, now - self._at) * self.rate)
        self._at = now
        return self._level

    def wait_s(self, now: float) -> float:
        return max(0, -self.level(now) / self.rate)

    def take(self, amount: float, now: float) -> None:
        self._level = min(self.burst, self.level(now) - amount)


class SharedRate:
    """A limit per minute that holds for the whole cluster.

    Every worker charges everyone's use to its own copy of one bucket, so a busy worker gets what
    idle ones leave. A second bucket holds it to an equal part while others are waiting too.
    """

    # The margin pays for bursts and for reports on their way, so that no minute is over.
    _USE = 0.97

    def __init__(self, per_minute: float, now: float, burst: float | None = None) -> None:
        self.per_minute = per_minute
        self._burst = per_minute / 120 if burst is None else burst
        self._all = Bucket(per_minute * self._USE / 60, max(0, self._burst - 1), now)
        self._own = Bucket(self._all.rate, self._all.burst, now)

    def divide(self, workers: int, waiting: int, now: float) -> None:
        self._own.level(now)
        self._own.rate = self._all.rate / waiting
        self._own.burst = max(0, self._burst / workers - 1)

    def wait_s(self, now: float) -> float:
        return max(self._all.wait_s(now), self._own.wait_s(now))

    def take(self, amount: float, now: float, own: bool = True) -> None:
        self._all.take(amount, now)
        if own:
            self._own.take(amount, now)

    def at_most(self, remaining: float, now: float) -> None:
        """The provider has said how much is left."""
        self._all.take(max(0, self._all.level(now) - (remaining - 1)), now)


class Window:
    """Bounds the calls that might yet be refused, and doubles while none is.

    Without it, a burst would learn of a limit only after all of it had been sent.
    """

    def __init__(self) -> None:
        self.size = FIRST_WINDOW
        self._unproven: dict[str, float] = {}

    def wait_s(self, now: float) -> float:
        if len(self._unproven) < self.size:
            return 0
        for attempt, started in list(self._unproven.items()):
            if now < started + ADMITTED_AFTER_S:
                break
            del self._unproven[attempt]
            self.size += 1
        if len(self._unproven) < self.size:
            return 0
        return next(iter(self._unproven.values())) + ADMITTED_AFTER_S - now

    def start(self, attempt: str, now: float) -> None:
        self._unproven[attempt] = now

    def end(self, attempt: str, admitted: bool) -> None:
        full = 2 * len(self._unproven) > self.size
        if self._unproven.pop(attempt, None) is not None and admitted and full:
            self.size += 1

    def shut(self) -> None:
        self.size = 1
        self._unproven.clear()


class LearntRate:
    """This worker's part of a limit that the provider shows only by refusing.

    The provider's allowance is empty at each refusal, so what it admitted between two of them is
    its rate. We go a little under that, then ever faster until it refuses again.
    """

    _MEMORY_S = 60
    _FEWEST = 5  # Fewer calls than this say nothing of a rate.

    def __init__(self) -> None:
        self._admitted: deque[list[int]] = deque(maxlen=self._MEMORY_S)  # Second, count.
        self._since_refusal = 0
        self._refused_at = self._resumed_at = -math.inf
        self._rate = 0.0
        self._ramp_s = 10.0
        self._next_at = 0.0

    def rate(self, now: float) -> float:
        """Calls a second, or 0 if no limit is known."""
        ramp = max(0, now - self._resumed_at) / self._ramp_s
        return self._rate * math.exp(ramp**2) if ramp < 4 else 0

    def wait_s(self, now: float) -> float:
        return max(0, self._next_at - now)

    def start(self, now: float) -> None:
        if rate := self.rate(now):
            # A timer that fires late must not cost a slot.
            self._next_at = max(self._next_at, now - 0.5 / rate) + 1 / rate
        self._since_refusal += 1
        if not self._admitted or self._admitted[-1][0] != int(now):
            self._admitted.append([int(now), 0])
        self._admitted[-1][1] += 1

    def refused(self) -> None:
        self._since_refusal -= 1
        if self._admitted:
            self._admitted[-1][1] -= 1

    def learn(self, refused_at: float, until: float) -> None:
        """Call when a pause ends, by which time all the refusals that caused it are in."""
        pause_s = until - refused_at
        if self._rate and self.rate(refused_at) and self._since_refusal >= self._FEWEST:
            measured = self._since_refusal / max(refused_at - self._refused_at, pause_s, 1e-3)
            self._rate = max(measured, self._rate / 2) * 0.95
        else:
            total, best = 0, 0.0
            for second, calls in reversed(self._admitted):
                age_s = max(0, refused_at - second - 1)
                if age_s < self._MEMORY_S and (total := total + calls) >= self._FEWEST:
                    best = max(best, total / max(age_s + pause_s, 1))
            self._rate = best
        self._refused_at, self._resumed_at, self._since_refusal = refused_at, until, 0
        self._ramp_s = max(10, 2 * pause_s)
        self._next_at = 0


class Claim:
    """This worker's hold on part of a count that the cluster must never exceed.

    A worker publishes a claim, and uses it only once it has read it back from the log and the
    others' claims leave room. Everyone reads the log in the same order, so no two take one slot.
    """

    def __init__(self) -> None:
        self.published = self._echoed = self.granted = 0

    def publish(self, claim: int) -> int:
        self.published = claim
        self._echoed = min(self._echoed, claim)
        self.granted = min(self.granted, claim)
        return claim

    def settle(self, unclaimed: int, echo: bool) -> None:
        if echo:
            self._echoed = self.published
        self.granted = min(self._echoed, max(self.granted, unclaimed))

    def spend(self) -> None:
        self.published -= 1
        self._echoed -= 1
        self.granted -= 1


def fair_share(capacity: int, demands: Mapping[str, int], worker: str, now: float) -> int:
    """Max-min fairness. The odd slot goes to another worker each second."""
    order = sorted(
        demands, key=lambda w: (min(demands[w], capacity), crc32(f"{w}{now:.0f}".encode()))
    )
    for rank, name in enumerate(order):
        share = min(demands[name], math.ceil(max(0, capacity) / (len(order) - rank)))
        if name == worker:
            return share
        capacity -= share
    return 0
