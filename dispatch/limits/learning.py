"""The limit that a provider shows only by refusing: a rate, or calls at once. Pure."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from ...schemas.stored.lessons import Pace
from .strays import Strays

_MINUTE_S, _RECENT_S = 60, 20
_FEWEST = 5  # Fewer calls than this say nothing of a rate.
# A provider that refuses for longer than this is taken to count by the minute.
_LONG_REFUSAL_S = 12
# The bounds of log(high / low): how unsure of a rate we may be.
_LEAST_DOUBT, _MOST_DOUBT = 0.04, 1.4
_LONGEST_HOLD_S = 300
_GUESS_COST_S = 2.5


@dataclass(slots=True)
class _Spell:
    """Refusals with no call admitted between them, and what led up to the first."""

    began: float
    before: Pace | None
    refused_per_s: float  # The pace that was in force, or 0.
    admitted: int  # Since the spell before.
    last_resumed_at: float


class LearntLimit:
    """It lies between what the provider admitted from pause to pause, and the pace that it refused.

    We go on halfway between the two, and creep up to the higher. That takes longer the closer they
    are, so that refusals grow rare. Then we go ever faster, in case the limit has been raised.
    If refusals keep coming at one number of open calls, that number is the limit, and no rate.
    """

    def __init__(self) -> None:
        self.pace: Pace | None = None
        self.counted_at = -math.inf  # When a call last started.
        self.usual_s = 0.0  # How long recent answers took.
        self._lapsed: Pace | None = None
        self._admitted: deque[list[int]] = deque(maxlen=_MINUTE_S + 1)  # Second, count.
        self.since_pause = 0
        self._resumed_at = -math.inf
        self._spell: _Spell | None = None
        self._most_open = 0  # As calls were answered, since the last pause.
        self._crowds: list[int] = []  # The calls that were open at the latest refusals.
        self._crowds_needed = 2
        self._strays = Strays()

    def per_s(self, stated_per_s: float, now: float) -> float:
        """The calls a second to allow, or 0 for no pace. `stated_per_s` is a known limit, or 0."""
        pace = self.pace
        if pace and pace.at_once:
            # More at once are tried with no burst and no jump in the rate, or a limit on the rate
            # would be taken for the same limit.
            allowed = self._allowed(pace, now)
            is_trying = pace.at_once < allowed < math.inf
            return allowed / self.usual_s if is_trying and self.usual_s else 0
        if not pace or pace is self._lapsed or self._is_idle(now):
            return 0
        crept = min(1, max(0, now - pace.at) / pace.hold_s)
        per_s = pace.low * (pace.high / pace.low) ** ((1 + crept) / 2) * _growth(pace, now)
        if stated_per_s:
            return min(per_s, stated_per_s)
        return per_s if per_s < math.inf else 0

    def at_once(self, now: float) -> int:
        """The calls to allow at once, or 0 for any number."""
        pace = self.pace
        if not pace or not pace.at_once:
            return 0
        allowed = self._allowed(pace, now)
        return math.ceil(allowed) if allowed < math.inf else 0

    def _allowed(self, pace: Pace, now: float) -> float:
        # Only use can show that the limit has gone, so it stays while nobody calls.
        return pace.at_once * _growth(pace, min(now, self.counted_at + 1))

    def _is_idle(self, now: float) -> bool:
        """After an idle minute the provider may well take a burst, as it would a direct one."""
        return self.pace is not None and now - max(self.counted_at, self.pace.at) > _MINUTE_S

    def count(self, calls: int, now: float) -> None:
        """Count any worker's calls as they start, and take them back if they are refused."""
        if calls > 0:
            if self.pace and self._is_idle(now):
                self._lapsed = self.pace
                if self.pace.at_once:
                    self.pace = replace(self.pace, at=now)
            self.counted_at = now
        self.since_pause += calls
        if not self._admitted or (calls > 0 and self._admitted[-1][0] != int(now)):
            self._admitted.append([int(now), 0])
        self._admitted[-1][1] += calls

    def answered(self, *, open_calls: int, took_s: float, now: float) -> None:
        self._strays.answered(now)
        self.usual_s += (took_s - self.usual_s) * (0.2 if self.usual_s else 1)
        self._most_open = max(self._most_open, open_calls)

    def adopt(self, pace: Pace | None, *, used_at: float) -> None:
        """Take what another worker has learnt, if it is newer."""
        self.counted_at = max(self.counted_at, used_at)
        if pace and (not self.pace or pace.at > self.pace.at):
            self.pace = pace

    def learn(
        self, *, refused_at: float, until: float, crowd: int, stated_per_s: float, now: float
    ) -> Pace | None:
        """What a pause has shown. Call it at the end, by which time all the refusals are in.

        `crowd` is how many admitted calls were open at the refusal.
        """
        admitted, spell = max(0, self.since_pause), self._spell
        if not spell or admitted or refused_at - self._resumed_at > _MINUTE_S:
            is_capped = self.pace and self.pace.at_once
            spell = self._spell = _Spell(
                began=refused_at,
                before=self.pace,
                refused_per_s=0 if is_capped else self.per_s(stated_per_s, refused_at),
                admitted=admitted,
                last_resumed_at=self._resumed_at,
            )
        pace = self._crowd_limit(crowd, admitted, now=now)
        if not pace and until - spell.began > _LONG_REFUSAL_S:
            # A hint tells when the minute ends. Without one, that was after the last refusal.
            ended = until if refused_at == spell.began else refused_at
            pace = self._minute_limit(spell, ended=ended, now=now)
        pace = pace or self._rate_limit(spell, until=until, stated_per_s=stated_per_s, now=now)
        if pace and pace.by_minute:
            self._strays.forget_rate()  # A part of a minute can carry any rate.
        elif admitted and self._strays.are_shown(
            admitted_per_s=admitted / max(until - self._resumed_at, 1e-3),
            refused_per_s=spell.refused_per_s,
            crowd=crowd,
            now=now,
        ):
            # Strays have set the pace, so more is tried at once.
            pace = Pace(at=now, hold_s=1, low=spell.refused_per_s, high=2 * spell.refused_per_s)
        self._resumed_at, self.since_pause, self._most_open = until, 0, 0
        return pace

    def is_stray(self, *, wait_s: float, now: float) -> bool:
        """Count a 429 that asks for this wait. True if it says nothing of other calls."""
        return wait_s <= _LONG_REFUSAL_S and self.since_pause > 0 and self._strays.excuse(now)

    def pass_over(self, until: float) -> None:
        """A pause has ended that had nothing to do with the number of calls."""
        self._spell, self._resumed_at, self.since_pause = None, until, 0

    def _crowd_limit(self, crowd: int, admitted: int, *, now: float) -> Pace | None:
        pace, slack = self.pace, crowd // 10
        tried = self.at_once(now)
        if pace and tried > pace.at_once >= _FEWEST - 1:
            slack = max(1, slack)  # A call may have ended, or been refused, while it was counted.
        is_most = crowd and self._most_open <= crowd + slack
        if pace and pace.at_once:
            # Spread over workers, a rate can look like one call each. But the trial got too far.
            is_rate = crowd == 1 and tried > 3
            if is_most and crowd + slack >= pace.at_once and not is_rate:
                found = max(pace.at_once, min(crowd, tried - 1))
                hold_s = pace.hold_s * (3 if found <= pace.at_once + slack else 1)
                return replace(pace, at_once=found, at=now, hold_s=min(_LONGEST_HOLD_S, hold_s))
            # It was a rate after all, which at a steady latency can look the same.
            if admitted and pace.hold_s < _RECENT_S:
                self._crowds_needed = min(6, 2 * self._crowds_needed)
        if not is_most:
            self._crowds = []
            return None
        self._crowds = [each for each in self._crowds if abs(each - crowd) <= slack]
        # A burst soon after a pause meets a rate at the same number each time, too.
        if not self._crowds or not admitted or (pace and admitted > crowd):
            self._crowds.append(crowd)
        if len(self._crowds) < self._crowds_needed or not self._would_gain(crowd, now):
            return None
        at_once, self._crowds = min(self._crowds), []
        # It is soon put to the test, and then ever more rarely.
        hold_s = min(_LONGEST_HOLD_S, max(4, 2 * self.usual_s))
        low, high = (pace.low, pace.high) if pace else (0, 0)  # In case it is a rate after all.
        return Pace(at=now, hold_s=hold_s, at_once=at_once, low=low, high=high)

    def _would_gain(self, at_once: int, now: float) -> bool:
        """Whether so many at once would get as much through as a rate has. If not, it is a rate."""
        per_s = at_once / self.usual_s if self.usual_s else math.inf
        if self.pace and _is_narrow(self.pace):
            return per_s >= 1.15 * self.pace.high
        return per_s >= 0.85 * (self._admitted_since(now - _RECENT_S) - at_once) / _RECENT_S

    def _minute_limit(self, spell: _Spell, *, ended: float, now: float) -> Pace | None:
        calls = self._admitted_since(ended - _MINUTE_S)
        again = spell.began - spell.last_resumed_at < 2 * _MINUTE_S
        if calls < (2 if again else _FEWEST):
            return None
        per_s, before = calls / _MINUTE_S, spell.before
        confirmed = before and before.by_minute and abs(per_s / before.low - 1) < 0.2
        hold_s = min(_LONGEST_HOLD_S, 2 * before.hold_s) if before and confirmed else _MINUTE_S
        return Pace(at=now, hold_s=hold_s, low=per_s, high=per_s, by_minute=True)

    def _rate_limit(
        self, spell: _Spell, *, until: float, stated_per_s: float, now: float
    ) -> Pace | None:
        before, high, longest_s = spell.before, spell.refused_per_s, _LONGEST_HOLD_S
        span_s = max(until - spell.last_resumed_at, 1e-3)
        minute_per_s = self._admitted_since(until - _MINUTE_S) / _MINUTE_S
        low = spell.admitted / span_s if span_s < _MINUTE_S else minute_per_s
        if before and before.by_minute and high and span_s > 0.75 * _MINUTE_S:
            per_s = min(high, max(minute_per_s, low))
            return replace(before, at=now, low=per_s, high=per_s) if per_s > 0 else None
        if high and before:
            ran_s = spell.began - spell.last_resumed_at
            if spell.admitted < 2 or (spell.admitted < _FEWEST and ran_s < span_s / 3):
                # That says only that the pace was too high, so the search widens downwards.
                doubt = min(_MOST_DOUBT, 2 * math.log(before.high / before.low) + _LEAST_DOUBT)
                low = max(low, high / math.exp(doubt))
            elif _is_repeated(spell, before, low):
                low, high = low * 0.98, min(high, low * (1.02 + 1 / spell.admitted))
                if not stated_per_s:  # Short runs may agree by chance, far below an unknown limit.
                    longest_s = min(longest_s, 6 * span_s)
            elif span_s > 4 * _FEWEST:
                low = max(low, high / math.exp(_MOST_DOUBT))  # There may have been few to send.
        elif stated_per_s and not (before and before.at_once and before.low):
            # The stated rate may well be right, and only the burst too much.
            return Pace(at=now, hold_s=_MINUTE_S, low=stated_per_s, high=stated_per_s)
        elif before and before.low:
            low = max(before.low, low if spell.admitted >= _FEWEST else 0)
            is_sure = _is_narrow(before) or not before.at_once or spell.admitted < _FEWEST
            high = max(before.high, low * (1.1 if is_sure else 3))
        elif guess := self._first_guess(spell.began, pause_s=until - spell.began):
            low, high = guess / 2, guess * 2
        else:
            return None
        low = min(low, high / math.exp(_LEAST_DOUBT))
        # What one more refusal would cost: its pause, or the time of a few calls.
        few_calls_s = 4 / math.sqrt(low * high)
        if not spell.refused_per_s:  # The rate may be only that of light traffic, so test it soon.
            few_calls_s = min(few_calls_s, _GUESS_COST_S)
        cost_s = max(until - spell.began, few_calls_s, 0.25)
        hold_s = min(longest_s, cost_s * min(50, 4 / math.log(high / low)))
        if before and spell.admitted < _FEWEST:
            hold_s = min(hold_s, 2 * before.hold_s)  # So few calls make nothing sure.
        return Pace(at=now, hold_s=hold_s, low=low, high=high)

    def _first_guess(self, refused_at: float, *, pause_s: float) -> float:
        """The highest rate at which calls were admitted over any span that the pause ends."""
        total, per_s = 0, 0.0
        for second, calls in reversed(self._admitted):
            age_s = max(0, refused_at - second - 1)
            total += calls
            if total >= _FEWEST and age_s < _MINUTE_S:
                per_s = max(per_s, total / max(age_s + pause_s, 1))
        return per_s

    def _admitted_since(self, at: float) -> int:
        return max(0, sum(calls for second, calls in self._admitted if second + 0.75 >= at))


def _is_narrow(pace: Pace) -> bool:
    return pace.high < 1.5 * pace.low


def _is_repeated(spell: _Spell, before: Pace, per_s: float) -> bool:
    """Whether a much higher pace got no more through than the last, so that this is the limit."""
    # A pace that another worker learnt in the meantime comes from these same calls.
    if spell.admitted < _FEWEST or before.at > spell.last_resumed_at + 1:
        return False
    change = abs(math.log(max(per_s, 1e-9) / before.low))
    return change < min(0.03 + 1 / spell.admitted, math.log(before.high / before.low) / 4 - 0.01)


def _growth(pace: Pace, now: float) -> float:
    """1 while the pace holds, then ever more, and in the end infinite."""
    ramp = max(0, now - pace.at - pace.hold_s) / max(3, pace.hold_s / 2)
    return math.exp(ramp**2) if ramp < 2.5 else math.inf
