"""The calls that wait for one quota: tenants in turn, and each one's by priority, then age."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Generic, TypeVar

from ..batching.batches import BatchLimits
from ..call import Call

C = TypeVar("C", bound=Call)


class FairQueue(Generic[C]):
    def __init__(self, on_unwanted: Callable[[C], None], max_priorities: Mapping[str, int]) -> None:
        """`max_priorities` has only the tenants for which the operator has set one."""
        self._on_unwanted, self._max_priorities = on_unwanted, max_priorities
        # By tenant, priority, and what calls must have in common to go out together.
        self._lines: dict[str, dict[int, dict[object, deque[list[C]]]]] = {}
        self._last_turn: defaultdict[str, int] = defaultdict(int)
        self._turns = count(1)
        self.size = 0
        self._stale = 0

    def add(self, call: C, first: bool = False) -> None:
        """A call that is here already keeps its place, unless its priority has changed."""
        if call.place:
            if call.place[0] is self and call.place[2] == call.priority:
                return
            withdraw(call)
        priorities = self._lines.setdefault(call.plan.lane.tenant, {})
        lines = priorities.setdefault(call.priority, {})
        line = lines.setdefault(call.group or call.plan.batch_key, deque())
        # The entry is a cell, so that a call can leave without a search.
        call.place = self, (cell := [call]), call.priority
        (line.appendleft if first else line.append)(cell)
        self.size += 1

    def leave(self, cell: list[C]) -> None:
        cell.pop().place = None
        self.size -= 1
        self._stale += 1
        if self._stale > self.size + 1000:  # A queue that is paused for hours must not grow.
            self._stale = 0
            for priorities in self._lines.values():
                for lines in priorities.values():
                    for name, line in lines.items():
                        lines[name] = deque(filter(None, line))

    def __iter__(self) -> Iterator[C]:
        """The calls that wait now. The queue may be changed along the way."""
        lines = [
            line
            for priorities in self._lines.values()
            for lines in priorities.values()
            for line in lines.values()
        ]
        return (cell[0] for cell in [cell for line in lines for cell in line] if cell)

    def take(self, room: BatchLimits, must_wait: Callable[[str], bool] | None = None) -> list[C]:
        """The next call, with as many as can go out with it. Empty if none may go.

        Tenants that `must_wait` are passed over.
        """
        taken: list[C] = []
        while self.size and not taken and (turn := self._next_turn(must_wait)):
            priority, tenant = turn
            priorities = self._lines[tenant]
            lines = priorities[priority]
            line = lines.pop(name := next(iter(lines)))
            unwanted = self._fill(taken, line, room)
            if line:
                lines[name] = line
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
        tops = {tenant: max(priorities) for tenant, priorities in self._lines.items()}
        while tops:
            tenant = min(self._foremost(tops), key=self._last_turn.__getitem__)
            if not (must_wait and must_wait(tenant)):
                return tops[tenant], tenant
            del tops[tenant]
        return None

    def _foremost(self, tops: dict[str, int]) -> Iterable[str]:
        """The tenants that nobody goes ahead of, given the highest priority that each has waiting.

        Anyone can ask for a high priority, so between tenants it counts only by the operator's
        word: for a tenant that has been given a maximum, or above another tenant's maximum.
        """
        if not (maxima := self._max_priorities):
            return tops
        highest = max(tops.values())
        granted = max((top for tenant, top in tops.items() if tenant in maxima), default=0)
        return [
            tenant
            for tenant, top in tops.items()
            if top == highest or (top >= granted and maxima.get(tenant, highest) >= highest)
        ]

    def _fill(self, taken: list[C], line: deque[list[C]], room: BatchLimits) -> list[C]:
        unwanted: list[C] = []
        tokens = size = 0
        while line:
            if cell := line[0]:
                call = cell[0]
                if call.wanted:
                    tokens += call.plan.tokens
                    size += len(call.plan.input_json) + 1
                    fits = len(taken) < room.inputs and tokens <= room.tokens and size <= room.bytes
                    if taken and not (call.plan.batch_key and fits):
                        break
                (taken if call.wanted else unwanted).append(call)
                cell.pop().place = None
                self.size -= 1
            line.popleft()
        return unwanted


def withdraw(call: Call) -> bool:
    """Take a call out of the queue that it is in, if any."""
    if call.place is None:
        return False
    queue, cell, _ = call.place
    queue.leave(cell)
    return True
