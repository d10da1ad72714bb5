"""Carrying each pipeline's place in its source topic, which is the user's and is not copied."""

from __future__ import annotations

from contextlib import aclosing
from typing import NamedTuple

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...transport.pipeline_topics import committed_offsets
from .copying import Side


class Position(NamedTuple):
    group: str
    topic: str
    offsets: dict[int, int]


async def positions(old: Side, new: Side, to: Settings, *, same_cluster: bool) -> list[Position]:
    """What to commit on the new side. Raises SetupError if records would be skipped or repeated."""
    found: list[Position] = []
    for name, pipeline in to.pipelines.items():
        topic, group = pipeline.from_topic, new.connection.topics.pipeline_group(name)
        if not (offsets := await _committed(old, name, topic)):
            continue  # It is new.
        if same_cluster:
            found.append(Position(group=group, topic=topic, offsets=offsets))
        elif not await _committed(new, name, topic):
            # Another cluster's topic has other offsets, even if it is a mirror.
            advice = f"or set the offsets of the group {group} on the new cluster's {topic}."
            if await _has_records(old, topic, offsets):
                raise SetupError(
                    f"The pipeline {name} has not read all of {topic}. Stop that topic's producers "
                    f"and let the old workers catch up, {advice}"
                )
            if await _has_records(new, topic, {}):
                raise SetupError(
                    f"The pipeline {name} cannot tell which records of the new cluster's {topic} "
                    f"it has had. Move before any are written, {advice}"
                )
            count = (await new.reader.partition_counts()).get(topic, 0)
            starts = await new.reader.beginnings(topic, range(count)) if count else {}
            found.append(Position(group=group, topic=topic, offsets=starts))
    return found


async def _committed(side: Side, name: str, topic: str) -> dict[int, int]:
    group = side.connection.topics.pipeline_group(name)
    return await side.ask_of_groups(lambda admin: committed_offsets(admin, group, topic))


async def _has_records(side: Side, topic: str, after: dict[int, int]) -> bool:
    if not (numbers := range((await side.reader.partition_counts()).get(topic, 0))):
        return False
    firsts, ends = (
        await side.reader.beginnings(topic, numbers),
        await side.reader.ends(topic, numbers),
    )
    starts = {number: max(first, after.get(number, 0)) for number, first in firsts.items()}
    # By reading, since a transaction's marker has an offset too.
    async with aclosing(side.reader.scan(topic, starts, ends, join=False)) as runs:
        return await anext(runs, None) is not None
