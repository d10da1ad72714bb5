"""A pipeline's two topics, which are the user's and not Carpool's, and its place in the source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiokafka import partitioner

from ..schemas.settings.environment import SetupError
from .connection import Connection, close, topic_partition
from .topic_admin import check_takes_records, create_topic, partition_counts
from .topic_configs import describe

_partitioner: Any = partitioner
# A new output topic keeps its records as the source does.
_COPIED = ("cleanup.policy", "retention.ms", "delete.retention.ms")


class OutputTopic(NamedTuple):
    partitions: int
    compacted: bool

    def partition_of(self, key: bytes) -> int:
        """The same choice as Kafka's Java producer, and so as Connect and Streams."""
        return (_partitioner.murmur2(key) & 0x7FFFFFFF) % self.partitions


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
    check_takes_records(name, config)
    return OutputTopic(partitions=count, compacted="compact" in config.get("cleanup.policy", ""))


def missing(topic: str) -> SetupError:
    return SetupError(f"The topic {topic} does not exist, or may not be seen")


async def _config_of(admin: Any, name: str) -> dict[str, str]:
    """Empty if it may not be read."""
    found = (await describe(admin, [name])).get(name)
    return found.config if found else {}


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
