"""Finished work at hand: recent answers in memory, and long-lived ones in an index behind it."""

from __future__ import annotations

from typing import Protocol

from ....schemas.stored.answer import Answer
from ....schemas.stored.cache import Cache, Cached
from ....schemas.stored.control import Purge

_LARGE_BYTES = 2**16


class IndexLost(Exception):
    """The index was damaged. Every partition is cold until it has been loaded again."""


class Index(Protocol):
    def get(self, key: str) -> Answer | None:
        """Raises IndexLost, since not finding an answer could repeat a call."""
        ...

    def put(self, answer: Answer, value: bytes) -> None: ...

    def purge(self, purge: Purge) -> None: ...


class Answers:
    def __init__(self, cache: Cache, index: Index) -> None:
        self.cache = cache
        self._index = index

    def find(self, key: str, kept: bool) -> Cached | None:
        entry = self.cache.get(key)
        if entry is None and kept and (answer := self._index.get(key)):
            # Those who ask for a large answer together must share one copy of it.
            return self.cache.put(answer) if len(answer.body) > _LARGE_BYTES else Cached(answer)
        return entry

    def may_be_on_disk(self, key: str) -> bool:
        try:
            return self._index.get(key) is not None
        except IndexLost:
            return True

    def add(self, answer: Answer, value: bytes, kept: bool) -> None:
        """`value` is the answer as it is stored on `results`."""
        current = self.cache.get(answer.key)
        if current and current.answer.at > answer.at and current.answer.through > answer.through:
            return  # A former owner's, come late.
        if kept:
            self._index.put(answer, value)
        if not kept or current or answer.form not in ("vector", "mark"):
            self.cache.put(answer)

    def purge(self, purge: Purge) -> None:
        self.cache.drop(purge.covers)
        self._index.purge(purge)
