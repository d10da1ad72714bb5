"""Creating Carpool's topics, and checking those that already exist."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

import structlog
from aiokafka.errors import KafkaError

from ..schemas.planning.references import SharedAccounts
from ..schemas.settings.environment import SetupError
from ..schemas.settings.fields import DAY_S
from ..schemas.settings.models import Settings
from .connection import Connection, is_embedded
from .topic_admin import copies_in, partition_counts
from .topic_configs import Wanted, check_configs, create

log = structlog.get_logger()

# Each costs a broker files and time, so past this many, tenants' topics get fewer partitions each.
_TENANTS_PARTITIONS = 256
# Later tenants do without one, unless an administrator makes it. That halves a large start.
_TRANSIENT_TOPICS = 128
# Longer than a caller takes to read on after an outage.
_TRANSIENT_S = 600
# Kafka also syncs each segment that it closes.
_NEVER_SYNCED = {"flush.ms": str(_TRANSIENT_S * 2000), "segment.bytes": str(2**30)}
FIXED_COUNT = (
    "Keys and the table's rows are tied to their partitions, so the count cannot change. Set "
    "kafka.partitions to the count that the topics were made with. `carpool migrate` moves "
    "everything to new topics with another."
)


class Layout(NamedTuple):
    cluster_id: str
    reply_partitions: dict[str, int]  # By tenant.
    transient_partitions: dict[str, int]
    has_owners: bool  # The settings call for that topic, and it exists.


def wanted_topics(settings: Settings, connection: Connection) -> dict[str, Wanted]:
    topics, count = connection.topics, settings.kafka.partitions

    each_tenants = max(1, min(count, _TENANTS_PARTITIONS // len(settings.all_tenants)))

    def kept_for(seconds: float) -> dict[str, str]:
        # Kafka deletes only closed segments, so a long one would keep a prompt past its time.
        segment_s = min(max(seconds / 7, 10), DAY_S)
        times = {"retention.ms": seconds, "segment.ms": segment_s}
        return {"cleanup.policy": "delete"} | {k: str(int(v * 1000)) for k, v in times.items()}

    # Recovery reads all that compaction has not removed yet, so segments must close early.
    compacted = {
        "cleanup.policy": "compact",
        "segment.ms": "30000",
        "delete.retention.ms": "120000",
        "min.cleanable.dirty.ratio": "0.1",
    }
    content = kept_for(settings.retention_s)
    # Compaction never reaches an idle partition's last segment, whose rows may quote prompts.
    journal = content | compacted | {"cleanup.policy": "compact,delete"}
    transient = Wanted(
        partitions=each_tenants,
        config=kept_for(_TRANSIENT_S),
        least_retention_s=0,
        exact=False,
        needed=False,
    )
    # It has few deletions, and a worker reads it whole.
    owners = Wanted(
        partitions=1, config=compacted | {"segment.ms": str(DAY_S * 1000)}, needed=False
    )
    return {
        **({topics.owners: owners} if SharedAccounts(settings.policy()).tracked else {}),
        topics.requests: Wanted(partitions=count, config=content),
        topics.journal: Wanted(partitions=count, config=journal),
        topics.results: Wanted(partitions=count, config=content),
        topics.kept: Wanted(
            partitions=count,
            config=kept_for(settings.vectors_retention_s),
            least_retention_s=settings.kept_retention_s,
        ),
        topics.audit: Wanted(
            partitions=count,
            config=kept_for(settings.kafka.audit_retention_days * DAY_S),
            least_retention_s=0,
        ),
        topics.dead_letters: Wanted(partitions=1, config=content, exact=False),
        topics.control: Wanted(partitions=1, config=compacted),
        **{
            topics.replies(tenant): Wanted(partitions=each_tenants, config=content, exact=False)
            for tenant in settings.all_tenants
        },
        **{topics.transient(tenant): transient for tenant in settings.all_tenants},
    }


async def prepare(settings: Settings, connection: Connection, change: bool = True) -> Layout:
    """Raises SetupError if a topic is missing or would break a guarantee."""
    wanted = wanted_topics(settings, connection)
    change, owners = change and settings.kafka.create_topics, connection.topics.owners
    wants_owners = owners in wanted
    try:
        async with connection.admin() as admin:
            cluster = await admin.describe_cluster()
            if is_embedded(cluster):
                # With no replica, a row that guards a state-changing call must be on disk.
                wanted[connection.topics.journal].config["flush.messages"] = "1"
                for tenant in settings.all_tenants:
                    wanted[connection.topics.transient(tenant)].config.update(_NEVER_SYNCED)
            found = await _partition_counts(admin, wanted)
            for tenant in list(settings.all_tenants)[_TRANSIENT_TOPICS:]:
                if (name := connection.topics.transient(tenant)) not in found:
                    del wanted[name]
            missing = wanted.keys() - found.keys()
            if change and missing:
                copies = copies_in(cluster, settings.kafka)
                for name in await create(
                    admin, {name: wanted[name] for name in sorted(missing)}, copies
                ):
                    del wanted[name]
                found = await _once_made(admin, wanted)
            wanted = {name: each for name, each in wanted.items() if each.needed or name in found}
            _check_partitions(wanted, found)
            await check_configs(admin, wanted, change=change)
    except KafkaError as error:
        raise SetupError(f"Kafka did not let Carpool check its topics: {error!r}") from error
    replies = {name: found[connection.topics.replies(name)] for name in settings.all_tenants}
    transient = {name: found.get(connection.topics.transient(name), 0) for name in replies}
    if wants_owners and owners not in found:
        log.warning("a topic is missing, so the owners of ids are not remembered", topic=owners)
    return Layout(
        cluster_id=cluster["cluster_id"],
        reply_partitions=replies,
        transient_partitions=transient,
        has_owners=owners in found,
    )


def needs_more(settings: Settings, *, than: Settings, connection: Connection) -> bool:
    """Whether new settings call for another topic, or for another retention."""
    known = wanted_topics(than, connection)
    return any(
        name not in known or known[name].config != each.config
        for name, each in wanted_topics(settings, connection).items()
    )


async def _once_made(admin: Any, wanted: dict[str, Wanted]) -> dict[str, int]:
    """Brokers hear of a new topic a while after the controller has made it."""
    found: dict[str, int] = {}
    for _ in range(100):
        found = await _partition_counts(admin, wanted)
        if len(found) == len(wanted):
            break
        await asyncio.sleep(max(0.1, len(wanted) / 2000))
    return found


async def _partition_counts(admin: Any, wanted: dict[str, Wanted]) -> dict[str, int]:
    counts = await partition_counts(admin)
    return {name: count for name, count in counts.items() if name in wanted and count}


def _check_partitions(wanted: dict[str, Wanted], found: dict[str, int]) -> None:
    if missing := sorted(wanted.keys() - found.keys()):
        raise SetupError(f"These topics do not exist, or may not be seen: {', '.join(missing)}")
    for name, topic in wanted.items():
        if topic.exact and found[name] != topic.partitions:
            raise SetupError(
                f"The topic {name} has {found[name]} partitions, but needs {topic.partitions}. "
                + FIXED_COUNT
            )
