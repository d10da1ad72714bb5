"""The way from `Dispatcher.submit` to a quota's queue, for calls that may get a discount.

    economy ─▶ a batch ─────────────────────────────────────────▶ its answer
            └▶ flex capacity ─▶ its prefix ─▶ the quota's queue
    ordinary ─────────────────▶ its prefix ─▶ the quota's queue

A call that has waited too long for half price, or that an ordinary request joins, becomes ordinary.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from ...schemas.bodies import fingerprint
from ...schemas.dialects.generation import Generation
from ...schemas.planning.plan import Lane, Plan
from ...schemas.stored.audit import Attempt
from ...schemas.stored.control import Tactic
from .. import routing
from ..call import C, Call, Deal, Result, Step, credit
from ..placement import finish
from . import deadlines
from .batch_load import CANCELLING_PART, Handlers
from .batch_rows import may_be_a_row
from .batches import Batches
from .flex import FlexGate
from .holding import Holding
from .prefix import MIN_BYTES, prefixes_of
from .surroundings import Surroundings
from .tactics import Tactics
from .terms import blames_flex, lacks_capacity

_REFUSED_S = 3600
_REVIEW_S, _LONGEST_REVIEW_S, _REVIEW_S_PER_CALL = 0.25, 30, 1e-4


@dataclass(slots=True, eq=False)
class _Seeker:
    """What the desk knows of one call."""

    deal: Deal
    since: float
    first: bool  # It goes to the front of its queue.
    tiers: list[str] = field(default_factory=list[str])  # Those that it may still try.
    leave_at: float = math.inf
    may_mark: bool = True
    suspect: str = ""  # What it has stopped asking for. If it is now answered, that was the cause.
    abandons: bool = False  # Its running flex attempt has been cancelled, to go as an ordinary one.
    seen_as: bool | None = None  # Whether it was flex when its prefixes were last counted.


class Desk(Generic[C]):
    def __init__(
        self,
        around: Surroundings[C],
        *,
        publish: Callable[[Tactic], None],
        on_news: Callable[[], None],
    ) -> None:
        self._around, self._clock = around, around.clock
        self._loop = asyncio.get_running_loop()
        self._tactics = Tactics(around.cluster, publish)
        self.holding = Holding(around, self._tactics, release=self._enqueue, on_news=on_news)
        self._flex = FlexGate[C](release=self._try_flex)
        handlers = Handlers[C](
            leave_at=lambda call: self._seekers[call].leave_at,
            on_result=self._on_row,
            on_unanswered=self._on_unanswered_row,
        )
        self.batches = Batches(around, self._tactics, handlers)
        self._seekers: dict[C, _Seeker] = {}
        self._thrifty: dict[C, _Seeker] = {}  # Those that still wait for half price.
        self._review: asyncio.TimerHandle | None = None

    def close(self) -> set[asyncio.Task[Any]]:
        """Returns its tasks, which must be cancelled. Their batches go on at the provider."""
        for part in (self.holding, self._flex, self.batches):
            part.close()
        if self._review:
            self._review.cancel()
        return self.batches.tasks

    # Coming and going

    def enter(self, call: C, *, first: bool) -> None:
        plan = call.plan
        is_thrifty = plan.resolved.economy and not call.urgent
        if not call.wanted or not (is_thrifty or _may_share_a_prefix(plan)):
            return self._around.placement.enqueue(call, first=first)
        deal = Deal(on_work=partial(self.holding.on_work, call), on_end=partial(self._forget, call))
        call.scheduling.deal = deal
        seeker = self._seekers[call] = _Seeker(deal=deal, since=self._clock(), first=first)
        if is_thrifty:
            self._thrifty[call] = seeker
            seeker.tiers = [
                tier for tier in self._around.quota(call.step).route.tiers if _fits(call, tier)
            ]
            seeker.leave_at = deadlines.leave_at(self._wait_of(call, seeker), expected_s=0)
            self._review_soon()
            if self.batches.rejoin(call):
                return
        self._seek(call, seeker)

    def look_again(self, call: C) -> None:
        """It has a new waiter."""
        if call in self._thrifty and call.urgent:
            self._pay_in_full(call)
        elif seeker := self._thrifty.get(call):
            self._review_soon()
            leave_at = deadlines.leave_at(self._wait_of(call, seeker), expected_s=0)
            if leave_at < seeker.leave_at:
                seeker.leave_at = leave_at
                # If it stayed, its whole batch would be cancelled, and too late to help it.
                if not self._has_time_for(call, seeker, "batch") and self.batches.remove(call):
                    self._seek(call, seeker)
        self.holding.look_again(call)

    def withdraw(self, call: C) -> bool:
        """Take it out of wherever it waits here. False if that is nowhere."""
        if call not in self._seekers:
            return False
        was_held = self.holding.is_held(call)
        if was_held:
            self.holding.forget(call)
        return was_held or self._flex.remove(call) or self.batches.remove(call)

    def _forget(self, call: C) -> None:
        call.scheduling.deal = None
        del self._seekers[call]
        self._thrifty.pop(call, None)
        self.holding.forget(call)

    # Choosing

    def _seek(self, call: C, seeker: _Seeker) -> None:
        """Send it to the best tier that it has time for."""
        seeker.deal.flex, seeker.deal.marks = False, ()
        if not call.wanted:
            return self._enqueue(call, False)
        quota, now = self._around.quota(call.step), self._clock()
        in_time = (each for each in seeker.tiers if self._has_time_for(call, seeker, each))
        usable = (each for each in in_time if not self._tactics.get(quota, each, now))
        tier = next(usable, None) if call in self._thrifty else None
        if tier == "batch":
            self.batches.add(call)
        elif tier == "flex":
            self._flex.enter(call)
        else:
            self._thrifty.pop(call, None)
            self._share_prefix(call, seeker)

    def _has_time_for(self, call: C, seeker: _Seeker, tier: str) -> bool:
        now = self._clock()
        if tier == "flex":
            return now + self._flex.needs_s(call.step) < seeker.leave_at
        min_s = self._around.settings.routes[call.step.route].batch_min_s
        return now + min_s <= call.soonest and now + 2 * CANCELLING_PART * min_s < seeker.leave_at

    def _try_flex(self, call: C) -> None:
        seeker = self._seekers[call]
        if not self._has_time_for(call, seeker, "flex"):
            return self._seek(call, seeker)
        seeker.deal.flex = True
        self._share_prefix(call, seeker)

    def _share_prefix(self, call: C, seeker: _Seeker) -> None:
        route, deal = self._around.settings.routes[call.step.route], seeker.deal
        prefixes = None
        if route.share_prefixes and _may_share_a_prefix(call.plan):
            salt = self._around.providers[call.step.route].salt
            prefixes = prefixes_of(call.plan, flex=deal.flex, priority=call.priority, salt=salt)
        if prefixes is None:
            return self._enqueue(call, False)
        is_new, seeker.seen_as = seeker.seen_as != deal.flex, deal.flex
        self.holding.enter(call, deal, prefixes, may_mark=seeker.may_mark, is_new=is_new)

    def _enqueue(self, call: C, has_waited: bool) -> None:
        self._around.placement.enqueue(call, first=has_waited or self._seekers[call].first)

    # After an attempt

    def takes_back(self, call: C, record: Attempt, result: Result | None) -> bool:
        """Learn from an attempt of a call that has a deal. True if it is to ask again from here."""
        seeker, now = self._seekers[call], self._clock()
        deal, abandoned, seeker.abandons = seeker.deal, seeker.abandons, False
        is_own = (record.route, record.model) == call.step
        if result and result.model_answered:
            if seeker.suspect and is_own:
                quota = self._around.quota(call.step)
                self._tactics.set(quota, seeker.suspect, "refused", now, _REFUSED_S)
            if deal.runs_flex:
                self._flex.answered(call)
                self._flex.note_time(call.step, record.took_s, abandoned=False)
            if is_own:
                self.holding.on_answer(call, result.usage)
            self.holding.forget(call)
            return False
        is_declined = result.kind == "declined" if result else abandoned
        if not is_declined or call.streamed:
            return False
        self.holding.forget(call)
        if result is None:
            seeker.first = True  # It has had its turn in the queue.
            self._flex.note_time(call.step, record.took_s, abandoned=True)
        if result is None or (deal.runs_flex and lacks_capacity(result)):
            deal.fell_back, deal.flex = True, False
            if result and call in self._thrifty:
                self._flex.refused(call, result.wait_s)
                return True
        else:
            self._ask_for_less(call, seeker, result)
        self._seek(call, seeker)
        return True

    def _ask_for_less(self, call: C, seeker: _Seeker, result: Result) -> None:
        deal, is_refusal = seeker.deal, 400 <= result.status < 500
        names_flex = deal.runs_flex and blames_flex(result)
        if deal.marks and is_refusal and not names_flex:
            seeker.may_mark, seeker.suspect = False, "markers"
            return
        # A request that is simply bad must not wait for a batch to say so.
        seeker.tiers = [tier for tier in seeker.tiers if names_flex and tier != "flex"]
        seeker.suspect, deal.fell_back = "flex" if is_refusal else "", False

    def _on_row(self, call: C, record: Attempt, result: Result) -> None:
        around, answer = self._around, result.answer
        around.owner.on_attempt(call, record)
        credit(answer, record)
        call.note_check(result)
        if routing.may_try_again(around.settings, call, call.step, result):
            self._on_unanswered_row(call, False)
        else:
            finish(around.owner, call, answer)

    def _on_unanswered_row(self, call: C, may_retry: bool) -> None:
        seeker = self._seekers[call]
        if not may_retry:
            seeker.tiers = [tier for tier in seeker.tiers if tier != "batch"]
        self._seek(call, seeker)

    # Deadlines

    def _pay_in_full(self, call: C) -> None:
        seeker = self._thrifty.pop(call)
        seeker.deal.flex = False
        if self.withdraw(call):
            self._seek(call, seeker)
        elif not call.running:  # It is in its quota's queue, or backs off.
            self.holding.forget(call)
        elif seeker.deal.runs_flex and not call.streamed:
            seeker.abandons = call.running.cancel()

    def _wait_of(self, call: C, seeker: _Seeker, quota_s: float = 0) -> deadlines.Wait:
        deadline, plan = call.soonest, call.plan
        if deadline == math.inf:
            deadline = seeker.since + plan.resolved.timeout_s
        report = self._around.cluster.reports.get(self._around.worker)
        has_parked = bool(report and report.backlog and report.backlog.get(plan.memory_lane.name))
        is_running = call.running is not None and seeker.deal.runs_flex
        return deadlines.Wait(
            seeker.since, deadline, quota_s=quota_s, has_parked=has_parked, is_running=is_running
        )

    def _review_soon(self) -> None:
        self._review_in(_REVIEW_S + _REVIEW_S_PER_CALL * len(self._thrifty), unless_sooner=True)

    def _review_in(self, wait_s: float, *, unless_sooner: bool = False) -> None:
        when = self._loop.time() + wait_s
        if not (unless_sooner and self._review and self._review.when() <= when):
            if self._review:
                self._review.cancel()
            self._review = self._loop.call_at(when, self._review_deadlines)

    def _review_deadlines(self) -> None:
        """The more calls wait, the earlier each must go for the quota to serve them all in time."""
        self._review, now = None, self._clock()
        by_step: dict[Step, list[C]] = {}
        for call in self._thrifty:
            by_step.setdefault(call.step, []).append(call)
        for calls in by_step.values():
            for call, leave_at in zip(calls, self._leave_times(calls), strict=True):
                self._thrifty[call].leave_at = leave_at
        due = {call: self._due_at(call, seeker) for call, seeker in self._thrifty.items()}
        for call in sorted(due, key=due.__getitem__):
            if due[call] > now:
                return self._review_in(min(max(due[call] - now, _REVIEW_S), _LONGEST_REVIEW_S))
            if call in self._thrifty:
                self._pay_in_full(call)

    def _due_at(self, call: C, seeker: _Seeker) -> float:
        """One that is queued as flex gives that up once it could no longer finish as such."""
        is_queued = seeker.deal.flex and not call.running
        return seeker.leave_at - (self._flex.needs_s(call.step) if is_queued else 0)

    def _leave_times(self, calls: list[C]) -> list[float]:
        rates: dict[tuple[Lane, int], float] = {}
        waits: list[deadlines.Wait] = []
        for call in calls:
            tokens = max(1, call.plan.tokens)
            alike = call.plan.lane, tokens.bit_length()
            if alike not in rates:
                rates[alike] = self._around.quota_s_per_token(call)
            waits.append(self._wait_of(call, self._thrifty[call], rates[alike] * tokens))
        return deadlines.leave_times(waits, expected_s=self._around.quota(calls[0].step).usual_s)


def _may_share_a_prefix(plan: Plan) -> bool:
    is_long = len(plan.body) >= MIN_BYTES
    return is_long and isinstance(plan.target.endpoint, Generation) and not plan.changes_state


def _fits(call: Call, tier: str) -> bool:
    """A request that names a tier of the provider's is sent as it is."""
    plan, endpoint = call.plan, call.plan.target.endpoint
    fields = endpoint.tier_fields if isinstance(endpoint, Generation) else ()
    if fields and any(map(fingerprint.parse(plan.body).get, fields)):
        return False
    if tier == "flex":
        return bool(fields) and not plan.changes_state
    return call.journal is not None and may_be_a_row(plan)
