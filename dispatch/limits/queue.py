"""The calls that wait for one quota: tenants in turn, and each one's by priority, then age."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Generic

from ..batching.sizes import BatchLimits
from ..call import C, Call, Half, Place

# So many empty places beyond the number of calls are left before they are swept out.
_SPARE_PLACES = 1000

# What calls must have in common to go out together: a batch key, or half of a refused batch,
# and whether they are movable.
_LineKey = tuple[bytes | Half, bool]
# For the first input of a line, and the line's length: its batch's limits, or None to wait.
Sizing = Callable[[C, int], BatchLimits | None]


class FairQueue(Generic[C]):
    def __init__(self, on_unwanted: Callable[[C], None], max_priorities: Mapping[str, int]) -> None:
        """`max_priorities` has only the tenants for which the operator has set one."""
        self.size = 0
        self.movable = 0  # How many of them any member of the pool may take.
        self.by_tenant = Counter[str]()
        self._on_unwanted = on_unwanted
        self._max_priorities = max_priorities
        # By tenant, then priority.
        self._lines: dict[str, dict[int, dict[_LineKey, deque[Place[C]]]]] = {}
        self._last_turn: defaultdict[str, int] = defaultdict(int)
        self._turns = count(1)
        self._left_since_sweep = 0

    @property
    def tenants(self) -> list[str]:
        """Those that have calls waiting."""
        return [tenant for tenant in self._lines if self.by_tenant[tenant]]

    def add(self, call: C, *, first: bool = False, movable: bool = False) -> None:
        """A call that is here already keeps its place, unless its priority has changed."""
        scheduling = call.scheduling
        if scheduling.place:
            if scheduling.place.queue is self and scheduling.place.priority == call.priority:
                return
            withdraw(call)
        priorities = self._lines.setdefault(call.plan.lane.tenant, {})
        lines = priorities.setdefault(call.priority, {})
        line = lines.setdefault((scheduling.half or call.plan.batch_key, movable), deque())
        scheduling.place = place = Place(
            queue=self, priority=call.priority, movable=movable, call=call
        )
        if first:
            line.appendleft(place)
        else:
            line.append(place)
        self.size += 1
        self.movable += movable
        self.by_tenant[call.plan.lane.tenant] += 1

    def leave(self, place: Place[C]) -> None:
        """Empty a place in this queue. `withdraw` finds a call's place and does this."""
        self._vacate(place)
        self._left_since_sweep += 1
        # A queue that is paused for hours must not grow.
        if self._left_since_sweep > self.size + _SPARE_PLACES:
            self._left_since_sweep = 0
            for priorities in self._lines.values():
                for lines in priorities.values():
                    for key, line in lines.items():
                        lines[key] = deque(each for each in line if each.call is not None)

    def _vacate(self, place: Place[C]) -> None:
        assert place.call is not None
        place.call.scheduling.place = None
        self.size -= 1
        self.movable -= place.movable
        self.by_tenant[place.call.plan.lane.tenant] -= 1
        place.call = None

    def ahead_of(self, call: C) -> int:
        """About how many would go before this call, if it joined the queue now."""
        priorities = self._lines.get(call.plan.lane.tenant, {})
        lines = (lines for priority, lines in priorities.items() if priority >= call.priority)
        own = sum(len(line) for each in lines for line in each.values())
        return min(self.size, (own + 1) * len(self._lines) - 1) if self.size else 0

    def __iter__(self) -> Iterator[C]:
        """The calls that wait now. The queue may be changed along the way."""
        places = [
            place
            for priorities in self._lines.values()
            for lines in priorities.values()
            for line in lines.values()
            for place in line
        ]
        return (place.call for place in places if place.call is not None)

    def take(
        self,
        sizing: Sizing[C],
        *,
        must_wait: Callable[[str], bool] | None = None,
        movable_only: bool = False,
    ) -> list[C]:
        """The next call, with as many as can go out with it. Empty if none may go.

        Tenants that `must_wait` are passed over, as are those whose next batch is not ready.
        """
        taken: list[C] | None = []
        unready: set[str] = set()
        while self.size and not taken:
            turn = self._next_turn(must_wait, movable_only, unready)
            if turn is None:
                break
            priority, tenant = turn
            priorities = self._lines[tenant]
            lines = priorities[priority]
            key = next((key for key in lines if key[1]) if movable_only else iter(lines))
            line = lines.pop(key)
            taken, unwanted = self._take_from(line, sizing)
            if line:
                lines[key] = line  # At the back, so that lines take turns too.
            if not lines:
                del priorities[priority]
            if not priorities:
                del self._lines[tenant]
            if taken:
                self._last_turn[tenant] = next(self._turns)
            for call in unwanted:
                self._on_unwanted(call)
            if taken is None:
                unready.add(tenant)
        return taken or []

    def _next_turn(
        self, must_wait: Callable[[str], bool] | None, movable_only: bool, unready: set[str]
    ) -> tuple[int, str] | None:
        """The priority and the tenant to serve next."""
        if len(self._lines) == 1 and not (must_wait or movable_only or unready):  # No choice.
            ((tenant, priorities),) = self._lines.items()
            return max(priorities), tenant
        top_priorities = self._top_movable() if movable_only else self._top()
        while top_priorities:
            tenant = min(self._foremost(top_priorities), key=self._last_turn.__getitem__)
            if tenant not in unready and not (must_wait and must_wait(tenant)):
                return top_priorities[tenant], tenant
            del top_priorities[tenant]
        return None

    def _top(self) -> dict[str, int]:
        return {tenant: max(priorities) for tenant, priorities in self._lines.items()}

    def _top_movable(self) -> dict[str, int]:
        return {
            tenant: priority
            for tenant, priorities in self._lines.items()
            for priority in sorted(priorities)
            if any(movable for _, movable in priorities[priority])
        }

    def _foremost(self, top_priorities: dict[str, int]) -> Iterable[str]:
        """The tenants that nobody goes ahead of, given the highest priority that each has waiting.

        Anyone can ask for a high priority, so between tenants it counts only by the operator's
        word: for a tenant that has been given a maximum, or above another tenant's maximum.
        """
        maxima = self._max_priorities
        if not maxima:
            return top_priorities
        highest = max(top_priorities.values())
        granted = max(
            (top for tenant, top in top_priorities.items() if tenant in maxima), default=0
        )
        return [
            tenant
            for tenant, top in top_priorities.items()
            if top == highest or (top >= granted and maxima.get(tenant, highest) >= highest)
        ]

    def _take_from(
        self, line: deque[Place[C]], sizing: Sizing[C]
    ) -> tuple[list[C] | None, list[C]]:
        """The calls for one attempt, or None if they wait, and the unwanted ones among them."""
        taken: list[C] = []
        unwanted: list[C] = []
        limits: BatchLimits | None = None
        tokens = size = 0
        while line:
            place = line[0]
            call = place.call
            if call is not None:
                if call.wanted:
                    tokens += call.plan.tokens
                    size += len(call.plan.input_json) + 1
                    if taken:
                        if not (limits and limits.hold(len(taken) + 1, tokens, size)):
                            break
                    elif call.plan.batch_key:
                        limits = sizing(call, min(len(line), self.size))
                        if limits is None:
                            return None, unwanted
                    taken.append(call)
                else:
                    unwanted.append(call)
                self._vacate(place)
            line.popleft()
        return taken, unwanted


def withdraw(call: Call) -> bool:
    """Take a call out of its queue. False if it is in none."""
    place = call.scheduling.place
    if place is None:
        return False
    place.queue.leave(place)
    return True
