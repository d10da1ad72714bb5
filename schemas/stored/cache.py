"""Recent answers in memory. Workers and gateways use the same class."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable

from .answer import Answer

_OVERHEAD_BYTES = 1000
_LARGE_BYTES = 2**19
# Long enough to answer a request that is read or sent again after a crash.
MIN_STAY_S = 600


def held_until(*, at: float, until: float) -> float:
    """When a result that was stored `at` then, and may be reused `until` then, can be dropped."""
    return max(until, at + MIN_STAY_S)


class Cached:
    """An answer, with the forms in which it has been sent."""

    __slots__ = ("answer", "forms", "size")

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.forms: dict[Hashable, list[bytes]] = {}
        self.size = len(answer.body) + _OVERHEAD_BYTES


class Cache:
    """Bounded in bytes. The oldest answer goes first, since it is the next to expire."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, Cached] = OrderedDict()
        self.get = self._entries.get
        self.size = 0
        self.large_answers = 0

    def put(self, answer: Answer) -> Cached:
        self.remove(answer.key)
        entry = self._entries[answer.key] = Cached(answer)
        self.large_answers += len(answer.body) > _LARGE_BYTES
        self._grow(entry.size)
        return entry

    def remove(self, key: str) -> None:
        if old := self._entries.pop(key, None):
            self.size -= old.size
            self.large_answers -= len(old.answer.body) > _LARGE_BYTES

    def remember(self, entry: Cached, name: Hashable, records: list[bytes]) -> None:
        if self.get(entry.answer.key) is entry:
            entry.forms[name] = records
            size = sum(map(len, records))
            entry.size += size
            self._grow(size)

    def _grow(self, size: int) -> None:
        self.size += size
        while self.size > self._max_bytes:
            self.remove(next(iter(self._entries)))

    def expire(self, now: float) -> None:
        while self._entries:
            oldest = next(iter(self._entries.values())).answer
            if now < held_until(at=oldest.at, until=oldest.until):
                break
            self.remove(oldest.key)

    def drop(self, unwanted: Callable[[Answer], bool]) -> None:
        for key in [key for key, entry in self._entries.items() if unwanted(entry.answer)]:
            self.remove(key)
