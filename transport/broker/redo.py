"""After an unclean stop: writing again the durable writes that their own topics lost.

`transport/durable.py` puts a copy of each in a redo topic, which the broker syncs at every write.
"""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog
from aiokafka.errors import UnknownTopicOrPartitionError, for_code

from ...schemas.events.records import Joiner, Made, header
from ...schemas.events.topics import REDO_SUFFIX
from ..connection import Connection
from ..durable import WRITE_ID, Copy, read_copy
from ..outbox import Outbox
from ..patches.batches import stored_batches
from ..reader import Reader
from ..topic_admin import topic_resource
from .segments import segments_of, sync

log = structlog.get_logger()

# The broker syncs every topic each second, so this leaves a wide margin for a slow disk.
_WINDOW_MS = 60_000
_MAX_UNSENT_BYTES = 32 << 20


def set_aside(topics: Path, aside: Path) -> None:
    """Call before Kafka starts, which soon deletes old copies. A hard link takes no room."""
    aside.mkdir(exist_ok=True)
    for partition in topics.glob(f"*{REDO_SUFFIX}-0"):
        for segment in segments_of(partition):
            link = aside / partition.name / segment.name
            if segment.stat().st_size and not (link.exists() and link.samefile(segment)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                try:
                    os.link(segment, link)
                except OSError:  # Not every file system has them.
                    shutil.copyfile(segment, link)
                for path in (link, link.parent, aside, aside.parent):
                    sync(path)


async def replay(connection: Connection, topics: Path, aside: Path) -> None:
    """The copies stay aside until their originals are on disk, so this may itself be cut short."""
    for partition in sorted(aside.iterdir()):
        recent = _Recent(partition)
        # For each destination, the time of each write by its id.
        writes = defaultdict[tuple[str, int], dict[bytes, int]](dict)
        for copy in recent:
            writes[copy.topic, copy.original.partition][copy.id] = copy.original.timestamp
        if lost := await _find_lost(connection, writes):
            log.warning("writing again what Kafka lost in an unclean stop", records=len(lost))
            await _write_again(connection, recent, lost)
        for topic, number in writes:
            if (folder := topics / f"{topic}-{number}").exists():
                for path in (*segments_of(folder), folder):
                    with suppress(FileNotFoundError):  # Kafka is deleting old segments.
                        sync(path)
    shutil.rmtree(aside)


class _Recent:
    """The copies in one redo topic's last minute, read from its files each time."""

    def __init__(self, partition: Path) -> None:
        self._segments: list[Path] = []
        self._since_ms = 0
        for segment in reversed(segments_of(partition)):
            batches = stored_batches(segment.read_bytes())
            newest_ms = max((batch.max_timestamp for batch in batches), default=None)
            if newest_ms is not None:
                self._since_ms = self._since_ms or newest_ms - _WINDOW_MS
                if newest_ms < self._since_ms:
                    break
                self._segments.insert(0, segment)

    def __iter__(self) -> Iterator[Copy]:
        joiner = Joiner()
        for segment in self._segments:
            for batch in stored_batches(segment.read_bytes()):
                for each in batch if batch.max_timestamp >= self._since_ms else ():
                    record = Made(
                        partition=0,
                        offset=each.offset,
                        timestamp=each.timestamp,
                        key=each.key,
                        value=each.value,
                        headers=each.headers,
                    )
                    # A copy that lacks a piece was never acknowledged.
                    if (whole := joiner.add(record)) and (copy := read_copy(whole)):
                        yield copy


async def _find_lost(
    connection: Connection, writes: dict[tuple[str, int], dict[bytes, int]]
) -> set[bytes]:
    lost: set[bytes] = set()
    kept_since = await _kept_since(connection, {topic for topic, _ in writes})
    async with Reader(connection) as reader:
        for topic, since_ms in kept_since.items():
            times: dict[int, float] = {}
            for partition in await reader.partitions(topic):
                # What retention has removed, or is about to, was not lost.
                own = writes.get((topic, partition), {})
                if wanted := {name: at for name, at in own.items() if at > since_ms}:
                    lost.update(wanted)
                    times[partition] = min(wanted.values()) / 1000 - 1
            if times:
                starts = await reader.offsets_at(topic, times)
                async for run in reader.scan(topic, starts, await reader.ends(topic, times)):
                    lost.difference_update(header(record, WRITE_ID) for record in run)
    return lost


async def _kept_since(connection: Connection, topics: set[str]) -> dict[str, float]:
    """The oldest time that each topic keeps, in milliseconds. A deleted topic is left out."""
    resources, found = list(map(topic_resource, topics)), dict[str, float]()
    async with connection.admin() as admin:
        for response in await admin.describe_configs(resources):
            for code, _, _, name, entries in response.resources:
                if code == UnknownTopicOrPartitionError.errno:
                    continue
                if code:
                    raise for_code(code)(name)
                retention_ms = next(int(e[1]) for e in entries if e[0] == "retention.ms")
                found[name] = 0 if retention_ms < 0 else time.time() * 1000 - retention_ms
    return found


async def _write_again(connection: Connection, recent: _Recent, lost: set[bytes]) -> None:
    outbox = Outbox(connection)
    try:
        await outbox.start()
        for copy in recent:
            if copy.id in lost:
                lost.remove(copy.id)  # A producer that retried may have left two copies.
                record = copy.original
                outbox.send(
                    copy.topic,
                    record.partition,
                    record.key,
                    record.value,
                    timestamp_ms=record.timestamp,
                    headers=record.headers,
                )
                if outbox.size > _MAX_UNSENT_BYTES:
                    await outbox.flush()
        await outbox.flush()
    finally:
        await outbox.close(timeout_s=0)
