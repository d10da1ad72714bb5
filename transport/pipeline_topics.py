"""A pipeline's two topics, which are the user's and not Carpool's, and its place in the source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiokafka import partitioner
from aiokafka.errors import TopicAlreadyExistsError, for_code

from ..schemas.events.records import PIECE_BYTES
from ..schemas.settings.environment import SetupError
from .connection import Connection, admin_api, close, topic_partition

_partitioner: Any = partitioner
_BATCH_BYTES = PIECE_BYTES + 50_000
# A new output topic keeps its records as the source does.
_COPIED = ("cleanup.policy", "retention.ms", "delete.retention.ms")


class OutputTopic(NamedTuple):
    partitions: int
    compacted: bool

    def partition_of(self, key: bytes) -> int:
        """The same choice as Kafka's Java producer, and so as Connect and Streams."""
        return (_partitioner.murmur2(key) & 0x7FFFFFFF) % self.partitions


async def partition_counts(admin: Any) -> dict[str, int]:
    # Asking for a topic by name would make some brokers create it.
    return {each["topic"]: len(each["partitions"]) for each in await admin.describe_topics()}


async def create_topic(
    connection: Connection, admin: Any, name: str, partitions: int, config: Mapping[str, str]
) -> None:
    """Raises SetupError unless the topic exists afterwards."""
    brokers = len((await admin.describe_cluster())["brokers"])
    topic = admin_api.NewTopic(
        name,
        num_partitions=partitions,
        replication_factor=connection.settings.replication_factor or min(3, brokers),
        topic_configs=dict(config),
    )
    code = (await admin.create_topics([topic])).topic_errors[0][1]
    if code not in (0, TopicAlreadyExistsError.errno):
        raise SetupError(f"Cannot create the topic {name}: {for_code(code).__name__}")


async def prepare_output(connection: Connection, name: str, *, source: str) -> OutputTopic:
    """Make it like the source if it is missing. Raises SetupError if it cannot be written."""
    async with connection.admin() as admin:
        counts = await partition_counts(admin)
        if count := counts.get(name):
            config = await _config_of(admin, name)
        elif connection.settings.create_topics and (count := counts.get(source)):
            config = {k: v for k, v in (await _config_of(admin, source)).items() if k in _COPIED}
            await create_topic(connection, admin, name, count, config)
        else:
            raise missing(name)
    if int(config.get("max.message.bytes", _BATCH_BYTES)) < _BATCH_BYTES:
        raise SetupError(f"The topic {name} needs max.message.bytes of {_BATCH_BYTES} or more")
    return OutputTopic(partitions=count, compacted="compact" in config.get("cleanup.policy", ""))


def missing(topic: str) -> SetupError:
    return SetupError(f"The topic {topic} does not exist, or may not be seen")


async def _config_of(admin: Any, name: str) -> dict[str, str]:
    """Empty if it may not be read."""
    kinds = admin_api.config_resource
    resource = kinds.ConfigResource(kinds.ConfigResourceType.TOPIC, name)
    (response,) = await admin.describe_configs([resource])
    return {entry[0]: entry[1] for each in response.resources for entry in each[4]}


async def committed_offsets(admin: Any, group: str, topic: str) -> dict[int, int]:
    found = await admin.list_consumer_group_offsets(group)
    return {at.partition: each.offset for at, each in found.items() if at.topic == topic}


class Committer:
    """Commits a group's offsets without joining it. Kafka's own tools then show its lag."""

    def __init__(
        self, connection: Connection, *, group: str, topic: str, partitions: Collection[int]
    ) -> None:
        self._connection, self._group, self._topic = connection, group, topic
        self._places = {number: topic_partition(topic, number) for number in partitions}
        self._consumer: Any = None

    async def start(self) -> None:
        self._consumer = await self._connection.consumer(group_id=self._group)
        self._consumer.assign(list(self._places.values()))
        self._consumer.pause(*self._places.values())

    async def close(self) -> None:
        if self._consumer is not None:
            await close(self._consumer)

    async def commit(self, offsets: Mapping[int, int]) -> None:
        await self._consumer.commit({self._places[number]: at for number, at in offsets.items()})
