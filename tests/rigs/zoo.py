"""The ways in which providers limit their callers, for the jumping clock and for real HTTP alike.

Each is told when a call arrives, and says how it ends and after how long. None has a clock.
"""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

REFUSAL_S = 0.005


class Work(NamedTuple):
    """What a call asks for."""

    inputs: int = 1
    prompt_tokens: int = 10
    output_cap: int = 0


class Outcome(NamedTuple):
    status: int
    after_s: float
    headers: dict


class Visit(NamedTuple):
    at: float
    status: int
    after_s: float
    work: Work


def _hint(retry_after_s):
    return {} if retry_after_s is None else {"retry-after": str(math.ceil(retry_after_s))}


def _stated(unit, *, limit, left, reset_s):
    return {
        f"x-ratelimit-limit-{unit}": str(round(limit)),
        f"x-ratelimit-remaining-{unit}": str(int(left)),
        f"x-ratelimit-reset-{unit}": f"{reset_s:.3f}s",
    }


@dataclass(kw_only=True)
class Unlimited:
    """An answer takes a time within `latency_s`, and `input_s` more for each input."""

    latency_s: tuple = (0.2, 0.2)
    input_s: float = 0
    seed: int = 0

    def __post_init__(self):
        self.visits = []
        self.began = None  # Its first call's arrival, from which all its times are counted.
        self._chance = random.Random(self.seed)

    def call(self, now, work=Work()):  # noqa: B008
        self.began = now if self.began is None else self.began
        at = now - self.began
        shortest, longest = self.latency_s
        # As many answers take between 1 and 10 times the shortest as between 10 and 100 times.
        work_s = shortest * (longest / shortest) ** self._chance.random()
        outcome = self._decide(at, work, work_s + self.input_s * work.inputs)
        self.visits.append(Visit(at, outcome.status, outcome.after_s, work))
        return outcome

    def _decide(self, at, work, work_s):
        return Outcome(200, work_s, {})

    def span(self, start, length_s):
        """The span to measure, of about this length and from about this time."""
        return start, start + length_s

    def served(self, start, end):
        """Its work in that span. For a provider with no limit, the seconds of open calls."""
        answered = ((each.at, each.at + each.after_s) for each in self.visits if each.status == 200)
        return _seconds_within(answered, start, end)

    def capacity(self, start, end, callers):
        """The most that `served` could be."""
        return callers * (end - start)

    def refused_part(self, start, end):
        statuses = [each.status for each in self.visits if start <= each.at < end]
        return statuses.count(429) / max(1, len(statuses))


def _seconds_within(spans, start, end):
    return sum(max(0, min(end, ended) - max(start, began)) for began, ended in spans)


class _Rated(Unlimited):
    def cost(self, work):
        return 1

    def served(self, start, end):
        within = (each for each in self.visits if start <= each.at < end)
        return sum(self.cost(each.work) for each in within if each.status == 200)


@dataclass(kw_only=True)
class Bucket(_Rated):
    """With a `burst` of 1, two calls may not be closer than the rate says."""

    per_s: float
    burst: float
    retry_after_s: float | None = 1
    headers: bool = False
    halves_at: float = math.inf
    rival_per_s: float = 0  # Another program's calls, which come at random and insist.
    unit = "requests"

    def __post_init__(self):
        super().__post_init__()
        self._level, self._filled_at, self._rival_at = self.burst, 0, 0

    def allowed_per_s(self, at):
        """What is left for a caller that knows all."""
        return self.per_s / (2 if at >= self.halves_at else 1) - self.rival_per_s

    def capacity(self, start, end, callers):
        middle = min(end, max(start, self.halves_at))
        before, after = self.allowed_per_s(start), self.allowed_per_s(end)
        return before * (middle - start) + after * (end - middle)

    def _fill(self, at):
        per_s = self.allowed_per_s(at) + self.rival_per_s
        self._level = min(self.burst, self._level + (at - self._filled_at) * per_s)
        self._filled_at = at
        return per_s

    def _decide(self, at, work, work_s):
        while self.rival_per_s and self._rival_at <= at:
            self._fill(self._rival_at)
            self._level -= 1
            self._rival_at += self._chance.uniform(0, 2 / self.rival_per_s)
        per_s, cost = self._fill(at), self.cost(work)
        admitted = self._level >= cost
        self._level -= cost * admitted
        reset_s = (self.burst - self._level) / per_s
        stated = _stated(self.unit, limit=per_s * 60, left=max(0, self._level), reset_s=reset_s)
        headers = stated if self.headers else {}
        if admitted:
            return Outcome(200, work_s, headers)
        return Outcome(429, REFUSAL_S, headers | _hint(self.retry_after_s))


@dataclass(kw_only=True)
class TokensUpFront(Bucket):
    """A call is charged its whole output cap as it arrives, however short its answer is."""

    headers: bool = True
    unit = "tokens"

    def cost(self, work):
        return work.prompt_tokens + work.output_cap


@dataclass(kw_only=True)
class FixedWindow(_Rated):
    limit: int
    span_s: float = 60
    phase_s: float = 0  # How much of the first window has gone when the first call comes.
    hints: bool = True
    headers: bool = False
    _used: Counter = field(default_factory=Counter)

    def allowed_per_s(self, at):
        return self.limit / self.span_s

    def span(self, start, length_s):
        """Whole windows, since a part of one has no capacity of its own."""
        start += -(start + self.phase_s) % self.span_s
        return start, start + self.span_s * max(1, length_s // self.span_s)

    def capacity(self, start, end, callers):
        return self.limit * (end - start) / self.span_s

    def _decide(self, at, work, work_s):
        window, gone_s = divmod(at + self.phase_s, self.span_s)
        admitted = self._used[window] < self.limit
        self._used[window] += admitted
        left, reset_s = self.limit - self._used[window], self.span_s - gone_s
        stated = _stated("requests", limit=self.limit, left=left, reset_s=reset_s)
        headers = stated if self.headers else {}
        if admitted:
            return Outcome(200, work_s, headers)
        return Outcome(429, REFUSAL_S, headers | _hint(reset_s if self.hints else None))


@dataclass(kw_only=True)
class Slots(Unlimited):
    """It works on so many calls at once. The rest wait in silence if it `queues`, or get 429."""

    slots: int
    queues: bool
    retry_after_s: float | None = None

    def __post_init__(self):
        super().__post_init__()
        self._free_at, self._worked = [0] * self.slots, []

    def served(self, start, end):
        return _seconds_within(self._worked, start, end)

    def capacity(self, start, end, callers):
        return min(callers, self.slots) * (end - start)

    def _decide(self, at, work, work_s):
        began = max(at, self._free_at[0])
        if began > at and not self.queues:
            return Outcome(429, REFUSAL_S, _hint(self.retry_after_s))
        heapq.heapreplace(self._free_at, began + work_s)
        self._worked.append((began, began + work_s))
        return Outcome(200, began + work_s - at, {})
