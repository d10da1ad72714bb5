"""Keeping the embedded broker's topics within `kafka.disk_mb`."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from pathlib import Path

import structlog
from aiokafka.errors import KafkaError

from ...schemas.events.topics import TRANSIENT_INFIX
from ...schemas.settings.environment import SetupError
from ...schemas.settings.kafka import Kafka
from ...transport.connection import Connection
from ...transport.reader import Reader
from ..text import sized
from .finished import Finished, delete_before
from .folder import connection_to
from .usage import Kind, Segment, kind_of, segments

log = structlog.get_logger()

_CHECK_S = 10
# Callers may still be reading anything newer, and a restart after a power cut compares it.
_SETTLED_S = 60
# Stored vectors save money, and the audit accounts for it, so those go last.
_ROUNDS: tuple[tuple[Kind, ...], ...] = (("prompts", "answers"), ("stored",), ("audit",))


async def keep_within(data_dir: Path, address: str, disk_mb: int) -> None:
    """For as long as the broker runs."""
    was_over = False
    while True:
        try:
            over = await trim(data_dir, address, disk_mb * 2**20, before=time.time() - _SETTLED_S)
        except (KafkaError, SetupError, TimeoutError, OSError) as error:
            log.warning("old history cannot be dropped for now", error=repr(error))
        else:
            if over and not was_over:
                why = "the topics are over kafka.disk_mb, and the rest is recent or still needed"
                log.warning(why, over=sized(over))
            was_over = bool(over)
        await asyncio.sleep(_CHECK_S)


async def trim(data_dir: Path, address: str, budget: int, *, before: float) -> int:
    """Drop the oldest history that was written `before` then. Returns the bytes still over."""
    files = await asyncio.to_thread(lambda: list(segments(data_dir)))
    # These go by themselves within minutes, which is no reason to drop a week's history.
    files = [each for each in files if TRANSIENT_INFIX not in each.topic]
    over = sum(each.size for each in files) - budget
    if over <= 0:
        return 0
    closed = [each for each in files if each.next_offset is not None and each.written_at < before]
    # Several deployments may share a broker, each under its own prefix.
    journals = {each.topic for each in files if each.topic.endswith(".journal")}
    connections = [
        connection_to(address, Kafka(topic_prefix=name.removesuffix(".journal")), data_dir)
        for name in sorted(journals)
    ]
    for kinds in _ROUNDS:
        for connection in connections:
            own = [each for each in closed if kind_of(each.topic, connection.topics) in kinds]
            if own and over > 0:
                over -= await _drop_oldest(connection, own, over)
    return max(0, over)


async def _drop_oldest(connection: Connection, files: list[Segment], wanted: int) -> int:
    """Returns the bytes that will be freed: `wanted` or a little more, if that much is history."""
    cuts: dict[tuple[str, int], int] = {}
    freed = 0
    files = sorted(files, key=lambda each: each.written_at)
    async with Reader(connection) as reader:
        finished = await Finished.look(connection, reader)
        while files and freed < wanted:
            # Only as many as would be enough, since checking `results.kept` means reading it.
            oldest, size = defaultdict[str, list[Segment]](list), freed
            while files and size < wanted:
                oldest[files[0].topic].append(files[0])
                size += files.pop(0).size
            for topic, own in oldest.items():
                ends = {each.partition: each.next_offset or 0 for each in own}
                limits = await finished.limits(topic, ends)
                for each in own:
                    if (end := each.next_offset or 0) <= limits[each.partition]:
                        place = topic, each.partition
                        cuts[place], freed = max(end, cuts.get(place, 0)), freed + each.size
    await delete_before(connection, cuts)
    return freed
