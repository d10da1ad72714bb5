"""How many inputs to put in a call: no more than the provider takes, or than helps. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ...schemas.dialects import DIALECTS
from ...schemas.settings.routes import Limits, Route
from ...schemas.stored.lessons import Ceiling

# Rows of a file came in no request, so they go as a direct client might send them.
BULK_INPUTS = 256
# Small requests are merged this far once, to see whether that costs time.
_TRIAL_INPUTS = 16
# Merging that no limit calls for may make a call this much slower.
_SLOWER = 0.05
# Where that saves a call for a few inputs that are left over, it may be this much slower, or this
# much larger while the times are not known.
_SLOWER_FOR_REST, _LARGER_FOR_REST = 0.1, 0.2
_MAX_CEILINGS = 4
_FIRST_LIFE_S, _LONGEST_LIFE_S = 60, 86_400
_CLOSE_ENOUGH = 0.88  # Of a refused size. Going nearer is not worth another refusal.
# No limit on a call's tokens is lower, so such a 429 is about something else.
_FEWEST_TOKENS = 1000
# After so many halvings that cured no timeout, it is the provider that is in trouble.
_MAX_HALVINGS = 4


class Size(NamedTuple):
    inputs: int
    tokens: int


@dataclass(slots=True)
class BatchLimits:
    """The most that one call may hold."""

    inputs: int
    tokens: float
    bytes: int
    bounds: Sequence[Size] = ()  # It must be within the inputs or the tokens of each.

    @classmethod
    def of(cls, route: Route, limits: Limits) -> BatchLimits:
        tokens: float = route.max_batch_tokens
        if limits.tpm:
            # One call should be a small part of a minute's tokens, unless calls are scarcer still.
            tokens = min(tokens, limits.tpm * max(0.02, 1 / (limits.rpm or 50)))
        inputs = route.max_batch_inputs or DIALECTS[route.dialect].max_batch_inputs(route)
        return cls(inputs=inputs, tokens=tokens, bytes=route.max_batch_bytes)

    def hold(self, inputs: int, tokens: int, size: int) -> bool:
        if inputs > self.inputs or tokens > self.tokens or size > self.bytes:
            return False
        return not self.bounds or all(
            inputs <= bound.inputs or tokens <= bound.tokens for bound in self.bounds
        )


class Ceilings:
    """The sizes that were refused, or timed out, where smaller calls with the same inputs passed.

    Nobody says whether the count or the tokens were too many, so a call stays below a ceiling in
    one of the two. Whichever has since been passed in an answered call is ruled out.
    """

    def __init__(self) -> None:
        self.known: tuple[Ceiling, ...] = ()
        self._most = Size(inputs=0, tokens=0)  # In any answered call, each by itself.
        # After a 429 or a timeout, which time alone may cure: the least size that failed, and when.
        self._failed: Size | None = None
        self._failed_at = 0.0
        self._halvings = 0
        self._is_sure = False  # If a smaller call passes, that is proof enough.
        self._suspect: Size | None = None

    def bounds(self, *, bold: bool, now: float) -> list[Size]:
        """A call must be within one part of each. `bold`: larger ones are worth a refusal.

        An old ceiling is tried in any case, since an outage can look like one.
        """
        bounds: list[Size] = []
        for each in self.known:
            part = each.passed
            if now > each.until:
                part = 1.25
            elif bold and part < _CLOSE_ENOUGH and not each.costly:
                part = (1 + part) / 2
            bounds.append(Size(round(each.inputs * part), round(each.tokens * part)))
        if self._failed and self._halvings:
            bounds.append(Size(inputs=0, tokens=self._failed.tokens // 2))
        return bounds

    def answered(self, size: Size, *, started: float, now: float) -> None:
        self._most = Size(max(self._most.inputs, size.inputs), max(self._most.tokens, size.tokens))
        if self._suspect and size.tokens >= self._suspect.tokens:
            self._suspect = None
        if self.known:
            self.known = tuple(filter(None, (self._raised(each, size) for each in self.known)))
        failed = self._failed
        if failed and started >= self._failed_at:
            if self._halvings and size.tokens < failed.tokens:
                if self._is_sure:
                    self._add(failed, costly=True, now=now)
                self._suspect = failed
            self._failed, self._halvings = None, 0

    def _raised(self, ceiling: Ceiling, size: Size) -> Ceiling | None:
        part = min(
            size.inputs / ceiling.inputs if ceiling.inputs else math.inf,
            size.tokens / ceiling.tokens if ceiling.tokens else math.inf,
        )
        if part >= 1:
            return None
        return replace(
            ceiling,
            inputs=ceiling.inputs if size.inputs < ceiling.inputs else 0,
            tokens=ceiling.tokens if size.tokens < ceiling.tokens else 0,
            passed=max(ceiling.passed, part),
        )

    def cured(self, size: Size, now: float) -> None:
        """A call was refused, and all of its inputs have since been answered in smaller ones."""
        most = self._most
        if size.inputs <= most.inputs and size.tokens <= most.tokens:
            # It was chance, or the limit has been lowered. A second time will show which.
            self._most = Size(inputs=0, tokens=0)
        else:
            self._add(size, costly=False, now=now)

    def told(self, size: Size, now: float) -> None:
        """The provider has blamed the size. The part of it that was not blamed is 0."""
        self._most = Size(inputs=0, tokens=0)
        self._add(size, costly=False, now=now)

    def _add(self, size: Size, *, costly: bool, now: float) -> None:
        inputs = size.inputs if size.inputs > self._most.inputs else 0
        tokens = size.tokens if size.tokens > self._most.tokens else 0
        if not inputs and not tokens:
            tokens = size.tokens
        life_s, passed, kept = _FIRST_LIFE_S, 0.5, list[Ceiling]()
        for each in self.known:
            if inputs >= each.inputs and tokens >= each.tokens:  # It was known, and still holds.
                if now > each.until:
                    life_s = min(_LONGEST_LIFE_S, 4 * each.life_s)
                    renewed = replace(each, until=now + life_s, life_s=life_s)
                    self.known = tuple(renewed if old is each else old for old in self.known)
                return
            if inputs > each.inputs or tokens > each.tokens:
                kept.append(each)
            elif (inputs and not tokens) or (tokens and not inputs):
                before = each.inputs / inputs if inputs else each.tokens / tokens
                passed = before * each.passed if 0.5 < before * each.passed < 1 else passed
        new = Ceiling(
            inputs=inputs,
            tokens=tokens,
            passed=passed,
            until=now + life_s,
            life_s=life_s,
            costly=costly,
        )
        self.known = (*kept, new)[-_MAX_CEILINGS:]

    def throttled(self, size: Size, *, started: float, now: float) -> bool:
        """True if the 429 may be for the call's size, so that the next will be smaller."""
        if size.inputs == 1 or size.tokens <= max(self._most.tokens, _FEWEST_TOKENS):
            return False
        if self._suspect and size.tokens >= self._suspect.tokens:
            self._halve(self._suspect, sure=True, started=started, now=now)
        elif self._failed and started >= self._failed_at:  # Waiting did not help.
            self._halve(size, sure=self._is_sure, started=started, now=now)
        elif not self._failed:
            self._failed, self._failed_at, self._is_sure = size, now, False
        return bool(self._halvings)

    def timed_out(self, size: Size, *, started: float, now: float) -> bool:
        """True if the call may have been too large, so that it should go again in halves."""
        if size.inputs == 1:
            return False
        if 2 * size.tokens <= self._most.tokens and not self._halvings:
            self._most = Size(inputs=0, tokens=0)  # Larger ones have passed, so wait for a second.
            return False
        self._halve(size, sure=True, started=started, now=now)
        return self._halvings <= _MAX_HALVINGS

    def _halve(self, size: Size, *, sure: bool, started: float, now: float) -> None:
        if not self._halvings or started >= self._failed_at:
            self._halvings += 1
            self._failed_at = now
        if self._failed is None or size.tokens < self._failed.tokens:
            self._failed = size
        self._is_sure = sure


