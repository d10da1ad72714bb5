"""Creating Carpool's topics, and checking those that already exist."""

from __future__ import annotations

import asyncio
import math
from typing import Any, NamedTuple

import structlog
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from ..schemas.events.records import PIECE_BYTES
from ..schemas.planning.references import SharedAccounts
from ..schemas.settings.environment import SetupError
from ..schemas.settings.fields import DAY_S
from ..schemas.settings.models import Settings
from ..schemas.settings.policy import DEFAULT_EMBEDDING_TTL_S
from .connection import Connection, admin_api, is_embedded

log = structlog.get_logger()

_RECORD_BYTES = PIECE_BYTES + 50_000
# Longer than a caller takes to read on after an outage.
_TRANSIENT_S = 600
# Kafka also syncs each segment that it closes.
_NEVER_SYNCED = {"flush.ms": str(_TRANSIENT_S * 2000), "segment.bytes": str(2**30)}
_SET_ON_TOPIC = 1  # Kafka's number for a setting's source, as against a broker's default.
FIXED_COUNT = (
    "Keys and the table's rows are tied to their partitions, so the count cannot change. Set "
    "kafka.partitions to the count that the topics were made with, or move to a new "
    "kafka.topic_prefix."
)


class Wanted(NamedTuple):
    """What one topic should be like."""

    partitions: int
    config: dict[str, str]
    exact: bool = True  # Whether the number of partitions matters.
    least_retention_s: float = math.inf  # If less than `config` asks for will do.
    needed: bool = True  # Otherwise Carpool starts without it, and is slower or does less.


class Layout(NamedTuple):
    cluster_id: str
    reply_partitions: dict[str, int]  # By tenant.
    transient_partitions: dict[str, int]
    has_owners: bool  # The settings call for that topic, and it exists.


def wanted_topics(settings: Settings, connection: Connection) -> dict[str, Wanted]:
    topics, count = connection.topics, settings.kafka.partitions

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
        partitions=count,
        config=kept_for(_TRANSIENT_S),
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
            config=kept_for(max(settings.kept_retention_s, _default_vectors_s(settings))),
            least_retention_s=settings.kept_retention_s,
        ),
        topics.audit: Wanted(
            partitions=count, config=kept_for(settings.kafka.audit_retention_days * DAY_S)
        ),
        topics.dead_letters: Wanted(partitions=1, config=content, exact=False),
        topics.control: Wanted(partitions=1, config=compacted),
        **{
            topics.replies(tenant): Wanted(partitions=count, config=content, exact=False)
            for tenant in settings.all_tenants
        },
        **{topics.transient(tenant): transient for tenant in settings.all_tenants},
    }


def _default_vectors_s(settings: Settings) -> float:
    by_default = any(route.embedding_ttl_s is None for route in settings.routes.values())
    return DEFAULT_EMBEDDING_TTL_S if by_default and settings.sharing.cache_ttl_s else 0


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
            missing = wanted.keys() - found.keys()
            if change and missing:
                copies = settings.kafka.replication_factor or min(3, len(cluster["brokers"]))
                for name in await _create(admin, {name: wanted[name] for name in missing}, copies):
                    del wanted[name]
                for _ in range(100):
                    found = await _partition_counts(admin, wanted)
                    if len(found) == len(wanted):
                        break
                    await asyncio.sleep(0.1)
            wanted = {name: each for name, each in wanted.items() if each.needed or name in found}
            _check_partitions(wanted, found)
            await _check_configs(admin, wanted, change)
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


async def _partition_counts(admin: Any, wanted: dict[str, Wanted]) -> dict[str, int]:
    # Asking for topics by name would make some brokers create them, with the wrong settings.
    return {
        topic["topic"]: len(topic["partitions"])
        for topic in await admin.describe_topics()
        if topic["topic"] in wanted and topic["partitions"]
    }


async def _create(admin: Any, topics: dict[str, Wanted], copies: int) -> list[str]:
    """Returns those that were refused, and are not needed."""
    in_sync = {"min.insync.replicas": str(min(2, max(1, copies - 1)))}
    response = await admin.create_topics(
        [
            admin_api.NewTopic(
                name,
                num_partitions=topic.partitions,
                replication_factor=copies,
                topic_configs=topic.config | in_sync,
            )
            for name, topic in topics.items()
        ]
    )
    refused: list[str] = []
    for name, code, *detail in response.topic_errors:
        if code in (0, TopicAlreadyExistsError.errno):
            continue
        if topics[name].needed:
            raise SetupError(f"Cannot create the topic {name}: {for_code(code).__name__} {detail}")
        refused.append(name)
    return refused


def _check_partitions(wanted: dict[str, Wanted], found: dict[str, int]) -> None:
    if missing := sorted(wanted.keys() - found.keys()):
        raise SetupError(f"These topics do not exist, or may not be seen: {', '.join(missing)}")
    for name, topic in wanted.items():
        if topic.exact and found[name] != topic.partitions:
            raise SetupError(
                f"The topic {name} has {found[name]} partitions, but needs {topic.partitions}. "
                + FIXED_COUNT
            )


async def _check_configs(admin: Any, wanted: dict[str, Wanted], change: bool) -> None:
    topic_type = admin_api.config_resource.ConfigResourceType.TOPIC
    resource = admin_api.config_resource.ConfigResource
    (response,) = await admin.describe_configs([resource(topic_type, name) for name in wanted])
    for code, _, _, name, entries in response.resources:
        if code:
            log.warning("a topic's settings cannot be read, so they are not checked", topic=name)
            continue
        config: dict[str, str] = {entry[0]: entry[1] for entry in entries}
        need = wanted[name].config
        if sorted(config["cleanup.policy"].split(",")) != need["cleanup.policy"].split(","):
            raise SetupError(f"The topic {name} needs cleanup.policy={need['cleanup.policy']}")
        if int(config["max.message.bytes"]) < _RECORD_BYTES:
            raise SetupError(f"The topic {name} needs max.message.bytes of {_RECORD_BYTES} or more")
        if config["unclean.leader.election.enable"] == "true":
            raise SetupError(f"The topic {name} needs unclean.leader.election.enable=false")
        retention = need.get("retention.ms", config["retention.ms"])
        synced = need.get("flush.messages") in (None, config.get("flush.messages"))
        if (retention != config["retention.ms"] or not synced) and change:
            # This call replaces all of a topic's own settings, so the others are sent again.
            own = {entry[0]: entry[1] for entry in entries if entry[3] == _SET_ON_TOPIC}
            (altered,) = await admin.alter_configs([resource(topic_type, name, own | need)])
            if not altered.resources[0][0]:
                continue
        least_ms = int(min(int(retention), wanted[name].least_retention_s * 1000))
        if 0 <= int(config["retention.ms"]) < least_ms:
            raise SetupError(f"The topic {name} needs retention.ms of {least_ms} or more")
