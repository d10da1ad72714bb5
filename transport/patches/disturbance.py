"""Noticing that Kafka may have lost records that a consumer has read.

That takes a broker's restart or a change of leader. aiokafka rides out both without a word.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from aiokafka import TopicPartition, conn

_conn: Any = conn
# With no reason, it was given up before it was ready, as when a seek cancels a fetch.
_HARMLESS = (_conn.CloseReason.IDLE_DROP, _conn.CloseReason.SHUTDOWN, None)


class Disturbance:
    """Make it before the consumer starts, since a connection is told whom to call as it opens."""

    def __init__(self, consumer: Any) -> None:
        self._client = client = consumer._client
        self._topics: set[str] = set()
        self._leaders: dict[object, int] = {}
        self.seen = False
        usual = client._on_connection_closed

        def on_closed(connection: Any, reason: Any) -> None:
            self.seen |= reason not in _HARMLESS
            usual(connection, reason)

        client._on_connection_closed = on_closed
        client.cluster.add_listener(self._on_metadata)

    def watch(self, topics: Iterable[str]) -> None:
        """Every partition of these counts, whether or not it is read here."""
        self._topics, self.seen = set(topics), False
        self._on_metadata(self._client.cluster)

    def _on_metadata(self, cluster: Any) -> None:
        for topic in self._topics:
            for number in cluster.partitions_for_topic(topic) or ():
                place = TopicPartition(topic, number)
                leader = cluster.leader_for_partition(place)
                self.seen |= self._leaders.get(place, leader) != leader
                self._leaders[place] = leader
