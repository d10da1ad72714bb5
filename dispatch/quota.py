"""One model on one route: the single decision of when its next call may start."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from ..schemas.control import QuotaReport
from ..schemas.settings import Route
from .accounts import Accounts
from .batches import Room
from .call import Result, Step
from .pacing import (
    ADMITTED_AFTER_S,
    FIRST_WINDOW,
    Claim,
    LearntRate,
    SharedRate,
    Window,
    fair_share,
)
from .signals import number

# This many failures in a row open the breaker.
_BREAKER_FAILURES = 5
_LONGEST_PROBE_GAP_S = 2
# Providers misreport spent quotas, and people top up, so ask again now and then.
_EXHAUSTED_S = 60
_IDLE_S = 60


class Quota:
    def __init__(
        self, step: Step, route: Route, accounts: Accounts, worker: str, now: float
    ) -> None:
        self.step, self.route = step, route
        self.limits = limits = route.limits_for(step.model)
        self.room = Room.of(route, limits)
        self.running = 0
        self.used_at = now
        self.news = False  # Other workers should hear from us soon.
        self._accounts, self._worker = accounts, worker
        self._calls = self._tokens = 0
        self._rates = {
            unit: SharedRate(limit, now)
            for unit, limit in (("requests", limits.rpm), ("tokens", limits.tpm))
            if limit
        }
        self._set_rates = set(self._rates)
        self._window, self._learnt = Window(), LearntRate()
        self._slots, self._day = Claim(), Claim()
        self._others: Mapping[str, QuotaReport] = {}
        self._workers = 1

        self.paused_until = 0.0
        self.exhausted = False
        self._probe_at = 0.0  # Later than the pause's end if another worker is to probe.
        self._refused_at: float | None = None  # Set from a pause until calls resume.
        self._resumed_at = 0.0
        self._own_pause = 0.0
        self._pauses = 0  # In a row.
        self._failures = 0
        self._failing_since = 0.0

    @property
    def down(self) -> bool:
        return self._failures >= _BREAKER_FAILURES

    @property
    def is_shared(self) -> bool:
        """Whether other workers need to know when calls start or stop waiting here."""
        limited = self._rates or self.limits.max_concurrency or self.limits.rpd
        return bool(limited) and self._workers > 1

    def down_for_s(self, now: float) -> float:
        return now - self._failing_since if self.down else -1

    def account(self, kind: str, now: float) -> str:
        day = datetime.fromtimestamp(now, ZoneInfo(self.route.day_timezone)).date()
        return f"{kind} {self.step.route} {self.step.model} {day}"

    def blocked_until(self, now: float) -> float:
        """No call can start before this time, whatever else happens."""
        rpd, usd = self.limits.rpd, self.limits.usd_per_day
        spent = usd and self._accounts.total(self.account("usd", now)) >= usd
        if spent or (rpd and self._calls_left(now) <= 0):
            today = datetime.fromtimestamp(now, ZoneInfo(self.route.day_timezone))
            return datetime.combine(today.date() + timedelta(1), time(), today.tzinfo).timestamp()
        return self.paused_until

    def usable(self, now: float) -> bool:
        """Whether to wait here when there is a fallback to go to."""
        if self.down or self.exhausted:
            return now >= self._probe_at
        return self.blocked_until(now) - now <= self.route.fallback_after_s

    def wait_s(self, now: float) -> float:
        """Infinite if only the end of a call or word from another worker can help."""
        if (until := max(self._probe_at, self.blocked_until(now))) > now:
            return until - now
        if self._refused_at is not None:
            self._learnt.learn(self._refused_at, self.paused_until)
            self._refused_at, self._resumed_at, self.exhausted = None, now, False
        if not self.running and now - self.used_at > _IDLE_S:
            self._window.size = min(self._window.size, FIRST_WINDOW)
        no_slot = self.limits.max_concurrency and self.running >= self._slots.granted
        if no_slot or (self.limits.rpd and self._day.granted <= 0):
            self.news |= self._slots.published <= self.running or bool(self.limits.rpd)
            return math.inf
        wait_s = max(self._window.wait_s(now), self._learnt.wait_s(now))
        for rate in self._rates.values():
            wait_s = max(wait_s, rate.wait_s(now))
        return wait_s

    def start(self, attempt: str, tokens: int, now: float) -> None:
        self.running += 1
        self.used_at = now
        self._window.start(attempt, now)
        self._learnt.start(now)
        self._use(1, tokens, now)
        if self.limits.rpd:
            self._day.spend()
            self._accounts.add(self.account("calls", now), 1)
        if self.down:
            self._probe_at = now + _LONGEST_PROBE_GAP_S

    def _use(self, calls: int, tokens: int, now: float, own: bool = True) -> None:
        if own:
            self._calls += calls
            self._tokens += tokens
        for unit, rate in self._rates.items():
            rate.take(calls if unit == "requests" else tokens, now, own)
            self.news |= own and self._workers > 1

    def end(
        self, attempt: str, started: float, estimate: int, result: Result | None, now: float
    ) -> None:
        """`result` is None if the attempt was cancelled."""
        self.running -= 1
        self.used_at = now
        kind = result.kind if result else "answered"
        self._window.end(attempt, admitted=kind not in ("throttled", "exhausted", "unsent"))
        if self.limits.max_concurrency:
            self.news |= any(other.waiting for other in self._others.values())
        if result is None:
            return
        used = result.answer.tokens_in + result.answer.tokens_out
        if used or kind != "answered":
            self._use(0, used - estimate, now)
        if result.headers:
            self._read_limits(result.headers, now)

        if kind in ("unsent", "failed"):
            self._fail(result.wait_s, now)
            return
        if self.down:
            self._probe_at = self.paused_until
        self._failures = 0
        if kind in ("throttled", "exhausted"):
            self._learnt.refused()
            # Calls that were already on their way are one refusal, not a run of them.
            self._pauses += self._refused_at is None and started >= self._resumed_at
            wait_s = result.wait_s or min(30, 0.5 * 2 ** min(self._pauses, 6))
            self.pause(
                now + (_EXHAUSTED_S if kind == "exhausted" else wait_s), kind == "exhausted", now
            )
        elif started >= self._resumed_at:
            self._pauses = 0

    def _fail(self, wait_s: float | None, now: float) -> None:
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        if self.down:
            self._window.shut()
            gap_s = min(_LONGEST_PROBE_GAP_S, max(0.25, (now - self._failing_since) / 2))
            self._probe_at = max(self.paused_until, now + max(gap_s, wait_s or 0))

    def pause(self, until: float, exhausted: bool, now: float, own: bool = True) -> None:
        if until <= max(now, self.paused_until):
            return
        self.paused_until = until
        self.exhausted |= exhausted
        # The worker that was refused probes first. The rest wait to see if it is refused again.
        self._probe_at = until if own else until + ADMITTED_AFTER_S
        self._window.shut()
        if self._refused_at is None:
            self._refused_at = now
        if own:
            self._own_pause, self.news = until, True

    def _read_limits(self, headers: Mapping[str, str], now: float) -> None:
        for unit in ("requests", "tokens"):
            limit = number(headers.get(f"x-ratelimit-limit-{unit}"))
            if limit and unit not in self._set_rates:
                if unit not in self._rates or self._rates[unit].per_minute != limit:
                    # The provider says what is left, so all of it may be used at once.
                    self._rates[unit] = SharedRate(limit, now, burst=limit)
                remaining = number(headers.get(f"x-ratelimit-remaining-{unit}"))
                if remaining is not None:
                    self._rates[unit].at_most(remaining, now)

    def _calls_left(self, now: float) -> int:
        return (self.limits.rpd or 0) - int(self._accounts.total(self.account("calls", now)))

    def report(self, waiting: int, now: float) -> QuotaReport:
        self.news = False
        report = QuotaReport(*self.step, self._calls, self._tokens, self.running, waiting)
        if capacity := self.limits.max_concurrency:
            demands = {name: each.running + each.waiting for name, each in self._others.items()}
            demands[self._worker] = self.running + waiting
            share = fair_share(capacity, demands, self._worker, now)
            report.claim = self._slots.publish(max(self.running, share))
        if self.limits.rpd:
            demands = {name: each.waiting for name, each in self._others.items()}
            share = fair_share(
                self._calls_left(now), demands | {self._worker: waiting}, self._worker, now
            )
            report.day_claim = self._day.publish(share)
        if self._own_pause > now:
            report.paused_until, report.exhausted = self._own_pause, self.exhausted
        rate = self._rates.get("requests")
        report.rpm = round(rate.per_minute if rate else self._learnt.rate(now) * 60, 1)
        report.down = self.down
        return report

    def charge(self, before: QuotaReport | None, after: QuotaReport, now: float) -> None:
        """Count what another worker has used between two of its reports."""
        if before is None or after.calls < before.calls:
            before = QuotaReport(*self.step)
        self._use(after.calls - before.calls, after.tokens - before.tokens, now, own=False)
        # It may be waiting for slots that we have claimed.
        claimed = self._slots.published or self._day.published
        self.news |= bool(claimed and after.waiting and not before.waiting)

    def hear(self, others: Mapping[str, QuotaReport], workers: int, echo: bool, now: float) -> None:
        """Take in the cluster's state. `echo`: the last message was our own latest report."""
        self._others, self._workers = others, workers
        waiting = 1 + sum(bool(other.waiting) for other in others.values())
        for rate in self._rates.values():
            rate.divide(workers, waiting, now)
        for other in others.values():
            self.pause(other.paused_until, other.exhausted, now, own=False)
        if capacity := self.limits.max_concurrency:
            self._slots.settle(capacity - sum(other.claim for other in others.values()), echo)
        if self.limits.rpd:
            claimed = sum(other.day_claim for other in others.values())
            self._day.settle(self._calls_left(now) - claimed, echo)
