"""The calls that wait for one quota: tenants in turn, and each one's by priority, then age."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Generic

from ..batching.batches import BatchLimits
from ..call import C, Call, Half, Place

# So many empty places beyond the number of calls are left before they are swept out.
_SPARE_PLACES = 1000

# What calls must have in common to go out together: a batch key, or half of a refused batch.
_LineKey = bytes | Half


class FairQueue(Generic[C]):
    def __init__(self, on_unwanted: Callable[[C], None], max_priorities: Mapping[str, int]) -> None:
        """`max_priorities` has only the tenants for which the operator has set one."""
        self.size = 0
        self._on_unwanted = on_unwanted
        self._max_priorities = max_priorities
        # By tenant, then priority.
        self._lines: dict[str, dict[int, dict[_LineKey, deque[Place[C]]]]] = {}
        self._last_turn: defaultdict[str, int] = defaultdict(int)
        self._turns = count(1)
        self._left_since_sweep = 0

    def add(self, call: C, *, first: bool = False) -> None:
        """A call that is here already keeps its place, unless its priority has changed."""
        scheduling = call.scheduling
        if scheduling.place:
            if scheduling.place.queue is self and scheduling.place.priority == call.priority:
                return
            withdraw(call)
        priorities = self._lines.setdefault(call.plan.lane.tenant, {})
        lines = priorities.setdefault(call.priority, {})
        line = lines.setdefault(scheduling.half or call.plan.batch_key, deque())
        scheduling.place = place = Place(queue=self, priority=call.priority, call=call)
        if first:
            line.appendleft(place)
        else:
            line.append(place)
        self.size += 1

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
        place.call = None
        self.size -= 1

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
        self, limits: BatchLimits, *, must_wait: Callable[[str], bool] | None = None
    ) -> list[C]:
        """The next call, with as many as can go out with it. Empty if none may go.

        Tenants that `must_wait` are passed over.
        """
        taken: list[C] = []
        while self.size and not taken:
            turn = self._next_turn(must_wait)
            if turn is None:
                break
            priority, tenant = turn
            priorities = self._lines[tenant]
            lines = priorities[priority]
            key = next(iter(lines))
            line = lines.pop(key)
            taken, unwanted = self._take_from(line, limits)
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
        return taken

    def _next_turn(self, must_wait: Callable[[str], bool] | None) -> tuple[int, str] | None:
        """The priority and the tenant to serve next."""
        top_priorities = {tenant: max(priorities) for tenant, priorities in self._lines.items()}
        while top_priorities:
            tenant = min(self._foremost(top_priorities), key=self._last_turn.__getitem__)
            if not (must_wait and must_wait(tenant)):
                return top_priorities[tenant], tenant
            del top_priorities[tenant]
        return None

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

    def _take_from(self, line: deque[Place[C]], limits: BatchLimits) -> tuple[list[C], list[C]]:
        """The calls for one attempt, and the unwanted ones that stood among them."""
        taken: list[C] = []
        unwanted: list[C] = []
        tokens = size = 0
        while line:
            place = line[0]
            call = place.call
            if call is not None:
                if call.wanted:
                    tokens += call.plan.tokens
                    size += len(call.plan.input_json) + 1
                    fits = (
                        len(taken) < limits.inputs
                        and tokens <= limits.tokens
                        and size <= limits.bytes
                    )
                    if taken and not (call.plan.batch_key and fits):
                        break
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
