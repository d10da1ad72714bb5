"""The limits that a provider states in headers, and how it counts tokens against them. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...schemas.dialects.refusals import duration_s, number
from ...schemas.settings.fields import DAY_S
from ...schemas.stored.lessons import StatedLimit
from ..call import Result
from ..provider.signals import rate_headers
from .meter import Meter
from .parallel import REORDER_S


class TokenScale:
    """How many tokens recent calls were charged, for each one that was estimated."""

    _KEEP = 0.9

    def __init__(self) -> None:
        self._estimated = self._used = 0.0

    def of(self, estimate: int) -> int:
        return round(estimate * self._used / self._estimated) if self._estimated else estimate

    def learn(self, estimate: int, used: int) -> None:
        self._estimated = self._estimated * self._KEEP + estimate
        self._used = self._used * self._KEEP + used


@dataclass(slots=True)
class _Totals:
    """Of this worker's calls that were not refused, and of their estimates."""

    at: float = 0
    calls: int = 0
    tokens: int = 0


class Sent(NamedTuple):
    """How things stood when a call started, which is the moment that its headers describe."""

    at: float
    estimate: int  # Its tokens, with the whole output cap.
    reserved: int
    totals: _Totals  # Up to the last call that may have arrived before it.


class Used(NamedTuple):
    """A call's tokens, in the two ways that providers count them."""

    as_written: int
    with_cap: int


class _Reading(NamedTuple):
    stated: StatedLimit
    left: float | None


class StatedLimits:
    """Keeps a meter's rates in step with the headers, except for the size of those that are set.

    Most providers that state a limit on tokens charge a call's whole output cap as it starts. That
    is assumed until the headers show a call that cost far less.
    """

    def __init__(self, meter: Meter) -> None:
        self.limits: dict[str, StatedLimit] = {}
        self.charges_usage: bool = False
        self.scale = TokenScale()
        self._meter = meter
        self._configured = set(meter.rates)
        self._headers = rate_headers()
        self._totals = _Totals()
        self._last_left = (0.0, 0.0)  # When a call started, and the tokens that were then left.

    @property
    def calls_per_s(self) -> float:
        """The limit a minute that is set or stated, as it is used. 0 if there is none."""
        rate, stated = self._meter.rates.get("requests"), self.limits.get("requests")
        is_daily = stated and stated.daily and "requests" not in self._configured
        return rate.per_s if rate and not is_daily else 0

    def start(self, *, estimate: int, tokens: int, now: float) -> Sent:
        self._meter.start(tokens, now)
        if now - self._totals.at > REORDER_S:
            self._totals = replace(self._totals, at=now)
        self._totals.calls += 1
        self._totals.tokens += estimate
        return Sent(at=now, estimate=estimate, reserved=tokens, totals=self._totals)

    def end(self, sent: Sent, result: Result | None, used: Used, now: float) -> bool:
        """Correct the call's charge. True if the headers blame its tokens for a refusal."""
        readings = self._read(result.headers) if result and result.headers else {}
        kind, for_tokens = result.kind if result else "cancelled", False
        if tokens := readings.get("tokens"):
            if "tokens" not in self.limits:
                self.scale = TokenScale()
            if tokens.left is not None and kind == "throttled":
                for_tokens = tokens.left < sent.estimate
                if sent.reserved < tokens.left < sent.estimate:  # Only its cap did not fit.
                    self._charge(usage=False)
            elif tokens.left is not None and kind == "answered":
                self._weigh(sent, limit=tokens.stated.limit, left=tokens.left)
        charges_cap = (tokens or "tokens" in self.limits) and not self.charges_usage
        charged = used.with_cap if charges_cap else used.as_written
        if kind == "answered":
            self.scale.learn(sent.estimate, charged)
        elif kind == "throttled":
            self._totals.calls -= 1
            self._totals.tokens -= sent.estimate
        self._meter.end(charged - sent.reserved, now)
        for unit, (stated, left) in readings.items():
            is_new = unit not in self._meter.rates
            self.follow(unit, stated, now)
            if left is not None:
                self._at_most(unit, sent, left=left, is_new=is_new, now=now)
        return for_tokens

    def _at_most(self, unit: str, sent: Sent, *, left: float, is_new: bool, now: float) -> None:
        """What was `left` at a call's start, less what has been taken since."""
        meter, rate = self._meter, self._meter.rates[unit]
        calls = self._totals.calls - sent.totals.calls
        tokens = self._totals.tokens - sent.totals.tokens
        if is_new:  # No open call, of any worker, has been counted against it.
            calls = (meter.running + 1) * meter.workers + 1
            tokens = calls * sent.estimate
        taken = self.scale.of(tokens) if unit == "tokens" else calls
        rate.at_most(max(0, left + rate.per_s * (now - sent.at) - max(0, taken)), now)

    def set_rate(self, unit: str, per_minute: float | None, now: float) -> None:
        """Follow a setting that has changed. With none, what the provider states holds again."""
        self._meter.set_rate(unit, per_minute, now)
        if per_minute:
            self._configured.add(unit)
        else:
            self._configured.discard(unit)
        if stated := self.limits.get(unit):
            self.follow(unit, stated, now)

    def follow(self, unit: str, stated: StatedLimit, now: float) -> None:
        self.limits[unit] = stated
        if unit not in self._configured:
            # The provider says what is left, so all of it may be used at once.
            per_minute = stated.limit * 60 / DAY_S if stated.daily else stated.limit
            self._meter.limit(unit, per_minute=per_minute, burst=stated.limit, now=now)

    def _read(self, headers: Mapping[str, str]) -> dict[str, _Reading]:
        readings: dict[str, _Reading] = {}
        for names in self._headers:
            if names.limit in headers and (limit := number(headers[names.limit]) or 0) >= 1:
                left = number(headers.get(names.remaining))
                reset_s = duration_s(headers.get(names.reset, ""))
                known = self.limits.get(names.unit)
                daily = known is not None and known.daily
                if left is not None and left < limit:
                    daily = _counts_a_day(limit=limit, left=left, reset_s=reset_s)
                readings[names.unit] = _Reading(StatedLimit(limit=limit, daily=daily), left)
        return readings

    def _weigh(self, sent: Sent, *, limit: float, left: float) -> None:
        """A call cost at most what was there before it, less what it left."""
        last_at, last_left = self._last_left
        before = limit
        if sent.at - last_at > REORDER_S:
            before = min(limit, last_left + (sent.at - last_at) * limit / 60)
        if sent.at >= last_at:
            self._last_left = sent.at, left
        if 0 <= before - left < sent.estimate / 2:
            self._charge(usage=True)

    def _charge(self, *, usage: bool) -> None:
        if usage != self.charges_usage:
            self.charges_usage, self.scale = usage, TokenScale()


def _counts_a_day(*, limit: float, left: float, reset_s: float) -> bool:
    """Groq's header has the usual name, but what was used comes back at a day's pace."""
    refill_s = reset_s * limit / (limit - left)
    # A minute's window resets within the minute, however little of it was used.
    return refill_s > DAY_S / 3 if reset_s > 61 else abs(refill_s / DAY_S - 1) < 0.02
