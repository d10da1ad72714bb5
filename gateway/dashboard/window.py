"""Recent activity in time buckets, in memory that does not grow with traffic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from heapq import nlargest
from typing import Any

from ...schemas.planning.sharing import REASONS
from ...schemas.stored.audit import AuditRecord, DeadLetter
from ...schemas.stored.tally import Duplicates, Tally

# The spans that can be shown, and the seconds that one bar of the chart stands for in each.
STEPS_S = {300: 5, 3600: 60, 86_400: 1800}
_ROWS = 8
# Within one step, a key that falls out of this many starts counting again.
_KEYS_KEPT = 32


@dataclass(slots=True)
class _Key:
    """A fingerprint, and how many of its requests are of interest."""

    fingerprint: str
    tenant: str
    model: str
    count: int = 0
    tokens: int = 0


class _Keys:
    """Counts by fingerprint. When there are too many, only the highest are kept."""

    def __init__(self) -> None:
        self.keys: dict[str, _Key] = {}

    def add(self, record: AuditRecord, count: int) -> None:
        name = record.fingerprint
        key = self.keys.get(name)
        if key is None:
            if len(self.keys) >= 4 * _KEYS_KEPT:
                self.keys = {each.fingerprint: each for each in _top([self], _KEYS_KEPT)}
            key = self.keys[name] = _Key(fingerprint=name, tenant=record.tenant, model=record.model)
        key.count += count
        key.tokens += count * (record.tokens_in + record.tokens_out)


def _top(parts: Iterable[_Keys], limit: int) -> list[_Key]:
    counts, tokens, known = Counter[str](), Counter[str](), dict[str, _Key]()
    for part in parts:
        known |= part.keys
        for name, key in part.keys.items():
            counts[name] += key.count
            tokens[name] += key.tokens
    return [
        replace(known[name], count=n, tokens=tokens[name]) for name, n in counts.most_common(limit)
    ]


@dataclass(slots=True)
class _Step:
    tally: Tally = field(default_factory=Tally)
    hot: _Keys = field(default_factory=_Keys)
    reasons: Counter[str] = field(default_factory=Counter[str])
    unshared: defaultdict[str, _Keys] = field(default_factory=lambda: defaultdict(_Keys))
    dead_letters: int = 0


@dataclass(slots=True)
class Use:
    calls: int = 0
    tokens: int = 0


class Window:
    """The figures of the last `span_s` seconds, from the audit records that it is given."""

    def __init__(self, span_s: int) -> None:
        self._step_s = STEPS_S[span_s]
        self._length = span_s // self._step_s
        self._steps = defaultdict[int, _Step](_Step)
        self._duplicates = Duplicates()
        self._letters: list[dict[str, Any]] = []
        # By second, route and model, for the last minute.
        self._uses = defaultdict[tuple[int, str, str], Use](Use)

    def _step_numbers(self, now: float) -> range:
        last = int(now // self._step_s)
        return range(last + 1 - self._length, last + 1)

    def start(self, now: float) -> float:
        return self._step_numbers(now)[0] * self._step_s

    def _step(self, at: float, now: float) -> _Step:
        # Another machine's clock may be ahead of ours.
        return self._steps[int(min(at, now) // self._step_s)]

    def add(self, record: AuditRecord, now: float) -> None:
        step = self._step(record.at, now)
        if shared := step.tally.add_requests(record):
            step.hot.add(record, shared)
        if record.action and self._duplicates.repeats(record):
            step.reasons[record.unshared] += 1
            step.unshared[record.unshared].add(record, 1)
        for attempt in record.attempts:
            step.tally.add_attempt(attempt)
            if attempt.at > now - 60 and attempt.result != "unsent":
                use = self._uses[int(attempt.at), attempt.route, attempt.model]
                use.calls += attempt.first
                use.tokens += attempt.tokens_in + attempt.tokens_out

    def add_letter(self, letter: DeadLetter, now: float) -> None:
        self._step(letter.at, now).dead_letters += 1
        # Never its event, which holds the prompt.
        row: dict[str, Any] = {"at": letter.at, "kind": letter.kind, "reason": letter.reason}
        row["tenant"] = letter.tenant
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

    def summary(self, now: float) -> dict[str, Any]:
        """What the page shows, ready to be encoded. Steps that have left the span are dropped."""
        numbers, start = self._step_numbers(now), self.start(now)
        for number in [each for each in self._steps if each < numbers[0]]:
            del self._steps[number]
        steps = [self._steps[number] for number in numbers]
        total, reasons = Tally(), Counter[str]()
        for step in steps:
            total.merge(step.tally)
            reasons.update(step.reasons)
        return {
            "start": start,
            "step_s": self._step_s,
            "series": [(step.tally.requests.total(), step.tally.calls) for step in steps],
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
            "hot": _top((step.hot for step in steps), _ROWS),
            "unshared": [
                {
                    "reason": reason,
                    "why": REASONS.get(reason, ""),
                    "count": count,
                    "keys": _top((step.unshared[reason] for step in steps), 3),
                }
                for reason, count in reasons.most_common()
            ],
            "dead_letters": [letter for letter in self._letters if letter["at"] >= start],
        }
