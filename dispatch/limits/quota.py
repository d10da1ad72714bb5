"""One model on one route: the single decision of when its next call may start."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from ...schemas.dialects.refusals import number
from ...schemas.settings.models import Route
from ...schemas.stored.audit import Attempt
from ...schemas.stored.control import QuotaReport, day_account
from ..batching.batches import BatchLimits
from ..call import Result, Step
from ..money.accounts import Accounts
from ..provider.signals import rate_headers
from .claims import Claim, fair_share
from .doubts import Doubts
from .learning import LearntRate, TokenScale
from .pacing import FIRST_WINDOW, Breaker, SharedRate, Window

# Providers misreport spent quotas, and people top up, so ask again now and then.
_EXHAUSTED_S = 60
_IDLE_S = 60
# Providers enforce a minute's limit over shorter spans, so only this much of it goes at once.
_BURST_S = 0.5


class Quota:
    """This worker's view of one quota: its limits, its pauses, and what other workers use of it.

    Ask `ready_at` before a call, and report it with `start` and `end`. Workers exchange their
    counts through `report`, `charge` and `hear`. Time is always an argument.
    """

    def __init__(
        self, step: Step, route: Route, accounts: Accounts, worker: str, now: float
    ) -> None:
        self.step, self.route = step, route
        self.limits = limits = route.limits_for(step.model)
        self.batch_limits = BatchLimits.of(route, limits)
        self.breaker, self.scale = Breaker(), TokenScale()
        self.doubts = Doubts()
        self.running = 0
        self.has_answered = False  # Until then the model may be a name that a caller made up.
        self.used_at = now
        self._accounts, self._worker = accounts, worker
        self._calls = self._refusals = self._tokens = 0
        self._started_at = 0.0
        self._rates = {
            unit: SharedRate(limit, limit / 60 * _BURST_S, now)
            for unit, limit in (("requests", limits.rpm), ("tokens", limits.tpm))
            if limit
        }
        self._configured_units = set(self._rates)  # Set by the operator, so no header changes them.
        self._rate_headers = rate_headers()
        self._window, self._learnt = Window(), LearntRate()
        self._slots, self._day = Claim(), Claim()
        self._slot_share = 0  # Less than our claim while we run calls in slots that we must yield.
        self._others: Mapping[str, QuotaReport] = {}
        self._workers = 1
        self._must_report = self._reported_waiting = False

        self.paused_until = 0.0
        self.exhausted = False
        self._probe_at = 0.0  # Later than the pause's end if another worker is to probe.
        self._refused_at: float | None = None  # Set from a pause until calls resume.
        self._resumed_at = 0.0
        self._own_pause = 0.0
        self._pauses_in_a_row = 0

    @property
    def down(self) -> bool:
        return self.breaker.open

    @property
    def idle_since(self) -> float:
        return max(self.used_at, self.paused_until)

    def account(self, kind: str, now: float) -> str:
        """The name of today's total of `calls` or `usd` for this quota."""
        return day_account(kind, self.step.route, self.step.model, self.route.day_timezone, now)

    # When a call may start

    def blocked_until(self, now: float) -> float:
        """No call can start before this time, whatever else happens."""
        rpd, usd = self.limits.rpd, self.limits.usd_per_day
        spent = usd and self._accounts.total(self.account("usd", now)) >= usd
        if spent or (rpd and self._calls_left(now) <= 0):
            today = datetime.fromtimestamp(now, ZoneInfo(self.route.day_timezone))
            return datetime.combine(today.date() + timedelta(1), time(), today.tzinfo).timestamp()
        return self.paused_until

    def usable(self, deadline: float, now: float) -> bool:
        """Whether to wait here when there is a fallback to go to."""
        if self.down and (self.running or now < self.breaker.probe_at):
            return False
        latest = min(deadline, now + self.route.fallback_after_s)
        return self.blocked_until(now) <= max(now, latest)

    def ready_at(self, now: float) -> float:
        """When the next call may start.

        Infinite if it must wait for a call to end, or for another worker's report.
        """
        until = max(self._probe_at, self.breaker.probe_at, self.blocked_until(now))
        if until > now:
            return until
        if self._refused_at is not None:
            self._resume(self._refused_at, now)
        if not self.running and now - self.used_at > _IDLE_S:
            self._window.size = min(self._window.size, FIRST_WINDOW)
        limits = self.limits
        if limits.max_concurrency and self.running >= min(self._slots.granted, self._slot_share):
            return math.inf
        if limits.rpd and self._day.granted <= 0:
            return math.inf
        if "learnt" in self._rates:
            self._follow_learnt(now)
        ready_at = self._window.ready_at(now)
        for rate in self._rates.values():
            ready_at = max(ready_at, rate.ready_at())
        return ready_at

    def _resume(self, refused_at: float, now: float) -> None:
        if not self.exhausted:
            self._learnt.learn(refused_at, self.paused_until)
            if rate := self._follow_learnt(now):
                rate.at_most(1, now)
        self._refused_at, self._resumed_at, self.exhausted = None, now, False

    def _follow_learnt(self, now: float) -> SharedRate | None:
        if per_s := self._learnt.per_s(now):
            return self._limit(
                "learnt", per_minute=per_s * 60, burst=max(1.5, per_s * _BURST_S / 2), now=now
            )
        self._rates.pop("learnt", None)
        return None

    def _limit(self, name: str, per_minute: float, burst: float, now: float) -> SharedRate:
        """Add the named rate, or change its size."""
        rate = self._rates.get(name)
        if rate is None:
            rate = self._rates[name] = SharedRate(per_minute, burst, now)
            self._divide(now)
        elif rate.per_minute != per_minute:
            rate.resize(per_minute, burst, now)
        return rate

    def _calls_left(self, now: float) -> int:
        return (self.limits.rpd or 0) - int(self._accounts.total(self.account("calls", now)))

    # Calls

    def expected_tokens(self, estimate: int) -> int:
        """The tokens to reserve: at most a minute's, so that no guess closes the quota longer."""
        tokens, rate = self.scale.of(estimate), self._rates.get("tokens")
        return min(tokens, int(rate.per_minute)) if rate else tokens

    def start(self, attempt: str, tokens: int, now: float) -> None:
        self.running += 1
        self.used_at = self._started_at = now
        self._window.start(attempt, now)
        self.breaker.start(now)
        self._use(calls=1, tokens=tokens, now=now)
        if self.limits.rpd:
            self._day.spend()
            self._accounts.add(self.account("calls", now), 1)

    def _use(self, calls: int, tokens: int, now: float, own: bool = True) -> None:
        if own:
            self._calls += calls
            self._tokens += tokens
        if calls:
            self._learnt.count(calls, now)
        for name, rate in self._rates.items():
            amount = tokens if name == "tokens" else calls
            if amount:
                rate.take(amount, now, own)
        if own and calls and self._workers > 1:
            self._divide(now)

    def end(self, attempt: Attempt, result: Result | None, more_tokens: int, now: float) -> None:
        """`result` is None if it was cancelled. `more_tokens` corrects what `start` was told."""
        self.running -= 1
        self.used_at = now
        kind = result.kind if result else "answered"
        self._window.end(attempt.id, admitted=kind not in ("throttled", "exhausted", "unsent"))
        self._use(calls=0, tokens=more_tokens, now=now)
        if result is None:
            return
        self.has_answered |= kind == "answered"
        if self.limits.rpd and self._is_no_such_model(result):
            # Or each made-up name would stay in the ledger for days.
            self._accounts.add(self.account("calls", attempt.at), -1)
        if result.headers:
            self._read_limits(result.headers, now)
        if kind in ("unsent", "failed"):
            self.breaker.failed(attempt.at, result.wait_s or 0, now, in_doubt=result.in_doubt)
            if self.down:
                self._window.shut()
            return
        self.breaker.answered()
        if kind in ("throttled", "exhausted"):
            self._refused(attempt.at, result, now)
        elif attempt.at >= self._resumed_at and self._refused_at is None:
            self._pauses_in_a_row = 0

    def _is_no_such_model(self, result: Result) -> bool:
        if self.has_answered or result.kind != "rejected":
            return False
        name = self.step.model.encode(errors="replace")
        names_it = re.search(rb"(?<![\w-])%b(?![\w-])" % re.escape(name), result.answer.body)
        return result.status == 404 or (result.status == 400 and names_it is not None)

    def _refused(self, started: float, result: Result, now: float) -> None:
        self._refusals += 1
        self._learnt.count(-1, now)
        self._window.refused_after(now - started)
        # Calls that were already on their way are one refusal, not a run of them.
        self._pauses_in_a_row += self._refused_at is None and started >= self._resumed_at
        exhausted = result.kind == "exhausted"
        wait_s = result.wait_s or min(30, 0.5 * 2 ** min(max(1, self._pauses_in_a_row), 6))
        self.pause(now + (_EXHAUSTED_S if exhausted else wait_s), exhausted, now)

    def pause(self, until: float, exhausted: bool, now: float, own: bool = True) -> None:
        """Start no call until then. `own`: this worker was refused, and not another."""
        if until <= max(now, self.paused_until):
            return
        if self._refused_at is not None and now >= self._probe_at:
            self._resume(self._refused_at, now)  # An earlier pause ended with nothing to send.
        self.paused_until = until
        self.exhausted |= exhausted
        # The worker that was refused probes first. The rest wait to see if it is refused again.
        self._probe_at = until if own else until + self._window.patience_s
        self._window.shut()
        if self._refused_at is None:
            self._refused_at = now
        if own:
            self._own_pause = until
        self._must_report = True  # The rate is learnt from everyone's counts.

    def _read_limits(self, headers: Mapping[str, str], now: float) -> None:
        """Follow the limits that the provider states in a response."""
        for names in self._rate_headers:
            if names.limit not in headers:
                continue
            limit = number(headers[names.limit]) or 0
            if limit < 1:
                continue
            if names.unit not in self._configured_units:
                # The provider says what is left, so all of it may be used at once.
                self._limit(names.unit, per_minute=limit, burst=limit, now=now)
            remaining = number(headers.get(names.remaining))
            if remaining is not None:
                self._rates[names.unit].at_most(remaining, now)

    # Other workers

    def has_news(self, waiting: int, now: float) -> bool:
        """Whether the cluster should hear from us before the next heartbeat."""
        if self._must_report:
            return True
        counted = self.limits.max_concurrency or self.limits.rpd
        if self._workers > 1 and (self._rates or counted):
            if bool(waiting) != self._reported_waiting:
                return True
            if any(rate.is_urgent(now) for rate in self._rates.values()):
                return True
        if not counted or not (waiting or any(each.waiting for each in self._others.values())):
            return False
        slots, calls = self._shares(waiting, now)
        moved = (slots, calls) != (self._slot_share, self._day.published)
        return moved or self._slots.published > max(self.running, slots)

    def _shares(self, waiting: int, now: float) -> tuple[int, int]:
        """Our part of the calls at once, and of the calls that are left today."""
        slots = calls = 0
        others, worker = self._others.items(), self._worker
        if capacity := self.limits.max_concurrency:
            demands = {name: each.running + each.waiting for name, each in others}
            demands[worker] = self.running + waiting
            slots = fair_share(capacity, demands, worker, self._workers, now)
        if self.limits.rpd:
            demands = {name: each.waiting for name, each in others} | {worker: waiting}
            calls = fair_share(self._calls_left(now), demands, worker, self._workers, now)
        return slots, calls

    def report(self, waiting: int, starting: bool, now: float) -> QuotaReport:
        """What to tell the cluster. A worker that is not `starting` calls claims no share."""
        self._must_report, self._reported_waiting = False, bool(waiting)
        report = QuotaReport(
            route=self.step.route,
            model=self.step.model,
            calls=self._calls,
            tokens=self._tokens,
            running=self.running,
            waiting=waiting,
            refusals=self._refusals,
            started_at=self._started_at,
        )
        self._slot_share, calls = self._shares(waiting, now) if starting else (0, 0)
        if self.limits.max_concurrency:
            report.claim = self._slots.publish(max(self.running, self._slot_share))
        report.day_claim = self._day.publish(calls)
        if self._own_pause > now:
            report.paused_until, report.exhausted = self._own_pause, self.exhausted
        for rate in self._rates.values():
            rate.unreported = 0
        known = self._rates.get("requests")
        limits = (known and known.per_minute, self._learnt.per_s(now) * 60)
        report.rpm = round(min(filter(None, limits), default=0), 1)
        report.down = self.down
        return report

    def charge(self, before: QuotaReport | None, after: QuotaReport, now: float) -> None:
        """Count what another worker has used between two of its reports."""
        if before is None or after.calls < before.calls:
            before = QuotaReport(route=self.step.route, model=self.step.model)
        self._use(after.calls - before.calls, after.tokens - before.tokens, now, own=False)
        self._learnt.count(before.refusals - after.refusals, now)
        self.used_at = now

    def hear(self, others: Mapping[str, QuotaReport], workers: int, echo: bool, now: float) -> None:
        """Take in the cluster's state. `echo`: the last message was our own latest report."""
        self._others, self._workers = others, workers
        self._divide(now)
        for other in others.values():
            self.pause(other.paused_until, other.exhausted, now, own=False)
        if capacity := self.limits.max_concurrency:
            self._slots.settle(capacity - sum(other.claim for other in others.values()), echo)
        if self.limits.rpd:
            claimed = sum(other.day_claim for other in others.values())
            self._day.settle(self._calls_left(now) - claimed, echo)

    def _divide(self, now: float) -> None:
        """Share each rate among the workers with calls waiting, longest idle first."""
        if self._rates:
            turns = [(each.started_at, name) for name, each in self._others.items() if each.waiting]
            ahead = sum(turn < (self._started_at, self._worker) for turn in turns)
            for rate in self._rates.values():
                rate.divide(self._workers, 1 + len(turns), ahead, now)
