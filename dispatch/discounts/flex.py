"""Waiting for flex capacity. The pause is flex's own, so that ordinary calls go on."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic

from ..call import C, Step

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
# A refusal comes at once and an answer may take minutes, so this much silence means admitted.
_ADMITTED_S = 1
# A flex call that is abandoned may be billed, so none begins with less time than this.
_LEAST_S = 10
# How much one call counts in the usual time, and for how long that is trusted with no other.
_WEIGHT, _TRUSTED_S = 0.2, 3600


@dataclass(slots=True, eq=False)
class _Shortage(Generic[C]):
    waiting: dict[C, None] = field(default_factory=dict[C, None])
    timer: asyncio.TimerHandle | None = None
    pauses: int = 0
    next_size: int = 0  # How many go in the next try. 0 during a pause.


class FlexGate(Generic[C]):
    """After a refusal one call tries again, then twice as many each time that none is refused."""

    def __init__(self, release: Callable[[C], None]) -> None:
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._shortages: dict[Step, _Shortage[C]] = {}
        self._usual: dict[Step, tuple[float, float]] = {}  # Seconds, and until when that holds.

    def close(self) -> None:
        for shortage in self._shortages.values():
            if shortage.timer:
                shortage.timer.cancel()

    def enter(self, call: C) -> None:
        if shortage := self._shortages.get(call.step):
            shortage.waiting[call] = None
        else:
            self._release(call)

    def remove(self, call: C) -> bool:
        """False if it was not waiting here."""
        shortage = self._shortages.get(call.step)
        return shortage is not None and shortage.waiting.pop(call, True) is None

    def refused(self, call: C, hint_s: float | None) -> None:
        step = call.step
        shortage = self._shortages.setdefault(step, _Shortage())
        shortage.waiting[call] = None
        if shortage.timer and not shortage.next_size:
            return  # It was on its way when the pause began.
        usual_s = min(_FIRST_PAUSE_S * 2 ** min(shortage.pauses, 10), _LONGEST_PAUSE_S)
        shortage.pauses, shortage.next_size = shortage.pauses + 1, 0
        self._try_in(hint_s or usual_s * random.uniform(0.75, 1), step)

    def answered(self, call: C) -> None:
        """There is some capacity, so the next pause is a short one."""
        if shortage := self._shortages.get(call.step):
            shortage.pauses = 0

    def needs_s(self, step: Step) -> float:
        """The time without which a flex call is not worth beginning."""
        usual_s, until = self._usual.get(step, (0, 0))
        return max(_LEAST_S, usual_s if self._loop.time() < until else 0)

    def note_time(self, step: Step, took_s: float, *, abandoned: bool) -> None:
        """One that was abandoned is taken to have been halfway."""
        now, usual_s = self._loop.time(), self.needs_s(step)
        if step not in self._usual:  # Callers choose model names.
            self._usual = {each: known for each, known in self._usual.items() if now < known[1]}
        usual_s += _WEIGHT * (took_s * (2 if abandoned else 1) - usual_s)
        self._usual[step] = usual_s, now + _TRUSTED_S

    def _try_in(self, wait_s: float, step: Step) -> None:
        shortage = self._shortages[step]
        if shortage.timer:
            shortage.timer.cancel()
        shortage.timer = self._loop.call_later(wait_s, self._try, step)

    def _try(self, step: Step) -> None:
        shortage = self._shortages[step]
        calls = list(islice(shortage.waiting, shortage.next_size or 1))
        if not calls:
            del self._shortages[step]
            return
        shortage.next_size = 2 * len(calls)
        self._try_in(_ADMITTED_S, step)
        for call in calls:
            if self.remove(call):
                self._release(call)
