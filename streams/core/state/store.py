"""Finished work at hand: recent answers in memory, and long-lived ones in an index behind it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Protocol

from ....schemas.events.landmarks import Landmark
from ....schemas.stored.answer import Answer
from ....schemas.stored.cache import Cache, Cached
from ....schemas.stored.control import Purge
from ....schemas.stored.results import Mark

_LARGE_BYTES = 2**16


class IndexLost(Exception):
    """The index was damaged. Every partition is cold until it has been loaded again."""


class Index(Protocol):
    """A worker's copy of `results.kept`."""

    generation: int  # Goes up whenever damage empties it.
    changed: bool  # Set by `put`.

    def get(self, key: str) -> Answer | Mark | None:
        """Raises IndexLost, since wrongly finding nothing could repeat a call."""
        ...

    def put(self, result: Answer | Mark, value: bytes) -> None: ...

    def purge(self, purge: Purge) -> None: ...

    def forget(self, partition: int) -> Iterator[None]:
        """Delete what came from one partition, a step for each item."""
        ...

    def positions(self) -> dict[int, Landmark]:
        """By partition, the last record of the topic that is known to be in the index."""
        ...

    def advance(self, positions: Mapping[int, Landmark], generation: int) -> None:
        """Does nothing if the index has been emptied since that generation."""


class Store:
    """`value` is always a result's bytes, as they are on its topic."""

    def __init__(self, cache: Cache, index: Index) -> None:
        self.cache, self.index = cache, index

    def find_answer(self, key: str, *, kept: bool) -> Cached | None:
        """With `kept`, the index is asked too, which may raise IndexLost."""
        entry = self.cache.get(key)
        if entry is None and kept and isinstance(answer := self.index.get(key), Answer):
            # Those who ask for a large answer together must share one copy of it.
            return self.cache.put(answer) if len(answer.body) > _LARGE_BYTES else Cached(answer)
        return entry

    def find_mark(self, key: str) -> Mark | None:
        """Raises IndexLost."""
        return mark if isinstance(mark := self.index.get(key), Mark) else None

    def may_be_on_disk(self, key: str) -> bool:
        try:
            return self.index.get(key) is not None
        except IndexLost:
            return True

    def add_answer(self, answer: Answer, value: bytes, *, kept: bool) -> None:
        cached = self.cache.get(answer.key)
        if cached and _is_later(cached.answer, than=answer):
            return  # A former owner's, come late.
        if kept:
            self.index.put(answer, value)
        # A corpus of vectors would only flush the cache.
        if not kept or cached or answer.form != "vector":
            self.cache.put(answer)

    def add_mark(self, mark: Mark, value: bytes) -> None:
        self.index.put(mark, value)

    def is_outranked(self, mark: Mark) -> bool:
        """Whether a former owner wrote this mark after its successor had written a later one."""
        try:
            current = self.find_mark(mark.key) if mark.rank >= 0 else None
        except IndexLost:
            return False
        return current is not None and mark.at < current.until and mark.rank < current.rank

    def purge(self, purge: Purge) -> None:
        self.cache.drop(purge.covers)
        self.index.purge(purge)


def _is_later(answer: Answer, *, than: Answer) -> bool:
    return answer.at > than.at and answer.joinable_before > than.joinable_before
