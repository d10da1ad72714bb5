"""What is asked of an admin client for any topic, be it Carpool's or the user's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aiokafka.errors import TopicAlreadyExistsError, for_code

from ..schemas.events.records import PIECE_BYTES
from ..schemas.settings.environment import SetupError
from ..schemas.settings.kafka import Kafka
from .connection import Connection, admin_api

Config = dict[str, str]
# The least `max.message.bytes` that takes a whole piece, with its key and its batch's header.
RECORD_BYTES = PIECE_BYTES + 50_000
CREATED = (0, TopicAlreadyExistsError.errno)  # The codes after which the topic exists.


async def partition_counts(admin: Any) -> dict[str, int]:
    # Asking for topics by name would make some brokers create them, with the wrong settings.
    return {each["topic"]: len(each["partitions"]) for each in await admin.describe_topics()}


def copies_in(cluster: dict[str, Any], settings: Kafka) -> int:
    """A new topic's replication factor, given what `describe_cluster` gave."""
    return settings.replication_factor or min(3, len(cluster["brokers"]))


async def create_topic(
    connection: Connection,
    admin: Any,
    name: str,
    partitions: int,
    config: Mapping[str, str],
    *,
    copies: int | None = None,
) -> None:
    """Raises SetupError unless the topic exists afterwards."""
    topic = admin_api.NewTopic(
        name,
        num_partitions=partitions,
        replication_factor=copies or copies_in(await admin.describe_cluster(), connection.settings),
        topic_configs=dict(config),
    )
    code = (await admin.create_topics([topic])).topic_errors[0][1]
    if code not in CREATED:
        raise SetupError(f"Cannot create the topic {name}: {for_code(code).__name__}")


def takes_records(config: Config) -> bool:
    """Whether a topic with these settings takes the largest record that Carpool writes."""
    return int(config.get("max.message.bytes", RECORD_BYTES)) >= RECORD_BYTES


def check_takes_records(name: str, config: Config) -> None:
    if not takes_records(config):
        raise SetupError(f"The topic {name} needs max.message.bytes of {RECORD_BYTES} or more")


def topic_resource(name: str, config: Config | None = None) -> Any:
    kinds = admin_api.config_resource
    return kinds.ConfigResource(kinds.ConfigResourceType.TOPIC, name, config)