class Room(NamedTuple):
    """What the limits leave to one worker."""

    slots: float  # Calls at once.
    burst: float  # Calls that the rates would let start now.
    calls_per_s: float


class Spread:
    """Inputs go in calls as large as the requests that they came in, as they would directly.

    They are merged further if calls are scarce, or if a larger call has proved to be no slower.
    """

    def __init__(self) -> None:
        # By the count's power of two: the inputs and the seconds of a quick call.
        self._quickest: dict[int, tuple[int, float]] = {}

    def answered(self, inputs: int, took_s: float) -> None:
        known = self._quickest.get(inputs.bit_length())
        if known is None or took_s < known[1]:
            self._quickest[inputs.bit_length()] = inputs, took_s
        else:  # Or one lucky call would count for ever.
            self._quickest[inputs.bit_length()] = known[0], min(took_s, known[1] * 1.02)

    def wanted(self, request_inputs: int, waiting: int, *, in_parts: bool) -> int:
        """The inputs for a call when there is room for any number of calls.

        `in_parts`: other workers have the rest of these requests.
        """
        asked = request_inputs or BULK_INPUTS
        if merged := self._no_slower(asked, by=_SLOWER):
            largest = self._quickest[max(self._quickest)][0]
            merged = min(merged, 4 * largest)
        elif all(inputs <= asked for inputs, _ in self._quickest.values()):
            merged = _TRIAL_INPUTS
        if merged >= 1.5 * asked:
            return merged
        if request_inputs and not in_parts:
            return asked
        # Evenly, and in no more calls than there are requests: one more might wait a whole turn.
        most = self._no_slower(asked, by=_SLOWER_FOR_REST) or asked * (1 + _LARGER_FOR_REST)
        evenly = math.ceil(waiting / max(1, int(waiting / asked + 1 / 3)))
        return evenly if evenly <= most else asked

    def _no_slower(self, inputs: int, *, by: float) -> int:
        """The most inputs in a call that is slower only by this part. 0 if that is not known."""
        if not (times := self._times()):
            return 0
        base_s, input_s = times
        return int(inputs + by * (base_s + inputs * input_s) / input_s)

    def needed(self, waiting: int, room: Room) -> int:
        """The inputs for a call, if so many are to get through the limits soonest."""
        for_rate = waiting / room.burst
        if times := self._times():
            # Where the time to start all the calls equals the time that their size adds to each.
            for_rate = min(for_rate, math.sqrt(waiting / room.calls_per_s / times[1]))
        return math.ceil(max(for_rate, waiting / max(1, room.slots)))

    def _times(self) -> tuple[float, float] | None:
        """The seconds for a call, and for each input. None until sizes far apart have been seen."""
        if not self._quickest:
            return None
        few, few_s = self._quickest[min(self._quickest)]
        many, many_s = self._quickest[max(self._quickest)]
        if many < 2 * few:
            return None
        input_s = max(1e-7, (many_s - few_s) / (many - few))
        return max(0, few_s - few * input_s), input_s
