"""One model on one route: the single decision of when its next call may start."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from ...schemas.settings.routes import Route
from ...schemas.stored.audit import Attempt
from ...schemas.stored.control import QuotaReport
from ...schemas.stored.lessons import Lesson
from ..batching.sizes import BatchLimits, Ceilings, Room, Spread
from ..call import Result, Step
from ..money.accounts import Accounts
from .breaker import Breaker
from .doubts import Doubts
from .learning import LearntLimit
from .meter import Meter
from .pacing import FIRST_WINDOW, Window
from .parallel import Parallelism
from .stated import Sent, StatedLimits, Used

# Providers misreport spent quotas, and people top up, so ask again now and then.
_EXHAUSTED_S = 60
_IDLE_S = 60
# With no hint, pauses double up to the first of these, and after a minute are the second.
_LONG_PAUSE_S, _LONGEST_PAUSE_S = 8, 30
# A call that starts this much later than another may still arrive before it.
_OVERTAKING_S = 0.02


class Quota:
    """This worker's view of one quota: its limits, set and learnt, and its pauses.

    Ask `ready_at` before a call, and report it with `start` and `end`. Workers exchange their
    counts through `report`, `charge` and `hear`. Time is always an argument.
    """

    def __init__(
        self, step: Step, route: Route, accounts: Accounts, worker: str, now: float
    ) -> None:
        self.step, self.route = step, route
        self.limits = limits = route.limits_for(step.model)
        self.batch_limits = BatchLimits.of(route, limits)
        self.meter = Meter(
            worker=worker,
            rpm=limits.rpm,
            tpm=limits.tpm,
            at_once=limits.max_concurrency,
            calls_left=self._calls_left if limits.rpd else None,
            now=now,
        )
        self.stated, self.parallelism = StatedLimits(self.meter), Parallelism()
        self.ceilings, self.spread = Ceilings(), Spread()
        self.breaker, self.doubts = Breaker(), Doubts()
        self.has_answered = False  # Until then the model may be a name that a caller made up.
        self.used_at = now
        self.admitted_at = 0.0  # When the latest call that was answered had started.
        self.told = Lesson()  # What `control` last had from us, or we from it.
        self._accounts = accounts
        self._window, self._learnt = Window(), LearntLimit()
        self._sent: dict[str, tuple[Sent, str]] = {}  # By attempt, with its account of calls.
        self._just_ended: deque[tuple[str, float, float]] = deque(maxlen=64)  # Id, start and end.
        self._unproven_calls = Counter[str]()  # By account.
        self._refusals = 0
        self._must_report = False

        self.paused_until = 0.0
        self.exhausted = False
        self._probe_at = 0.0  # Later than the pause's end if another worker is to probe.
        self._refused_at: float | None = None  # Set from a pause until calls resume.
        self._resumed_at = 0.0
        self._own_pause = self._own_refused_start = 0.0
        self._teaches = False  # This pause is our own, and may be about the number of calls.
        self._crowd: set[str] = set()  # Our admitted calls that were open at the refusal.
        self._pauses_in_a_row = 0

    def reconfigure(self, route: Route, now: float) -> None:
        """Take new settings for the same address. Running calls count against the new limits."""
        former, limits = self.limits, route.limits_for(self.step.model)
        self.route, self.limits, self.batch_limits = route, limits, BatchLimits.of(route, limits)
        if limits.rpm != former.rpm:
            self.stated.set_rate("requests", limits.rpm, now)
        if limits.tpm != former.tpm:
            self.stated.set_rate("tokens", limits.tpm, now)
        if limits.max_concurrency != former.max_concurrency:
            self.meter.allow_at_once(limits.max_concurrency or 0)
        self.meter.count_days(self._calls_left if limits.rpd else None)

    @property
    def running(self) -> int:
        return self.meter.running

    @property
    def usual_s(self) -> float:
        return self._learnt.usual_s

    @property
    def down(self) -> bool:
        return self.breaker.open

    @property
    def idle_since(self) -> float:
        return max(self.used_at, self.paused_until)

    def account(self, kind: str, now: float) -> str:
        """The name of today's total of `calls` or `usd` for this quota."""
        return self._accounts.of_day(kind, self.step, self.route.day_timezone, now)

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
        """Whether to wait here when there is another route to go to."""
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
        self._catch_up(now)
        if not self.running and now - self.used_at > _IDLE_S:
            self._window.size = min(self._window.size, FIRST_WINDOW)
        ready_at = max(self._window.ready_at(now), self.meter.ready_at(now))
        if ready_at > now or self.limits.max_concurrency:
            return ready_at
        return self.parallelism.ready_at(now)

    def room(self, now: float) -> Room:
        """How scarce calls are."""
        if self.limits.rpd or self._window.size == 1:
            return Room(slots=1, burst=1, calls_per_s=math.inf)
        meter, parallelism = self.meter, self.parallelism
        slots = min(meter.slots, parallelism.proven) if parallelism.queues else meter.slots
        return Room(slots=slots, burst=meter.burst(now), calls_per_s=meter.calls_per_s())

    def throughput(self, estimate: int) -> float:
        """About how many calls of so many tokens this worker can start a second."""
        meter, per_s = self.meter, self.meter.calls_per_s(self.expected_tokens(estimate))
        slots = self.parallelism.proven if self.parallelism.queues else math.inf
        slots = meter.at_once / meter.workers or slots
        return min(per_s, slots / self.usual_s) if self.usual_s else per_s

    def _catch_up(self, now: float) -> None:
        """End a pause that is over, and put what is learnt in force."""
        if self._refused_at is not None and now >= self._probe_at:
            self._resume(self._refused_at, now)
        if self._learnt.pace:
            per_s = self._learnt.per_s(self.stated.calls_per_s, now)
            self.meter.gap_s = 1 / per_s if per_s else 0
            limits = self.limits.max_concurrency, self._learnt.at_once(now)
            self.meter.allow_at_once(min(filter(None, limits), default=0))

    def _resume(self, refused_at: float, now: float) -> None:
        learnt, others = self._learnt, self.meter.others.values()
        if self.exhausted or (self._own_pause > refused_at and not self._teaches):
            learnt.pass_over(self.paused_until)
        else:
            pace = learnt.learn(
                refused_at=refused_at,
                until=self.paused_until,
                crowd=len(self._crowd) + sum(each.crowd for each in others),
                stated_per_s=self.stated.calls_per_s,
                now=self.paused_until,
            )
            is_told = learnt.pace and learnt.pace.at >= refused_at  # By one that was refused too.
            if self._teaches and not is_told and (pace or (learnt.pace and learnt.pace.at_once)):
                learnt.pace, self._must_report = pace, True
            if learnt.pace and learnt.pace.at >= refused_at and self._pauses_in_a_row < 2:
                self._window.size = FIRST_WINDOW  # The pace does the window's job.
        self._refused_at, self._resumed_at = None, now
        self.exhausted = self._teaches = False

    def _calls_left(self, now: float) -> int:
        account = self.account("calls", now)
        made = int(self._accounts.total(account)) + self._unproven_calls[account]
        return (self.limits.rpd or 0) - made

    # Calls

    def expected_tokens(self, estimate: int) -> int:
        """The tokens to reserve: at most a minute's, so that no guess closes the quota longer."""
        tokens, rate = self.stated.scale.of(estimate), self.meter.rates.get("tokens")
        return min(tokens, int(rate.per_minute)) if rate else tokens

    def start(self, attempt: Attempt, *, estimate: int, tokens: int) -> None:
        """`tokens` is what `expected_tokens` made of the `estimate`."""
        now = self.used_at = attempt.at
        sent = self.stated.start(estimate=estimate, tokens=tokens, now=now)
        self._window.start(attempt.id, now)
        self.parallelism.start(attempt.id, inputs=attempt.inputs, now=now)
        self.breaker.start(now)
        self._learnt.count(1, now)
        account = self.account("calls", now) if self.limits.rpd else ""
        if account:
            self._accounts.add(account, 1)
        self._sent[attempt.id] = sent, account

    def end(
        self, attempt: Attempt, result: Result | None, used: Used, now: float, *, deadline: float
    ) -> None:
        """`result` is None if it was cancelled. A stray 429 is marked in it as `refused_alone`."""
        self.used_at = now
        kind = result.kind if result else "cancelled"
        sent, account = self._sent.pop(attempt.id)
        refused = kind in ("throttled", "exhausted")
        if kind == "answered":
            self._learnt.answered(open_calls=self.running, took_s=now - attempt.at, now=now)
            self.has_answered, self.admitted_at = True, max(self.admitted_at, attempt.at)
        if account:
            self._keep_made_up_names_out(account, result)
        if refused:
            self._crowd.discard(attempt.id)
        else:
            self._just_ended.append((attempt.id, attempt.at, now))
        for_tokens = self.stated.end(sent, result, used, now)
        self._window.end(attempt.id, admitted=not refused and kind != "unsent")
        self.parallelism.end(attempt.id, answered=kind == "answered", now=now)
        if result is None:
            return
        if kind in ("unsent", "failed"):
            in_doubt = result.in_doubt or result.too_large
            self.breaker.failed(attempt.at, result.wait_s or 0, now, in_doubt=in_doubt)
            if self.down:
                self._window.shut()
            return
        self.breaker.answered()
        if refused:
            for_size = for_tokens or result.too_large
            self._refused(attempt.at, result, for_size=for_size, deadline=deadline, now=now)
        elif attempt.at >= self._resumed_at and self._refused_at is None:
            self._pauses_in_a_row = 0

    def _keep_made_up_names_out(self, account: str, result: Result | None) -> None:
        """Until the model answers, its calls are counted here, and not for days in the ledger."""
        if self.has_answered:
            self._accounts.add(account, self._unproven_calls.pop(account, 0))
            return
        self._accounts.add(account, -1)
        if not (result and result.status in (400, 404)):
            self._unproven_calls[account] += 1

    def _refused(
        self, started: float, result: Result, *, for_size: bool, deadline: float, now: float
    ) -> None:
        self._refusals += 1
        self._learnt.count(-1, now)
        self._window.refused_after(now - started)
        if result.kind == "throttled" and not (for_size or result.refused_alone):
            # Only a pause sends a call that cannot wait to another route.
            wait_s = result.wait_s or 1
            can_wait = wait_s <= min(self.route.fallback_after_s, deadline - now)
            result.refused_alone = can_wait and self._learnt.is_stray(wait_s=wait_s, now=now)
        if result.refused_alone:
            return
        self._catch_up(now)
        # Calls that were already on their way are one refusal, not a run of them.
        if self._refused_at is None and started >= self._resumed_at and not result.too_large:
            admitted_since = self._learnt.since_pause > 0
            self._pauses_in_a_row = 1 if admitted_since else self._pauses_in_a_row + 1
        exhausted, pauses = result.kind == "exhausted", max(1, self._pauses_in_a_row)
        wait_s = _LONGEST_PAUSE_S if pauses > 10 else min(_LONG_PAUSE_S, 2 ** (pauses - 1))
        until = now + (_EXHAUSTED_S if exhausted else result.wait_s or wait_s)
        self._pause(until, exhausted=exhausted, refused_start=started, own=True, now=now)
        self._teaches |= not for_size
        self._must_report = True

    def _pause(
        self, until: float, *, exhausted: bool, refused_start: float, own: bool, now: float
    ) -> None:
        """Start no call until then. `own`: this worker was refused, and not another."""
        if until <= max(now, self.paused_until):
            return
        self._catch_up(now)  # An earlier pause may have ended with nothing to send.
        if self._refused_at is None or refused_start >= self.paused_until:
            self._crowd = self._open_at(refused_start)
        self.paused_until = until
        self.exhausted |= exhausted
        # The worker that was refused probes first. The rest wait to see if it is refused again.
        self._probe_at = until if own else until + self._window.patience_s
        self._window.shut()
        if self._refused_at is None:
            self._refused_at = now
        if own:
            self._own_pause, self._own_refused_start = until, refused_start
        self._must_report = True  # The limit is learnt from everyone's counts.

    def _open_at(self, at: float) -> set[str]:
        spans = [(id, sent.at, math.inf) for id, (sent, _) in self._sent.items()]
        return {
            id
            for id, started, ended in (*spans, *self._just_ended)
            if started <= at + _OVERTAKING_S and ended > at + _OVERTAKING_S / 4
        }

    # What outlives the worker

    def lesson(self) -> Lesson:
        parallelism = self.parallelism
        return Lesson(
            used_at=self.used_at,
            pace=self._learnt.pace,
            stated=dict(self.stated.limits),
            charges_usage=self.stated.charges_usage,
            queues_past=round(parallelism.proven) if parallelism.queues else 0,
            ceilings=self.ceilings.known,
        )

    def recall(self, lesson: Lesson, now: float) -> None:
        """Take from a stored lesson its pace if that is newer, and whatever else we lack."""
        self._learnt.adopt(lesson.pace, used_at=lesson.used_at)
        self.ceilings.known = self.ceilings.known or lesson.ceilings
        if not self.has_answered:
            self.stated.charges_usage = lesson.charges_usage
            for unit, stated in lesson.stated.items():
                self.stated.follow(unit, stated, now)
            if lesson.queues_past:
                self.parallelism.believe(lesson.queues_past, now)
            self.told = lesson
        elif self._learnt.pace == lesson.pace:
            self.told = replace(self.told, pace=lesson.pace)

    # Other workers

    def has_news(self, waiting: int, now: float) -> bool:
        """Whether the cluster should hear from us before the next heartbeat."""
        return self._must_report or self.meter.has_news(waiting, now)

    def report(self, waiting: int, starting: bool, now: float) -> QuotaReport:
        """What to tell the cluster. A worker that is not `starting` calls claims no share."""
        self._catch_up(now)
        self._must_report = False
        report = QuotaReport(
            route=self.step.route,
            model=self.step.model,
            waiting=waiting,
            refusals=self._refusals,
            crowd=len(self._crowd),
            learnt=self._learnt_limits(),
        )
        if self._own_pause > now:
            report.paused_until, report.exhausted = self._own_pause, self.exhausted
            report.refused_start = self._own_refused_start
        report.rpm = report.learnt.get("rpm") or self.limits.rpm or 0
        return self.meter.describe(report, starting=starting, now=now)

    def _learnt_limits(self) -> dict[str, float]:
        """The limits in force that nobody set, under the names of their settings."""
        meter, learnt = self.meter, dict[str, float]()
        for unit, stated in self.stated.limits.items():
            name = {"requests": "rp", "tokens": "tp"}[unit] + ("d" if stated.daily else "m")
            if not getattr(self.limits, name, None):
                learnt[name] = stated.limit
        pace, stated_per_s = self._learnt.pace, self.stated.calls_per_s or math.inf
        if pace and not pace.at_once and meter.gap_s and meter.gap_s * stated_per_s > 1.001:
            learnt["rpm"] = round(60 / meter.gap_s, 1)
        if meter.at_once and meter.at_once != self.limits.max_concurrency:
            learnt["max_concurrency"] = meter.at_once
        elif self.parallelism.queues and not meter.at_once:
            learnt["max_concurrency"] = self.parallelism.allowed * meter.workers
        return learnt

    def charge(self, before: QuotaReport, after: QuotaReport, now: float) -> None:
        """Count what another worker has used between two of its reports."""
        self.meter.charge(before, after, now)
        self._learnt.count(after.calls - before.calls, now)
        self._learnt.count(before.refusals - after.refusals, now)
        self.used_at = now

    def hear(self, others: Mapping[str, QuotaReport], workers: int, echo: bool, now: float) -> None:
        """Take in the cluster's state. `echo`: the last message was our own latest report."""
        self._catch_up(now)
        self.meter.hear(others, workers, echo, now)
        self.parallelism.workers = workers
        for other in others.values():
            self._pause(
                other.paused_until,
                exhausted=other.exhausted,
                refused_start=other.refused_start,
                own=False,
                now=now,
            )
