"""Deleting all finished prompts and answers at once, and freeing their disk."""

from __future__ import annotations

import asyncio
import shutil
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...schemas.errors import fault
from ...schemas.events import wire
from ...schemas.events.records import FORWARDED
from ...schemas.events.topics import Topics
from ...schemas.stored.results import Release, write_result
from ...transport.connection import Connection, is_embedded
from ...transport.outbox import Outbox
from ...transport.reader import Reader
from ...transport.topic_admin import topic_resource
from ...transport.topic_configs import describe
from .finished import FILLER, Finished, delete_before
from .folder import topics_folder
from .usage import kind_of, segments

# Long enough for callers to read their replies, workers to commit, and the broker to sync.
_SETTLE_S = 3
# After this long, every open segment is older than a short one may be.
_SHORT_SEGMENT_MS, _ROLL_S = "500", 1
_FREEING_S = 60

Cuts = dict[tuple[str, int], int]


async def erase_history(
    connection: Connection, outbox: Outbox, *, tenant: str, data_dir: Path
) -> Finished:
    """Returns what says why anything was kept. `tenant` is any that exists."""
    topics = connection.topics
    async with connection.admin() as admin:
        embedded = is_embedded(await admin.describe_cluster())
        names: list[str] = await admin.list_topics()
    names = [each for each in names if kind_of(each, topics) in ("prompts", "answers", "stored")]
    async with Reader(connection) as reader:

        async def filled() -> Cuts:
            """The end of each partition that has any record."""
            found: Cuts = {}
            for name in names:
                numbers = await reader.partitions(name)
                starts, ends = (
                    await reader.beginnings(name, numbers),
                    await reader.ends(name, numbers),
                )
                found |= {(name, n): end for n, end in ends.items() if end > starts[n]}
            return found

        if embedded and (places := await filled()):
            async with _short_segments(connection, {name for name, _ in places}):
                await asyncio.sleep(_ROLL_S)
                for name, number in places:
                    _send_filler(outbox, topics, name, number, tenant)
                await outbox.flush()
        cuts = await filled()
        await asyncio.sleep(_SETTLE_S)
        finished = await Finished.look(connection, reader)
        for name in names:
            wanted = {number: end for (topic, number), end in cuts.items() if topic == name}
            limits = await finished.limits(name, wanted) if wanted else {}
            cuts |= {(name, number): offset for number, offset in limits.items()}
    await delete_before(connection, cuts)
    if embedded:
        await _until_freed(data_dir, cuts)
    _delete_copies(data_dir)
    return finished


@asynccontextmanager
async def _short_segments(connection: Connection, names: Collection[str]) -> AsyncGenerator[None]:
    """Kafka never deletes the file that it is writing, and starts another only for a new record."""
    async with connection.admin() as admin:
        usual = {name: found.own for name, found in (await describe(admin, names)).items()}
        short = {"segment.ms": _SHORT_SEGMENT_MS}
        try:
            await admin.alter_configs([topic_resource(n, own | short) for n, own in usual.items()])
            yield
        finally:
            await admin.alter_configs([topic_resource(n, own) for n, own in usual.items()])


def _send_filler(outbox: Outbox, topics: Topics, name: str, number: int, tenant: str) -> None:
    """A record that the topic's readers understand, and that changes nothing."""
    value, headers = None, ()
    if name == topics.requests:
        options = wire.cancel_options(tenant)
        value, headers = wire.write_event(FILLER, FILLER, options, b"null"), ((FORWARDED, b""),)
    elif name in (topics.results, topics.kept):
        nothing = Release(v=1, form="released", key="0" * 64, flight=FILLER, partition=number)
        value = write_result(nothing)
    elif name not in (topics.journal, topics.redo):
        (reply,) = wire.encode_unaddressed(wire.failure(fault("cancelled", "History was purged")))
        value = wire.address(FILLER, FILLER, reply)
    outbox.send(name, number, FILLER.encode(), value, headers=headers)


async def _until_freed(data_dir: Path, cuts: Cuts) -> None:
    def is_freed() -> bool:
        doomed = (
            each.next_offset <= cuts.get((each.topic, each.partition), -1)
            for each in segments(data_dir)
            if each.next_offset is not None
        )
        # Kafka first renames a file, in case it is being read.
        return not any(doomed) and not any(topics_folder(data_dir).glob("*/*.log.deleted"))

    deadline = time.monotonic() + _FREEING_S
    while not is_freed() and time.monotonic() < deadline:
        await asyncio.sleep(0.25)


def _delete_copies(data_dir: Path) -> None:
    """An index is rebuilt from what is left. One that is in use is emptied by its worker."""
    shutil.rmtree(data_dir / "work", ignore_errors=True)
    for lock in data_dir.glob("index/*.lock"):
        with suppress(Timeout), FileLock(lock, blocking=False):
            for path in lock.parent.glob(f"{lock.stem}.sqlite*"):
                path.unlink()
            shutil.rmtree(lock.with_suffix(".vectors"), ignore_errors=True)
