"""How many calls a provider works on at once, where it queues the rest in silence. Pure.

A slow answer proves nothing, but some answers prove parallel work: one that overtakes earlier
calls, one that is quick though many were ahead, and several that end together. So the calls that
may be open are a multiple of what is proven, which at a provider with no limit keeps growing.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

# Until a queue is seen, so many may be open in the cluster, or so many times what is proven.
_FIRST_REACH, _REACH = 32, 4
# In silence, that doubles this often. Any slower would hold back a provider with long answers.
_DOUBLING_S = 0.5
# Behind a queue, a few calls wait at the server, so that it is never idle.
_QUEUED_REACH = 1.5
# Calls that start closer than this may arrive in either order.
REORDER_S = 0.05
# No answer counts as quicker than this, or a busy worker would look like a queue itself.
_SHORTEST_S = 0.1
_WAITS_TO_BELIEVE = 4
_MANY = 12  # Most of a worker's first burst.
# First answers are often slow, which makes the proof too high. So it is renewed soon, at first.
_RENEWALS_S = (4, 8, 32)


class _Open(NamedTuple):
    started: float
    ahead: int  # The calls that surely reached the provider before it, and had not ended.
    ended_before: int  # How many calls had ended when it started.
    size: int


class Parallelism:
    """One worker's view. Each finds its own part of the provider, so they need not agree."""

    def __init__(self) -> None:
        self.workers = 1
        self.proven = 0.0
        self.queues = False
        self.known_to_queue = False  # Then silence is no reason to send more.
        self.open: dict[str, _Open] = {}
        self._streaming: set[str] = set()
        self._fresh: dict[str, float] = {}  # The open calls that have only just started.
        self._ended = 0
        self._answered_at: deque[float] = deque()
        self._quickest_s: dict[int, float] = {}  # By size.
        self._unqueued_s = 0.0  # The time of the latest call that cannot have waited.
        self._waits = 0
        self._reach = 0
        self._full_at = self._doubles_at = math.inf
        # While it queues, the proof is renewed now and then with a call that need not wait.
        self._newly_proven, self._first_proven, self._renew_at = 0.0, 0.0, 0.0
        self._renewals = 0
        self._draining = False
        self._yardstick = ""

    @property
    def allowed(self) -> int:
        if not self.queues:
            first = _FIRST_REACH // 4 if self.known_to_queue else _FIRST_REACH
            return max(first // self.workers, 4, self._reach, int(_REACH * self.proven))
        if self._draining:
            return max(1, int(self.proven / 2))
        return max(2, math.ceil(_QUEUED_REACH * self.proven - 0.1))

    def believe(self, proven: float, now: float) -> None:
        """The provider queues what is beyond about so many calls."""
        self.queues, self.proven, self._first_proven = True, proven, proven
        self._newly_proven, self._renewals = 0, 0
        self._plan_renewal(now, took_s=self._unqueued_s)

    def ready_at(self, now: float) -> float:
        """Infinite if a call must end first."""
        if len(self.open) < self.allowed:
            return now
        if self.queues or self.known_to_queue:
            return math.inf
        if self._full_at == math.inf:
            self._full_at, self._doubles_at = now, now + _DOUBLING_S
        if now < self._doubles_at:
            return self._doubles_at
        self._reach, self._doubles_at = 2 * len(self.open), now + _DOUBLING_S
        return now

    def start(self, attempt: str, *, inputs: int, now: float) -> None:
        fresh = self._fresh
        while fresh and now - fresh[oldest := next(iter(fresh))] > REORDER_S:
            del fresh[oldest]
        self.open[attempt] = _Open(
            started=now,
            ahead=len(self.open) - len(fresh),
            ended_before=self._ended,
            size=round(2 * math.log2(inputs)),
        )
        fresh[attempt] = now
        if self._draining and not self._yardstick:
            self._yardstick = attempt

    def stream(self, attempt: str) -> None:
        """Its answer has begun, so it is at work."""
        self._streaming.add(attempt)
        self._prove(len(self._streaming))

    def end(self, attempt: str, *, answered: bool, now: float) -> None:
        call = self.open.pop(attempt)
        self._fresh.pop(attempt, None)
        self._streaming.discard(attempt)
        if answered:
            self._learn(call, is_yardstick=attempt == self._yardstick, now=now)
        if attempt == self._yardstick:
            self._draining, self._yardstick = False, ""
        self._ended += 1
        if 2 * len(self.open) < self.allowed:
            self._reach, self._full_at = min(self._reach, 2 * len(self.open)), math.inf

    def _learn(self, call: _Open, *, is_yardstick: bool, now: float) -> None:
        took_s = max(_SHORTEST_S, now - call.started)
        if is_yardstick:
            self._quickest_s.clear()
            self._newly_proven = 0
        quickest_s = min(took_s, self._quickest_s.get(call.size, math.inf))
        self._quickest_s[call.size] = quickest_s
        self._answered_at.append(now)
        while now - self._answered_at[0] > quickest_s / 2:
            self._answered_at.popleft()
        place, ended_meanwhile = call.ahead + 1, self._ended - call.ended_before
        proof = max(place - ended_meanwhile, place * quickest_s / took_s, len(self._answered_at))
        self._prove(proof)

        if self.known_to_queue and not self.queues:
            self.believe(max(_REACH, self.proven), now)
        if self.queues:
            has_outgrown = self.proven >= max(_FIRST_REACH, 4 * self._first_proven)
            if has_outgrown and not self.known_to_queue:
                self.queues, self._draining, self._waits = False, False, 0
            elif now >= self._renew_at:
                self._plan_renewal(now, took_s=took_s)
                self.proven, self._newly_proven = self._newly_proven, 0
                self._draining = len(self.open) >= self.proven
            return
        if call.started > self._full_at - 1:
            # Answers to this crowd have begun. Unless many came at once, they must make the room.
            if self.proven >= _MANY and took_s < 1.5 * quickest_s:
                self._doubles_at = min(self._doubles_at, now + _DOUBLING_S / 2)
            else:
                self._doubles_at = now + max(2, 2 * took_s)
        if ended_meanwhile < self.proven:
            self._unqueued_s = took_s
        if place >= 2.5 * self.proven and took_s >= 2 * self._unqueued_s:
            self._waits += 1
            if self._waits >= _WAITS_TO_BELIEVE:
                self.believe(self.proven, now)
        elif 2 * proof > place > 1:
            self._waits = 0

    def _prove(self, calls: float) -> None:
        self.proven = max(self.proven, calls)
        self._newly_proven = max(self._newly_proven, calls)

    def _plan_renewal(self, now: float, *, took_s: float) -> None:
        """By the clock, since the queue empties only if all workers hold back together."""
        every_s = _RENEWALS_S[min(self._renewals, len(_RENEWALS_S) - 1)]
        every_s *= 2 ** math.ceil(math.log2(max(took_s, 1)))
        self._renew_at = math.ceil(now / every_s + 0.5) * every_s
        self._renewals += 1
