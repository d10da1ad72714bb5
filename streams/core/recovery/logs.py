"""Kafka as recovery reads it. `transport.Reader` is the real thing, and documents each method."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from ....schemas.events.landmarks import Landmark
from ....schemas.events.records import Record
from ....schemas.settings.environment import SetupError
from ....schemas.stored.answer import Answer
from ....schemas.stored.blocks import Block
from ....schemas.stored.control import Cluster
from ....schemas.stored.results import Mark, Result, read_result
from ..state.context import WorkerContext


class Logs(Protocol):
    async def beginnings(self, topic: str, partitions: Iterable[int]) -> dict[int, int]: ...

    async def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]: ...

    async def offsets_at(self, topic: str, times: Mapping[int, float]) -> dict[int, int]: ...

    def scan(
        self, topic: str, starts: Mapping[int, int], ends: Mapping[int, int], join: bool = True
    ) -> AsyncGenerator[list[Record]]: ...

    async def fetch(
        self, topic: str, partition: int, offsets: Sequence[int]
    ) -> dict[int, Record | None]: ...

    async def records_at(self, topic: str, offsets: Mapping[int, int]) -> dict[int, Record]: ...

    async def surviving(
        self, topic: str, read: Mapping[int, Sequence[Landmark]]
    ) -> dict[int, list[Landmark]]: ...


class Survey(NamedTuple):
    """What is left of a partition of `requests`."""

    surviving: list[Landmark]
    restart_at: int  # Where to read from if no landmark will do.


async def survey_requests(
    logs: Logs, context: WorkerContext, read: Mapping[int, list[Landmark]], now: float
) -> dict[int, Survey]:
    topic, settings = context.topics.requests, context.settings
    surviving = await logs.surviving(topic, read)
    # Reading the whole log again would only tell the callers of old requests that they expired.
    longest_s = max(settings.timeout_s, settings.job_timeout_s)
    restart_at = await logs.offsets_at(topic, dict.fromkeys(read, now - longest_s))
    return {number: Survey(surviving[number], restart_at[number]) for number in read}


def result_in(record: Record) -> Result:
    try:
        return read_result(record.value or b"")
    except msgspec.DecodeError as error:
        raise SetupError(f"A stored answer is in a format from a newer Carpool: {error}") from None


def load_result(context: WorkerContext, cluster: Cluster, record: Record, *, kept: bool) -> Result:
    """Put a record of `results` or `results.kept` in the store, unless it is out of date."""
    result, value, store = result_in(record), record.value or b"", context.store
    if isinstance(result, Answer) and not cluster.purged(result):
        store.add_answer(result, value, kept=kept)
    elif isinstance(result, Block) and not cluster.purged(result.common):
        store.add_block(result, kept=kept)
    elif isinstance(result, Mark) and not store.is_outranked(result):
        store.add_mark(result, value)
    return result
