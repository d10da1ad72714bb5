"""Finished work at hand: recent answers in memory, and long-lived ones in an index behind it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from ....schemas.events.landmarks import Landmark
from ....schemas.stored.answer import Answer
from ....schemas.stored.blocks import Block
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

    def get_mark(self, key: str) -> Mark | None:
        """Raises IndexLost."""
        ...

    def get_many(self, keys: Sequence[str]) -> dict[str, Answer | Mark]:
        """Those that it has. Raises IndexLost."""
        ...

    def put(self, result: Answer | Mark, value: bytes) -> None: ...

    def put_block(self, block: Block) -> None: ...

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
            # Those who ask for a large answer together must share one copy of it, and a vector
            # that is asked for on its own is likely to be a query that comes again.
            is_worth_holding = len(answer.body) > _LARGE_BYTES or answer.form == "vector"
            return self.cache.put(answer) if is_worth_holding else Cached(answer)
        return entry

    def find_answers(self, keys: Sequence[str], *, kept: bool) -> dict[str, Answer]:
        """`find_answer` for many keys. It leaves the cache as it is."""
        found = {key: entry.answer for key in keys if (entry := self.cache.get(key))}
        rest = self.index.get_many([key for key in keys if key not in found]) if kept else {}
        return found | {key: each for key, each in rest.items() if isinstance(each, Answer)}

    def find_mark(self, key: str) -> Mark | None:
        """Raises IndexLost."""
        return self.index.get_mark(key)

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

    def add_block(self, block: Block, *, kept: bool) -> None:
        if not kept:
            for answer in block.answers():
                self.add_answer(answer, b"", kept=False)
            return
        self.index.put_block(block)
        for key in block.fingerprints:
            if (cached := self.cache.get(key)) and not _is_later(cached.answer, than=block.common):
                self.cache.remove(key)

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
