"""Carrying finished work to the partitions that its keys now belong to."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from math import gcd, inf
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import replace

from ...schemas.events.topics import partition_of
from ...schemas.stored.answer import Answer
from ...schemas.stored.blocks import Block
from ...schemas.stored.cache import MIN_STAY_S
from ...schemas.stored.results import Mark, Result, write_result
from ...streams.core.recovery.logs import result_in
from ...streams.runtime.index import SqliteIndex
from ...transport.scanning import records_of
from .copying import Copier, Origin, Side

_KEYS_AT_ONCE = 500


class Results:
    def __init__(self, old: Side, new: Side, counts: Counter[str]) -> None:
        self._old, self._new, self._counts = old, new, counts
        self._old_count, self._count = old.policy.partitions, new.connection.settings.partitions

    async def carry_kept(self, *, awaited: Collection[str], index: Path, cluster_id: str) -> None:
        """`awaited` are the flights that are carried unfinished, and will look for an answer."""
        old = self._old
        copier = await Copier.open(self._new, self._new.connection.topics.kept)
        await self._carry_from_index(copier, index, cluster_id)
        async for record in old.everything(old.connection.topics.kept):
            origin = Origin("kept", record.partition, record.offset)
            result = result_in(record)
            is_awaited = isinstance(result, Answer) and result.flight in awaited
            if is_awaited or self._is_of_use(result):
                await self._copy(copier, origin, result, timestamp_ms=record.timestamp)

    async def _carry_from_index(self, copier: Copier, folder: Path, cluster_id: str) -> None:
        """Past its disk budget, the embedded broker drops vectors that the index still serves."""
        reader, topic = self._old.reader, self._old.connection.topics.kept
        starts = await reader.beginnings(topic, range(self._old_count))
        if not (cut := {n: start for n, start in starts.items() if start}) or not folder.exists():
            return
        firsts = await reader.records_at(topic, cut)
        # A little overlap does no harm, and an answer is stored just after its own time.
        lacks_before = {n: firsts[n].timestamp / 1000 + 1 if n in firsts else inf for n in cut}
        with closing(SqliteIndex(folder, f"{cluster_id} {topic}", max_bytes=2**62)) as index:
            keys = enumerate(index.all_keys())
            while some := list(islice(keys, _KEYS_AT_ONCE)):
                found = index.get_many([key for _, key in some])
                for number, key in some:
                    answer = found.get(key)
                    is_lacking = answer and answer.at < lacks_before.get(answer.partition, 0)
                    if answer and is_lacking and self._is_of_use(answer):
                        await self._copy(copier, Origin("index", 0, number), answer)

    async def carry_recent(self, awaited: Collection[Answer]) -> None:
        """A worker loads only the last of these, so each run writes them anew, the awaited last."""
        reader, topic = self._old.reader, self._old.connection.topics.results
        copier = Copier(self._new.outbox, self._new.connection.topics.results)
        async for record in records_of(reader, topic, since=time.time() - MIN_STAY_S):
            if self._is_of_use(result := result_in(record)):
                await self._copy(copier, Origin("recent", record.partition, record.offset), result)
        for number, answer in enumerate(awaited):
            for partition, key, moved in self._rehomed(answer):
                origin = Origin("awaited", 0, number)
                await copier.copy(origin, partition=partition, key=key, value=write_result(moved))

    def _is_of_use(self, result: Result) -> bool:
        if isinstance(result, Mark):
            return result.until > time.time()
        answer = result.common if isinstance(result, Block) else result
        is_live = isinstance(answer, Answer) and answer.until > time.time()
        return is_live and not self._old.cluster.purged(cast(Answer, answer))

    async def _copy(
        self, copier: Copier, origin: Origin, result: Result, timestamp_ms: int | None = None
    ) -> None:
        if isinstance(result, Block):
            self._counts["vectors"] += len(result.tokens)
        elif isinstance(result, Answer):
            self._counts["vectors" if result.form == "vector" else "answers"] += 1
        else:
            self._counts["marks"] += 1
        for partition, key, moved in self._rehomed(result):
            value = write_result(moved)
            await copier.copy(
                origin, partition=partition, key=key, value=value, timestamp_ms=timestamp_ms
            )

    def _rehomed(self, result: Result) -> Iterator[tuple[int, bytes, Result]]:
        """Each new partition that needs it, with its record's key and its form there."""
        if isinstance(result, Answer):
            stays = self._count == self._old_count
            home = result.partition if stays else partition_of(result.key, self._count)
            yield home, result.flight.encode(), _at(result, home)
        elif isinstance(result, Block):
            by_home: defaultdict[int, list[Answer]] = defaultdict(list)
            for answer in result.answers():
                by_home[partition_of(answer.key, self._count)].append(answer)
            for home, answers in by_home.items():
                # An index knows a block by its name.
                common = replace(_at(result.common, home), flight=f"{result.common.flight}-{home}")
                block = Block.of(common, keys=[each.key for each in answers], answers=answers)
                yield home, common.flight.encode(), block
        elif isinstance(result, Mark):
            for home in self._homes_of(result):
                yield home, result.key.encode(), replace(result, partition=home)

    def _homes_of(self, mark: Mark) -> range:
        """A mark lives with its entity. Most do not name it, and go wherever it may now be."""
        if _is_keyed_by_entity(mark):
            home = partition_of(mark.key, self._count)
            return range(home, home + 1)
        step = gcd(self._old_count, self._count)
        return range(mark.partition % step, self._count, step)


def _at(answer: Answer, partition: int) -> Answer:
    """Its offsets would name other requests in the new topic, and let them have it as their own."""
    return replace(answer, partition=partition, first=-1, joinable_before=0)


def _is_keyed_by_entity(mark: Mark) -> bool:
    """Whether it is an `Asked`. Marks do not say their kind, so their fields must."""
    match msgspec.json.decode(mark.body or b"[]"):
        case [] | [_, _, bool()] | [[list(), *_], *_]:  # Release 0.1's, a `Receipt`, a `Latest`.
            return False
        case _:
            return True
