"""One write for a prefix: holding the calls that share it while the first is on its way."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic

from ...schemas.settings.prices import Usage
from ...schemas.stored.control import Report
from ...schemas.stored.discounts import JOINING, Visit, VisitStep
from ..call import C, Deal
from ..limits.quota import Quota
from .board import Board
from .prefix import MIN_BYTES, Point, Prefixes
from .surroundings import Surroundings
from .tactics import Order, Tactics, kind_of

# The longest hold. A caller with a deadline further off than `_PATIENT_S` is not watching a clock.
_SHORT_HOLD_S, _LONG_HOLD_S, _PATIENT_S = 3, 120, 900
# Calls that go one after another stop waiting once the server has shown no progress for this long,
# and for several times as long as a call takes.
_STALLED_S = 15
# A call is not held at all unless it could then still take this long, and several times as long as
# it is expected to.
_RESERVE_S, _RESERVE_TIMES = 20, 4
# Where bursts are usual, a new prefix waits this long for a second request, to see where to mark.
_GATHER_S = 0.05
_FRUITLESS_GATHERS = 8
# Each further slot reads the prefix once more, which so many requests repay.
_REQUESTS_PER_SLOT = 12
# A prefix with more requests than so many slots would need is soon in every slot anyway.
_MAX_SLOTS = 16
# Providers take four markers, of which one may be their own.
_MAX_MARKS = 3
_VISITS_PER_REPORT = 500
# Where a call waits, briefly, for its place in line or for a second request.
_UNSETTLED = ""


@dataclass(slots=True, eq=False, kw_only=True)
class _Stay(Generic[C]):
    """A call, from when it arrives until its prompt has been read or it is given up."""

    id: str
    call: C
    deal: Deal
    quota: Quota
    prefixes: Prefixes
    may_mark: bool
    priority: int  # That of the others in its lines.
    since: float
    free_since: float  # Before then, it would have waited for its quota anyway.
    in_line: bool = False  # Everyone knows its place.
    follows: bool = False  # It shares a prefix that was cold.
    has_waited: bool = False  # For another call.
    held_at: str | None = None  # The prefix in whose line it waits, or `_UNSETTLED`.
    gathers_until: float = 0
    timer: asyncio.TimerHandle | None = None
    warms: list[str] = field(default_factory=list[str])  # The keys that its attempt caches.
    left: bool = False
    kind: str = ""
    trial: tuple[Order, int] | None = None  # It should find so many bytes cached, by this order.


@dataclass(slots=True)
class _Choice:
    points: list[Point]  # Those that it shares, and that its attempt would cache.
    kind: str = ""
    order: Order = "off"
    marks: bool = False


class Holding(Generic[C]):
    def __init__(
        self,
        around: Surroundings[C],
        tactics: Tactics,
        *,
        release: Callable[[C, bool], None],
        on_news: Callable[[], None],
    ) -> None:
        """`release` takes a call, and whether it has waited and so should go first."""
        self._around, self._tactics = around, tactics
        self._worker, self._cluster, self._clock = around.worker, around.cluster, around.clock
        self._release, self._on_news = release, on_news
        self._loop = asyncio.get_running_loop()
        self._board = Board()
        self._ids = (f"{around.worker}-{number}" for number in count(1))
        self._stays: dict[C, _Stay[C]] = {}
        self._unechoed: dict[str, _Stay[C]] = {}
        self._held: dict[str, dict[_Stay[C], None]] = {}  # By `held_at`.
        self._untold = deque[Visit](maxlen=20 * _VISITS_PER_REPORT)
        self._moved: set[str] = set()  # Those held there must be considered again.
        # By tenant, route and model: how many more new prefixes may wait for a second request.
        self._gathers: dict[tuple[str, ...], int] = {}
        self._progress_at: dict[str, float] = {}  # By route.
        self._others: set[str] = set()

    def close(self) -> None:
        for stay in self._stays.values():
            self._unhold(stay)

    # Calls

    def enter(
        self, call: C, deal: Deal, prefixes: Prefixes, *, may_mark: bool, is_new: bool
    ) -> None:
        """Hold the call, or release it before this returns. `is_new`: it is not a retry."""
        now = self._clock()
        stay = self._stays[call] = _Stay(
            id=next(self._ids),
            call=call,
            deal=deal,
            quota=self._around.quota(call.step),
            prefixes=prefixes,
            may_mark=may_mark and not prefixes.is_marked,
            priority=call.priority,
            since=now,
            free_since=now,
        )
        if self._gathers.get(call.plan.lane[:3]):
            stay.gathers_until = now + _GATHER_S
        keys = prefixes.keys
        if is_new:
            self._board.see(keys, now)
        self._tell(stay, "waits" if is_new else "returns", keys)
        self._consider(stay)

    def is_held(self, call: C) -> bool:
        stay = self._stays.get(call)
        return stay is not None and stay.held_at is not None

    def look_again(self, call: C) -> None:
        """Its deadline or its priority has changed."""
        if self.is_held(call):
            self._consider(self._stays[call])

    def on_work(self, call: C) -> None:
        """The provider has read its prompt, so the others can have it from the cache."""
        if stay := self._stays.get(call):
            self._leave(stay, stay.warms)

    def on_answer(self, call: C, usage: Usage | None) -> None:
        if (stay := self._stays.get(call)) is None:
            return
        if usage and usage.tokens_in:
            self._learn(stay, usage)
        self._leave(stay, stay.warms)

    def forget(self, call: C) -> None:
        """If it has not been answered, the next in line takes its place."""
        if stay := self._stays.pop(call, None):
            self._unhold(stay)
            self._leave(stay, [])

    def _leave(self, stay: _Stay[C], warmed: list[str]) -> None:
        if not stay.left:
            stay.left = True
            self._progress_at[stay.quota.step.route] = self._clock()
            self._tell(stay, "left", warmed)
            # At once, so that the next with this prefix is in the queue before a slot is given out.
            self._consider_moved()

    def _learn(self, stay: _Stay[C], usage: Usage) -> None:
        tactics, quota, now = self._tactics, stay.quota, self._clock()
        if stay.deal.marks:
            tactics.judge_marks(quota, stay.kind, usage, now)
        elif usage.written and stay.may_mark and not tactics.get(quota, "markers", now):
            tactics.set(quota, "markers", "needed", now)  # Only such providers charge for writes.
        if stay.trial:
            order, size = stay.trial
            hit = usage.cached >= 0.4 * usage.tokens_in * size / stay.prefixes.size
            tactics.judge_order(quota, stay.kind, order, hit=hit, now=now)

    # Deciding

    def _consider_moved(self) -> None:
        while self._moved:
            for stay in list(self._held.get(self._moved.pop(), ())):
                if stay.held_at is not None:  # Releasing one may have released others.
                    self._consider(stay)

    def _consider(self, stay: _Stay[C]) -> None:
        now = self._clock()
        choice = self._choose(stay, now)
        held_at, wait_until = self._obstacle(stay, choice, now)
        if (
            wait_until <= now
            or (wait_until := min(wait_until, self._latest(stay, choice, now))) <= now
        ):
            return self._send(stay, choice, now)
        if held_at != stay.held_at:
            self._unhold(stay)
            stay.held_at = held_at
            self._held.setdefault(held_at, {})[stay] = None
        if not stay.in_line:
            self._on_news()
        when = self._loop.time() + wait_until - now + 0.001
        if stay.timer is None or when < stay.timer.when() - 0.01:
            if stay.timer:
                stay.timer.cancel()
            stay.timer = self._loop.call_at(when, self._on_timer, stay)

    def _on_timer(self, stay: _Stay[C]) -> None:
        stay.timer = None
        self._consider(stay)

    def _marks(self, stay: _Stay[C], now: float) -> bool:
        known = self._tactics.get(stay.quota, "markers", now)
        if not stay.may_mark or known == "refused":
            return False
        return bool(known) or stay.call.plan.target.generation.caches_at_markers(
            stay.quota.step.model
        )

    def _choose(self, stay: _Stay[C], now: float) -> _Choice:
        board, prefixes = self._board, stay.prefixes
        points = self._forks(prefixes.boundaries) if self._marks(stay, now) else []
        marks = bool(points)
        points = points or [each for each in prefixes.cuts if board[each.key].seen > 1]
        if not points:
            return _Choice(points)
        marking = "marked" if marks else "caller's" if prefixes.is_marked else "plain"
        kind = kind_of(points[-1].size, marking)
        order = self._tactics.order(stay.quota, kind, now)
        return _Choice(points, kind=kind, order=order, marks=marks and order != "off")

    def _forks(self, boundaries: list[Point]) -> list[Point]:
        """The last of the places where some request that has agreed so far goes its own way."""
        seen = [self._board[each.key].seen for each in boundaries] + [1]
        forks = [each for n, each in enumerate(boundaries) if seen[n] > max(1, seen[n + 1])]
        return forks[-_MAX_MARKS:]

    def _warm_size(self, choice: _Choice, now: float) -> int:
        leaders = 2 if choice.order == "two" else 1
        sizes = (p.size for p in choice.points if self._board[p.key].times_served(now) >= leaders)
        return max(sizes, default=0)

    def _obstacle(self, stay: _Stay[C], choice: _Choice, now: float) -> tuple[str, float]:
        """Where it must wait, and until when. That is past if it need not."""
        if choice.points and choice.order == "off":
            return _UNSETTLED, 0
        warm_size = 0 if choice.order == "serial" else self._warm_size(choice, now)
        for point in (each for each in choice.points if each.size - warm_size >= MIN_BYTES):
            prefix, stay.follows = self._board[point.key], True
            if len(prefix.line) > stay.in_line:
                self._gathers[stay.call.plan.lane[:3]] = _FRUITLESS_GATHERS
            if not stay.in_line:
                return _UNSETTLED, math.inf
            at_once = 2 - prefix.times_served(now) if choice.order == "two" else 1
            if choice.order == "serial":
                at_once += (prefix.times_served(now) + len(prefix.line)) // _REQUESTS_PER_SLOT
            if at_once <= _MAX_SLOTS and not prefix.is_among_first(stay.id, at_once):
                stay.has_waited = True
                return point.key, math.inf
        # It may be the first of a burst, and then its place in line and its markers matter.
        shared_size = choice.points[-1].size if choice.points else 0
        if not stay.gathers_until or stay.prefixes.cuts[-1].size - shared_size < MIN_BYTES:
            return _UNSETTLED, 0
        if not stay.in_line:
            return _UNSETTLED, math.inf
        inner = stay.prefixes.boundaries[:-1]
        may_fork = inner and inner[-1].size - shared_size >= MIN_BYTES and self._marks(stay, now)
        return _UNSETTLED, stay.gathers_until if may_fork else 0

    def _latest(self, stay: _Stay[C], choice: _Choice, now: float) -> float:
        """When it goes, whatever the others do."""
        call = stay.call
        if call.priority > stay.priority:
            return now
        left_s = min(call.soonest - stay.since, 1e6)
        spare_s = left_s - max(_RESERVE_S, _RESERVE_TIMES * self._around.expected_s(call))
        if not stay.follows:
            return stay.since + min(4 * _GATHER_S, spare_s / 10)
        if choice.order == "serial":
            progress_at = max(stay.since, self._progress_at.get(stay.quota.step.route, 0))
            usual_s = stay.quota.usual_s or _STALLED_S
            return min(
                progress_at + max(_STALLED_S, _RESERVE_TIMES * usual_s), stay.since + spare_s / 2
            )
        if self._around.is_backlogged(call):
            stay.free_since = now
        is_patient = left_s > _PATIENT_S or stay.deal.flex
        hold_s = min(_LONG_HOLD_S if is_patient else _SHORT_HOLD_S, spare_s / 10)
        return min(stay.free_since + hold_s, stay.since + spare_s / 2)

    def _send(self, stay: _Stay[C], choice: _Choice, now: float) -> None:
        self._unhold(stay)
        lane = stay.call.plan.lane[:3]
        if stay.gathers_until and not choice.points and self._gathers.get(lane):
            self._gathers[lane] -= 1
        if not self._gathers.get(lane, 1) or (choice.points and choice.order == "off"):
            self._gathers.pop(lane, None)
        stay.kind = choice.kind
        stay.deal.marks = tuple(each.block for each in choice.points) if choice.marks else ()
        stay.warms = [each.key for each in (choice.points if choice.marks else stay.prefixes.cuts)]
        warm_size = self._warm_size(choice, now)
        if stay.has_waited and warm_size and choice.order != "off":
            stay.trial = choice.order, warm_size
        self._tell(stay, "sent", stay.warms)
        self._release(stay.call, stay.has_waited)

    def _unhold(self, stay: _Stay[C]) -> None:
        if stay.timer:
            stay.timer.cancel()
            stay.timer = None
        if stay.held_at is not None:
            del self._held[stay.held_at][stay]
            if not self._held[stay.held_at]:
                del self._held[stay.held_at]
            stay.held_at = None

    # Other workers

    def _tell(self, stay: _Stay[C], step: VisitStep, keys: list[str]) -> None:
        visit, root = Visit(id=stay.id, step=step, keys=keys), stay.prefixes.cuts[0].key
        joins = step in JOINING
        if self._others:
            self._untold.append(visit)
            if not joins and self._board[root].seen > 1:
                self._on_news()
        if joins and self._others:
            self._unechoed[stay.id] = stay
        else:
            stay.in_line |= joins
            self._apply(visit)
        if step == "left":
            self._unechoed.pop(stay.id, None)

    def _apply(self, visit: Visit) -> set[str]:
        """Returns the places whose calls will soon be considered again."""
        moved = (self._board.apply(visit, self._clock()) | {_UNSETTLED}) & self._held.keys()
        if moved and not self._moved:
            self._loop.call_soon(self._consider_moved)
        self._moved |= moved
        return moved

    def describe(self, report: Report) -> None:
        untold = self._untold
        report.visits = [untold.popleft() for _ in range(min(len(untold), _VISITS_PER_REPORT))]
        if untold:
            self._on_news()

    def hear(self, report: Report) -> None:
        now, before = self._clock(), self._others
        self._others = {each.worker for each in self._cluster.workers(now)} - {self._worker}
        if before - self._others:  # Nobody waits for a worker that has gone.
            for id in self._board.visits_of(before - self._others):
                self._apply(Visit(id=id, step="left", keys=[]))
        for visit in report.visits:
            if report.worker != self._worker:
                self._hear_another(visit, now)
            elif visit.step in JOINING and (stay := self._unechoed.pop(visit.id, None)):
                # Its later steps have been applied already.
                stay.in_line = True
                self._apply(visit._replace(keys=stay.warms or visit.keys))

    def _hear_another(self, visit: Visit, now: float) -> None:
        if visit.step == "waits":
            self._board.see(visit.keys, now)
        for key in self._apply(visit):
            if visit.step == "left":
                self._progress_at[next(iter(self._held[key])).call.step.route] = now
