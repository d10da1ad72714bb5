"""What follows an attempt: a final answer, another route, or the same one after a wait.

This is Carpool's only layer of retries, so attempts do not multiply.
"""

from __future__ import annotations

import asyncio
import random
from typing import Generic, NamedTuple

from ..schemas.errors import fault
from ..schemas.settings.models import Settings
from ..schemas.stored.answer import Answer
from . import routing
from .call import C, Owner, Result
from .limits.quotas import QuotaQueue
from .placement import Placement, finish

_FIRST_BACKOFF_S = 0.25
_MAX_DOUBLINGS = 5


class _Backoff(NamedTuple):
    """Calls with the same one wait on one timer, so that a batch goes out again as a batch."""

    attempt: str
    tries: int


class Retries(Generic[C]):
    def __init__(self, *, settings: Settings, owner: Owner[C], placement: Placement[C]) -> None:
        self.settings = settings
        self._owner = owner
        self._placement = placement
        self._loop = asyncio.get_running_loop()
        self._backing_off: dict[_Backoff, list[C]] = {}

    def decide(
        self, call: C, *, used: QuotaQueue[C], result: Result, answer: Answer, now: float
    ) -> None:
        """Finish the call or queue it again. `answer` is this call's own part of `result`."""
        step = used.quota.step
        call.note_check(result)
        answer.reusable &= step.model == call.plan.lane.model
        if not routing.may_try_again(self.settings, call, step, result):
            finish(self._owner, call, answer)
            return
        best = self._placement.best_queue(call, now)
        if best is None:
            self._placement.enqueue(call, first=True, last_answer=answer)
            return
        tries = len(routing.results_on(call, best.quota.step))
        backs_off = result.kind in ("failed", "unsent") or result.refused_alone
        if not tries or not backs_off or best.quota.down:
            # Probing is passed round, so that one flight does not use up its attempts on it.
            first = tries < 2 and not best.quota.down
            self._placement.enqueue(call, first=first, last_answer=answer)
            return
        wait_s = _FIRST_BACKOFF_S * 2 ** min(tries - 1, _MAX_DOUBLINGS) * random.uniform(0.75, 1)
        if best is used and result.wait_s:
            wait_s = max(wait_s, result.wait_s)
        self._back_off(call, tries=tries, wait_s=wait_s)
        if call.soonest < now + wait_s:
            why = f"The route {step.route} failed, and is not tried again before the deadline"
            code = "rate_limited" if result.refused_alone else "provider_unavailable"
            self._owner.on_delay(call, now + wait_s, fault(code, why, wait_s))

    def _back_off(self, call: C, *, tries: int, wait_s: float) -> None:
        backoff = _Backoff(attempt=call.attempts[-1].id, tries=tries)
        if backoff not in self._backing_off:
            self._backing_off[backoff] = []
            self._loop.call_later(wait_s, self._end_backoff, backoff)
        self._backing_off[backoff].append(call)

    def _end_backoff(self, backoff: _Backoff) -> None:
        for call in reversed(self._backing_off.pop(backoff)):
            self._placement.enqueue(call, first=True)
