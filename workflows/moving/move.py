"""The steps of a move. Their order keeps any work from being done in two places, or in neither."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from msgspec.structs import replace

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.control import Arrival, Departure
from ...transport import topic_setup
from ...transport.connection import Connection
from ...transport.reader import Reader
from ...transport.session import Session
from ..running.embedded import make_private
from ..running.parts import kafka
from . import pipelines, records
from .carrying import Carrier
from .copying import Side
from .results import Results
from .unfinished import Unfinished

# The embedded broker syncs its disk about once a second, and the move must not be done before that.
_SYNC_S = 2


@dataclass(kw_only=True)
class Moved:
    to: str
    was_done: bool = False  # By an earlier run.
    carried: Counter[str] = field(default_factory=Counter[str])
    notes: list[str] = field(default_factory=list[str])


async def migrate(settings: Settings, data_dir: Path, to: Settings, to_data_dir: Path) -> Moved:
    """Carry a stopped deployment to new topics, and close the old. Raises SetupError.

    If it is interrupted, both stay closed until it has been run again, or abandoned.
    """
    async with _old_side(settings, data_dir) as old, kafka(to, to_data_dir) as parts:
        old_cluster, new_cluster = await _id_of(old.connection), await _id_of(parts.connection)
        prefix = to.kafka.topic_prefix
        if (old_cluster, settings.kafka.topic_prefix) == (new_cluster, prefix):
            raise SetupError(
                "Both settings name the same topics. Give the new ones another cluster or "
                "kafka.topic_prefix, and unset any CARPOOL_KAFKA__* variable, which holds for both."
            )
        moved = Moved(to=f"{prefix}.* on {to.kafka.bootstrap_servers or to_data_dir}")
        await _check_stopped(old)
        await topic_setup.prepare(to, parts.connection)
        async with _side(parts.connection) as new:
            departure = await _check_pair(old, new, moved.to)
            moved.was_done = bool(new.cluster.arrival and new.cluster.arrival.done)
            work = Unfinished(old, to.kafka.partitions)
            if not moved.was_done:
                await work.look()
                same = old_cluster == new_cluster
                await pipelines.positions(old, new, to, same_cluster=same)
                moved.notes = _differences(old, to, work)
                # 1. Close both sides. A worker that starts from now on refuses to.
                await new.announce(Arrival(move=departure.move, done=False))
                await old.announce(departure)
                await _check_stopped(old)
                # 2. Copy, from a new look: a worker may have come and gone since the first.
                await (work := Unfinished(old, to.kafka.partitions)).look()
                await _carry(
                    old, new, work, moved, index=data_dir / "index", cluster_id=old_cluster
                )
                for position in await pipelines.positions(old, new, to, same_cluster=same):
                    await new.commit(*position)
                    moved.carried["pipelines"] += 1
                departure = await _note_progress(old, new, departure, work)
            # 3. Producers may still be writing to the old `requests`.
            if await Carrier(work, new, moved.carried).carry_late(departure.read_to):
                await _note_progress(old, new, departure, work)
                moved.notes.append(
                    "Requests still came to the old topics, and were carried too. Point their "
                    "producers at the new ones, and then run this again."
                )
            # 4. Open the new side.
            await new.announce(Arrival(move=departure.move, done=True))
    return moved


async def abandon(settings: Settings, data_dir: Path) -> None:
    """Open the old topics again, unless the move may have finished. Raises SetupError."""
    async with _old_side(settings, data_dir) as old:
        if (departure := old.cluster.departure) is None:
            raise SetupError("No move has begun from these topics.")
        if departure.read_to:
            raise SetupError(
                f"Everything has been carried to {departure.to}, and would be done twice. To go "
                "back, migrate from there to a new kafka.topic_prefix here."
            )
        await old.announce(Departure(move="", to=""))


@asynccontextmanager
async def _old_side(settings: Settings, data_dir: Path) -> AsyncGenerator[Side]:
    make_private(data_dir)
    try:
        lock = FileLock(data_dir / "migrate.lock", blocking=False).acquire()
    except Timeout:
        raise SetupError("Another `carpool migrate` is running on this data folder.") from None
    with lock:
        async with kafka(settings, data_dir) as parts, _side(parts.connection) as old:
            if not old.cluster.policy:
                raise SetupError(
                    "No worker has run on the old topics, so there is nothing to move."
                )
            yield old


@asynccontextmanager
async def _side(connection: Connection) -> AsyncGenerator[Side]:
    async with Session() as session:
        yield await Side.open(session, connection, reader=await session.open(Reader(connection)))


async def _id_of(connection: Connection) -> str:
    async with connection.admin() as admin:
        return (await admin.describe_cluster())["cluster_id"]


async def _check_stopped(old: Side) -> None:
    """A worker that is stopping has left the group, but is heard from while it finishes calls."""
    group = old.connection.topics.group
    patience_ends = time.time() + old.connection.settings.session_timeout_s + 2
    while True:
        found: Any = await old.ask_of_groups(lambda admin: admin.describe_consumer_groups([group]))
        has_members = any(members for _, _, _, _, _, members, *_ in found[0].groups)
        if not has_members and not old.cluster.workers(time.time()):
            return
        if time.time() > patience_ends:
            raise SetupError(
                "Workers are still running on the old topics. Stop the gateways, then the workers, "
                "with SIGTERM, and run this again."
            )
        await asyncio.sleep(0.5)


async def _check_pair(old: Side, new: Side, name: str) -> Departure:
    """The move that these two have begun, or a new one. Raises SetupError."""
    departure, arrival = old.cluster.departure, new.cluster.arrival
    if departure and arrival and arrival.move == departure.move:
        return departure
    if departure:
        raise SetupError(
            f"The old topics are being moved, or were moved, to {departure.to}. Run this with "
            "those settings, or see --abandon."
        )
    topics, numbers = new.connection.topics, range(new.connection.settings.partitions)
    # With no copy in them yet, topics that an interrupted run only marked are as good as new.
    for topic in (topics.requests, topics.kept, topics.results, topics.audit):
        is_used = any((await new.reader.ends(topic, numbers)).values())
        if is_used or new.cluster.policy or new.cluster.ledgers or new.cluster.departure:
            raise SetupError(
                f"The topics {name} have been used. Choose another kafka.topic_prefix."
            )
    return Departure(move=secrets.token_hex(8), to=name)


def _differences(old: Side, to: Settings, work: Unfinished) -> list[str]:
    """Raises SetupError for one that would fail unfinished work."""
    if missing := sorted(work.tenants - to.all_tenants.keys()):
        raise SetupError(
            f"The tenant {missing[0]} has unfinished work, but is not in the new settings."
        )
    return [
        f"The route {name} is missing from the new settings, or has another address. What is "
        "stored for it is reused only by a route with the same name and address."
        for name, route in old.policy.routes.items()
        if name not in to.routes or to.routes[name].identity != route.identity
    ]


async def _carry(
    old: Side, new: Side, work: Unfinished, moved: Moved, *, index: Path, cluster_id: str
) -> None:
    counts = moved.carried
    results = Results(old, new, counts)
    await records.carry_control(old, new, counts)
    await results.carry_kept(awaited=work.flight_ids, index=index, cluster_id=cluster_id)
    if old.connection.topics.owners in await old.reader.partition_counts():
        if new.connection.topics.owners in await new.reader.partition_counts():
            await records.carry_owners(old, new, counts)
        else:
            moved.notes.append(
                "The new topics have no `owners`, so who made each id is not carried."
            )
    await records.carry_audit(old, new, counts)
    await records.carry_letters(old, new, counts)
    await Carrier(work, new, counts).carry()
    await results.carry_recent(work.answers)


async def _note_progress(old: Side, new: Side, departure: Departure, work: Unfinished) -> Departure:
    await new.outbox.flush()
    await asyncio.sleep(_SYNC_S)
    departure = replace(departure, read_to=[end for _, end in sorted(work.ends.items())])
    await old.announce(departure)
    return departure
