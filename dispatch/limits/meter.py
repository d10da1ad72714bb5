"""Limits that hold for the whole cluster, be they a quota's or a tenant's. Pure."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from ...schemas.stored.control import QuotaReport
from .claims import Claim, fair_share
from .pacing import SharedRate

# Providers enforce a minute's limit over shorter spans, so only this much of it goes at once.
_BURST_S = 0.5
# Long enough for a report to reach the other workers.
_HEARING_S = 0.1


class Meter:
    """Counts calls and tokens against rates, calls at once, and calls a day.

    Ask `ready_at` before a call, and report it with `start` and `end`. Workers exchange their
    counts through `describe`, `charge` and `hear`.
    """

    def __init__(
        self,
        *,
        worker: str,
        rpm: float | None,
        tpm: float | None,
        at_once: int | None,
        now: float,
        calls_left: Callable[[float], int] | None = None,
    ) -> None:
        self.rates = {
            unit: SharedRate(limit, limit / 60 * _BURST_S, now)
            for unit, limit in (("requests", rpm), ("tokens", tpm))
            if limit
        }
        self.at_once = at_once or 0
        self.gap_s = 0.0  # If set, the cluster's calls start this far apart, with no burst.
        self.running = 0
        self.others: Mapping[str, QuotaReport] = {}
        self.workers = 1
        self._worker, self._calls_left = worker, calls_left
        self._calls = self._tokens = 0
        self._started_at = 0.0
        self._others_started_at = 0.0
        self._known_at = math.inf  # Since when the others know that we have calls waiting.
        self._waiting_workers, self._ahead = 1, 0
        self._slots, self._day = Claim(), Claim()
        self._slot_share = 0  # Less than our claim while we run calls in slots that we must yield.
        self._reported_waiting, self._reported_calls = False, 0

    @property
    def slots(self) -> float:
        """How many calls this worker may run at once."""
        return min(self._slots.granted, self._slot_share) if self.at_once else math.inf

    def ready_at(self, now: float) -> float:
        """Infinite if the next call must wait for one to end, or for another worker's report."""
        if self.running >= self.slots or (self._calls_left and self._day.granted <= 0):
            return math.inf
        ready_at = self._turn_at(now) if self.gap_s else 0
        for rate in self.rates.values():
            ready_at = max(ready_at, rate.ready_at())
        return ready_at

    def _turn_at(self, now: float) -> float:
        """Workers take turns, and each leaves room for those whose calls it has yet to hear of."""
        turn_at = max(self._started_at, self._others_started_at) + self.gap_s * (1 + self._ahead)
        if self._waiting_workers > 1 and 2 * self.gap_s > _HEARING_S and now < self._known_at:
            return max(turn_at, self._known_at)  # Until then the others leave us no turn.
        round_s = self.gap_s * self._waiting_workers
        if self._waiting_workers > 1 and round_s and now - turn_at > self.gap_s / 2:
            # It has missed its turn, and the next one is another worker's.
            turn_at += round_s * math.ceil((now - turn_at - self.gap_s / 2) / round_s)
        return turn_at

    def calls_per_s(self, tokens: int = 0) -> float:
        """An equal part of the slowest rate, for calls that each take so many `tokens`."""
        per_s = 1 / self.gap_s if self.gap_s else math.inf
        for unit, rate in self.rates.items():
            if cost := tokens if unit == "tokens" else 1:
                per_s = min(per_s, rate.per_s / cost)
        return per_s / self.workers

    def burst(self, now: float) -> float:
        """How many calls the rates of calls would let this worker start now."""
        if self.gap_s:
            return 1
        rate = self.rates.get("requests")
        return 1 + max(0, rate.level(now)) / self.workers if rate else math.inf

    def limit(self, unit: str, *, per_minute: float, burst: float, now: float) -> SharedRate:
        """Add a rate, or change its size."""
        rate = self.rates.get(unit)
        if rate is None:
            rate = self.rates[unit] = SharedRate(per_minute, burst, now)
            self._divide(now)
        elif rate.per_minute != per_minute:
            rate.resize(per_minute, burst, now)
        return rate

    def set_rate(self, unit: str, per_minute: float | None, now: float) -> None:
        """Follow a setting that has changed. What has been used still counts."""
        if per_minute:
            self.limit(unit, per_minute=per_minute, burst=per_minute / 60 * _BURST_S, now=now)
        else:
            self.rates.pop(unit, None)

    def count_days(self, calls_left: Callable[[float], int] | None) -> None:
        self._calls_left = calls_left

    def allow_at_once(self, calls: int) -> None:
        """0 for any number. A lower one is shared out again before any call starts."""
        if calls < self.at_once:
            self._slot_share = 0
        self.at_once = calls

    def start(self, tokens: int, now: float) -> None:
        self.running += 1
        # Timers fire late, which must not add up. That matters more where calls are close.
        late_s = min(0.02, max(0.002, 0.0001 / self.gap_s)) if self.gap_s else 0
        turn_at = self._turn_at(now)
        # After a pause no time is owed, and making it up would bring the next call too close.
        is_on_time = now - turn_at < max(self.gap_s, late_s)
        self._started_at = min(now, max(turn_at, now - late_s)) if is_on_time else now
        self._calls += 1
        self._tokens += tokens
        self._take(calls=1, tokens=tokens, now=now, own=True)
        if self._calls_left:
            self._day.spend()
        if self.workers > 1:
            self._divide(now)

    def end(self, more_tokens: int, now: float) -> None:
        """`more_tokens` corrects what `start` was told."""
        self.running -= 1
        self._tokens += more_tokens
        self._take(calls=0, tokens=more_tokens, now=now, own=True)

    def _take(self, *, calls: int, tokens: int, now: float, own: bool) -> None:
        for unit, rate in self.rates.items():
            if amount := tokens if unit == "tokens" else calls:
                rate.take(amount, now, own)

    # Other workers

    def has_news(self, waiting: int, now: float) -> bool:
        """Whether the cluster should hear from us before the next heartbeat."""
        counted = self.at_once or self._calls_left
        if self.workers > 1 and (self.rates or self.gap_s or counted):
            if bool(waiting) != self._reported_waiting:
                return True
            if self.gap_s and self._calls != self._reported_calls:
                return True
            if any(rate.is_urgent(now) for rate in self.rates.values()):
                return True
        if not counted or not (waiting or any(each.waiting for each in self.others.values())):
            return False
        slots, calls = self._shares(waiting, now)
        moved = (slots, calls) != (self._slot_share, self._day.published)
        return moved or (bool(self.at_once) and self._slots.published > max(self.running, slots))

    def _shares(self, waiting: int, now: float) -> tuple[int, int]:
        """Our part of the calls at once, and of the calls that are left today."""
        slots = calls = 0
        others, worker = self.others.items(), self._worker
        if self.at_once:
            demands = {name: each.running + each.waiting for name, each in others}
            demands[worker] = self.running + waiting
            slots = fair_share(self.at_once, demands, worker, self.workers, now)
        if self._calls_left:
            demands = {name: each.waiting for name, each in others} | {worker: waiting}
            calls = fair_share(self._calls_left(now), demands, worker, self.workers, now)
        return slots, calls

    def describe(self, report: QuotaReport, *, starting: bool, now: float) -> QuotaReport:
        """Fill in a report that has its `waiting`. Without `starting`, it claims no share."""
        self._reported_waiting, self._reported_calls = bool(report.waiting), self._calls
        self._known_at = min(self._known_at, now + _HEARING_S) if report.waiting else math.inf
        report.calls, report.tokens = self._calls, self._tokens
        report.running, report.started_at = self.running, self._started_at
        self._slot_share, calls = self._shares(report.waiting, now) if starting else (0, 0)
        claim = max(self.running, self._slot_share) if self.at_once else 0
        report.claim = self._slots.publish(claim)
        report.day_claim = self._day.publish(calls)
        for rate in self.rates.values():
            rate.unreported = 0
        return report

    def charge(self, before: QuotaReport, after: QuotaReport, now: float) -> None:
        """Count what another worker has used between two of its reports."""
        # As of when they started, or the report's time on its way would be lost from every turn.
        started_at = min(now, max(after.started_at, now - _BURST_S))
        self._take(calls=after.calls - before.calls, tokens=0, now=started_at, own=False)
        self._take(calls=0, tokens=after.tokens - before.tokens, now=now, own=False)

    def hear(self, others: Mapping[str, QuotaReport], workers: int, echo: bool, now: float) -> None:
        """Take in the cluster's state. `echo`: the last message was our own latest report."""
        self.others, self.workers = others, workers
        # A clock that is ahead of ours must not hold us up.
        latest = max((each.started_at for each in others.values()), default=0)
        if latest <= now:
            self._others_started_at = latest
        self._divide(now)
        if self.at_once:
            self._slots.settle(self.at_once - sum(each.claim for each in others.values()), echo)
        if self._calls_left:
            claimed = sum(each.day_claim for each in others.values())
            self._day.settle(self._calls_left(now) - claimed, echo)

    def _divide(self, now: float) -> None:
        """Share each rate among the workers with calls waiting, longest idle first."""
        turns = [(each.started_at, name) for name, each in self.others.items() if each.waiting]
        self._waiting_workers = 1 + len(turns)
        self._ahead = sum(turn < (self._started_at, self._worker) for turn in turns)
        for rate in self.rates.values():
            rate.divide(self.workers, self._waiting_workers, self._ahead, now)
