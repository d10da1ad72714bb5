"""Which quota a call waits for, and what happens to it when none will serve it in time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Generic

from ..schemas.errors import fault
from ..schemas.settings.models import Settings
from ..schemas.stored.answer import Answer, failed
from . import routing
from .call import C, Owner
from .limits.queue import withdraw
from .limits.quotas import QuotaQueue, Quotas
from .money.spending import is_free
from .provider.watch import Watch

_OUTAGE_RETRY_AFTER_S = 5
# A wait is only an estimate, and one that is too short lets a request expire.
_WAIT_MARGIN = 1.25


def finish(owner: Owner[C], call: C, answer: Answer) -> None:
    """Hand a call back to its owner with its final answer."""
    call.deactivate()
    answer.usd = call.usd
    answer.model = answer.model or call.plan.lane.model
    owner.on_answer(call, answer)


def drop(owner: Owner[C], call: C) -> None:
    """Hand a call back to its owner with no answer, since it is no longer wanted."""
    call.deactivate()
    owner.on_dropped(call)


class Placement(Generic[C]):
    """Puts each call in the queue of its best route, and moves it when that route closes."""

    def __init__(
        self,
        *,
        settings: Settings,
        owner: Owner[C],
        quotas: Quotas[C],
        watches: Mapping[str, Watch],
        clock: Callable[[], float],
        on_queued: Callable[[QuotaQueue[C]], None],
    ) -> None:
        self.settings = settings
        self._owner = owner
        self._quotas = quotas
        self._watches = watches
        self._clock = clock
        self._on_queued = on_queued

    def enqueue(self, call: C, *, first: bool = False, last_answer: Answer | None = None) -> None:
        """Queue a call, at the front if `first`. If no route is left, it ends in `last_answer`."""
        if not call.wanted:
            withdraw(call)
            drop(self._owner, call)
            return
        now = self._clock()
        best = self.best_queue(call, now)
        if best is None:
            withdraw(call)
            why = f"The quota or balance of the route {call.plan.lane.route} is spent"
            finish(self._owner, call, last_answer or failed(fault("quota_exhausted", why)))
            return
        movable = bool(best.mates) and self._is_movable(call, best)
        best.queue.add(call, first=first, movable=movable)
        best.queued_at = now
        self._on_queued(best)
        for mate in self._quotas.mates(best) if movable else ():
            self._on_queued(mate)
        until = best.quota.blocked_until(now)
        if until > max(now, call.soonest):
            why = f"The route {best.quota.step.route} is at its limit until after the deadline"
            self._owner.on_delay(call, until, fault("rate_limited", why, until - now))

    def _is_movable(self, call: C, queue: QuotaQueue[C]) -> bool:
        """Whether it should go to whichever member of the pool first has room."""
        routes, lane = self.settings.routes, call.plan.lane
        step = queue.quota.step
        if step.model != lane.model or routes[step.route].pool != routes[lane.route].pool:
            return False
        # One that has failed somewhere is placed by its history.
        is_fresh = not call.scheduling.half and all(
            each.result in ("throttled", "declined", *routing.SEARCHING) for each in call.attempts
        )
        return is_fresh and routing.may_use_pool(self.settings, call.plan)

    def best_queue(self, call: C, now: float) -> QuotaQueue[C] | None:
        """The first that is worth waiting for, or else the one that opens soonest."""
        choices = self._open_queues(call, now)
        if len(choices) < 2:
            return choices[0] if choices else None
        usable = [
            choice
            for choice in choices
            if choice.quota.usable(call.soonest, now) and now >= choice.shunned_until
        ]
        if not usable:
            return min(choices, key=lambda choice: max(now, choice.quota.blocked_until(now)))
        if len(usable) == 1 or call.soonest == math.inf:
            return usable[0]
        in_time = (each for each in usable if now + self.wait_s(call, each) < call.soonest)
        return next(in_time, None) or min(usable, key=lambda each: self.wait_s(call, each))

    def wait_s(self, call: C, quota_queue: QuotaQueue[C]) -> float:
        """About how long until the call would be answered, with its pool's help."""
        batch = quota_queue.quota.batch_limits.inputs if call.plan.batch_key else 1
        per_s = sum(
            each.quota.throughput(batch * call.plan.tokens)
            for each in (quota_queue, *self._quotas.mates(quota_queue))
        )
        ahead = quota_queue.queue.ahead_of(call) // batch
        return _WAIT_MARGIN * ahead / per_s + quota_queue.quota.usual_s

    def may_borrow(self, quota_queue: QuotaQueue[C], now: float) -> bool:
        """Whether it is in a pool, and fit to take the other members' calls."""
        if not quota_queue.mates or now < quota_queue.shunned_until:
            return False
        quota = quota_queue.quota
        return not self.is_spent(quota_queue, now) and not (quota.down and quota.running)

    def is_spent(self, quota_queue: QuotaQueue[C], now: float) -> bool:
        """Whether the provider's quota for the day, or the money for a paid model, is gone."""
        quota = quota_queue.quota
        if quota.exhausted and now < quota.paused_until:
            return True
        if self._watches[quota.step.route].spent:
            price = self._quotas.accounts.price(quota.step.model)
            return price is None or not is_free(price)
        return False

    def reconsider(self, quota_queue: QuotaQueue[C], now: float) -> None:
        """The quota has closed for a while: move, fail or warn the calls that wait for it."""
        routes, quota = self.settings.routes, quota_queue.quota
        spent = self.is_spent(quota_queue, now)
        closed = not quota.usable(math.inf, now) or now < quota_queue.shunned_until
        until = quota.blocked_until(now)
        for call in quota_queue.queue:
            route = routes[call.plan.lane.route]
            if spent or call.soonest < until or (closed and (route.fallback or route.pool)):
                self.enqueue(call)

    def report_outage(self, quota_queue: QuotaQueue[C], now: float) -> None:
        """The route is down. Move the calls that can move, and in time warn of the others."""
        quota = quota_queue.quota
        # Once per probe: a failing burst would otherwise walk the queue once per call.
        if quota.running and now - quota_queue.outage_reported_at < 1:
            return
        quota_queue.outage_reported_at = now
        if quota.breaker.open_for_s(now) >= quota.route.outage_wait_s:
            # Calls move between routes that are down, to whichever is probed next.
            stranded = [call for each in self._quotas if each.quota.down for call in each.queue]
            for call in stranded:
                choices = self._open_queues(call, now)
                if quota_queue in choices and all(choice.quota.down for choice in choices):
                    why = f"The route {call.plan.lane.route} is down or cannot be reached"
                    outage = fault("provider_unavailable", why, _OUTAGE_RETRY_AFTER_S)
                    self._owner.on_outage(call, outage)
        self.reconsider(quota_queue, now)

    def _open_queues(self, call: C, now: float) -> list[QuotaQueue[C]]:
        choices: list[QuotaQueue[C]] = []
        for step in routing.open_steps(self.settings, call):
            choice = self._quotas.queue_for(step, now)
            if not self.is_spent(choice, now):
                choices.append(choice)
        return choices
