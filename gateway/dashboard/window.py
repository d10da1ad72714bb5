"""Recent activity in time buckets, in memory that does not grow with traffic."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Any

from ...schemas.errors import Fault
from ...schemas.planning.sharing import REASONS
from ...schemas.stored.audit import AuditRecord, DeadLetter
from ...schemas.stored.tally import Duplicates, Tally, failure_of
from .hot_keys import Keys, top
from .tenants import TenantFigures
from .unaudited import Unaudited

# The spans that can be shown, and the seconds that one bar of the chart stands for in each.
STEPS_S = {300: 5, 3600: 60, 86_400: 1800}
_ROWS = 8
# The oldest steps are cut into so many parts, so that the span's start moves on smoothly.
_FINE_STEPS, _FINE_PARTS = 2, 30


@dataclass(slots=True)
class _Step:
    tally: Tally = field(default_factory=Tally)
    hot: Keys = field(default_factory=Keys)
    reasons: Counter[str] = field(default_factory=Counter[str])
    unshared: defaultdict[str, Keys] = field(default_factory=lambda: defaultdict(Keys))
    tenants: TenantFigures = field(default_factory=TenantFigures)
    failures: Counter[str] = field(default_factory=Counter[str])  # By code.
    dead_letters: int = 0


@dataclass(slots=True)
class Use:
    calls: int = 0
    tokens: int = 0


class Window:
    """The figures of the last `span_s` seconds, from the audit records that it is given."""

    def __init__(self, span_s: int, now: float) -> None:
        self._span_s, self._step_s = span_s, STEPS_S[span_s]
        self.since = now - span_s  # Give it no record from before then.
        self._fine_until = (self.since // self._step_s + _FINE_STEPS) * self._step_s
        self._steps = defaultdict[tuple[float, float], _Step](_Step)  # By start and end.
        self._failures: dict[str, tuple[float, str]] = {}  # By code: the latest, and its message.
        self._duplicates, self.unaudited = Duplicates(), Unaudited()
        self._letters: list[dict[str, Any]] = []
        # By second, route and model, for the last minute.
        self._uses = defaultdict[tuple[int, str, str], Use](Use)

    def _step(self, at: float, now: float) -> _Step:
        at = min(at, now)  # Another machine's clock may be ahead of ours.
        length_s = self._step_s / (_FINE_PARTS if at < self._fine_until else 1)
        start = at // length_s * length_s
        return self._steps[start, start + length_s]

    def add(self, record: AuditRecord, now: float) -> None:
        step = self._step(record.at, now)
        if shared := step.tally.add_requests(record):
            step.hot.add(record, shared)
        step.tenants.add(record)
        self.unaudited.add(record, now)
        if record.action and (reason := self._duplicates.reason(record)):
            step.reasons[reason] += 1
            step.unshared[reason].add(record, 1)
        if record.error:
            self._add_failure(step, record, record.error)
        for attempt in record.attempts:
            step.tally.add_attempt(attempt)
            if attempt.at > now - 60 and attempt.result != "unsent":
                use = self._uses[int(attempt.at), attempt.route, attempt.model]
                use.calls += 1 + attempt.resent if attempt.first else 0
                use.tokens += attempt.tokens_in + attempt.tokens_out

    def _add_failure(self, step: _Step, record: AuditRecord, why: Fault) -> None:
        if failed := sum(bool(failure_of(record, each)) for each in record.requests):
            step.failures[why.code] += failed
            latest = record.at, why.message
            self._failures[why.code] = max(latest, self._failures.get(why.code, latest))

    def add_letter(self, number: int, letter: DeadLetter, now: float) -> None:
        """`number` is its offset, by which `carpool dlq` knows it."""
        self._step(letter.at, now).dead_letters += 1
        # Never its event, which holds the prompt.
        row: dict[str, Any] = {"at": letter.at, "kind": letter.kind, "reason": letter.reason}
        row |= {"number": number, "tenant": letter.tenant}
        if letter.waiters:
            row["caller"], row["id"] = letter.waiters[0].caller, letter.waiters[0].id
        self._letters = nlargest(_ROWS, [row, *self._letters], key=lambda each: each["at"])

    def last_minute(self, now: float) -> dict[tuple[str, str], Use]:
        """What each model on each route was used for."""
        sums = defaultdict[tuple[str, str], Use](Use)
        for (second, route, model), use in list(self._uses.items()):
            if second < now - 60:
                del self._uses[second, route, model]
            else:
                sums[route, model].calls += use.calls
                sums[route, model].tokens += use.tokens
        return sums

    @property
    def tenants(self) -> list[TenantFigures]:
        return [step.tenants for step in self._steps.values()]

    def summary(self, now: float) -> dict[str, Any]:
        """What the page shows, ready to be encoded. Steps that have left the span are dropped."""
        edge, step_s = now - self._span_s, self._step_s
        for start, end in [each for each in self._steps if each[1] <= edge]:
            del self._steps[start, end]
        since = self.since = max(self.since, min([edge, *(start for start, _ in self._steps)]))
        first = int(edge // step_s)
        series = [[0, 0] for _ in range(first, int(now // step_s) + 1)]
        total, reasons, failures = Tally(), Counter[str](), Counter[str]()
        for (start, end), step in self._steps.items():
            bar = series[min(len(series) - 1, max(0, int((start + end) / 2 // step_s) - first))]
            bar[0] += step.tally.requests.total()
            bar[1] += step.tally.calls
            total.merge(step.tally)
            reasons.update(step.reasons)
            failures.update(step.failures)
        steps = self._steps.values()
        return {
            "since": since,
            "start": first * step_s,
            "step_s": step_s,
            "series": series,
            "totals": {
                "requests": total.requests.total(),
                "results": total.requests,
                "calls": total.calls,
                "throttled": total.throttled,
                "tokens_in": total.tokens_in,
                "tokens_out": total.tokens_out,
                "usd": total.usd,
                "avoided_calls": total.avoided_calls,
                "avoided_tokens": total.avoided_tokens,
                "avoided_usd": total.avoided_usd,
                "saved_usd": total.saved_usd,
                "merged_calls": total.merged_calls,
                "estimated_calls": total.estimated_calls,
                "unpriced_calls": total.unpriced_calls,
                "dead_letters": sum(step.dead_letters for step in steps),
            },
            "hot": top((step.hot for step in steps), _ROWS),
            "unshared": [
                {
                    "reason": reason,
                    "why": REASONS.get(reason, ""),
                    "count": count,
                    "keys": top((step.unshared[reason] for step in steps), 3),
                }
                for reason, count in reasons.most_common()
            ],
            "failures": [
                {"code": code, "count": count, "at": at, "message": message}
                for code, count in failures.most_common()
                for at, message in [self._failures[code]]
            ],
            "dead_letters": [letter for letter in self._letters if letter["at"] >= since],
        }
