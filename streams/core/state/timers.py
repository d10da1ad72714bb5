"""One heap for every deadline, window and wait on a partition."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Any, Protocol, TypeVar


class Timed(Protocol):
    @property
    def done(self) -> bool:
        """Once it is, its timers no longer fire."""
        ...

    @property
    def offset(self) -> int:
        """Of the record that is to blame if one of its timers raises."""
        ...


T = TypeVar("T", bound=Timed)


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Callable[[Any, float], None], Timed]] = []
        self._order = count()
        self._tidy_at = 1000

    def add(self, when: float, action: Callable[[T, float], None], subject: T) -> None:
        heappush(self._heap, (when, next(self._order), action, subject))
        # Most work ends long before its deadline, and must not be held in memory until then.
        if len(self._heap) > self._tidy_at:
            self.tidy()

    def tidy(self) -> None:
        self._heap[:] = [entry for entry in self._heap if not entry[3].done]
        heapify(self._heap)
        self._tidy_at = 2 * len(self._heap) + 100

    @property
    def next_at(self) -> float:
        return self._heap[0][0] if self._heap else inf

    def due(self, now: float) -> Iterator[tuple[Callable[[Any, float], None], Timed]]:
        while self._heap and self._heap[0][0] <= now:
            _, _, action, subject = heappop(self._heap)
            if not subject.done:
                yield action, subject
