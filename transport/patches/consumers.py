"""What a consumer knows of topics, positions and its group, but does not tell in public."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..tasks import end


async def partition_count(consumer: Any, topic: str) -> int:
    """Zero if the topic is not to be seen. Asking for it by name could create it."""
    return (await partition_counts(consumer)).get(topic, 0)


async def partition_counts(consumer: Any) -> dict[str, int]:
    """Of every topic that is to be seen."""
    cluster = await consumer._client.fetch_all_metadata()
    return {topic: len(cluster.partitions_for_topic(topic)) for topic in cluster.topics()}


async def load_topics(consumer: Any, topics: Iterable[str]) -> None:
    """As `load_topic`, in one request."""
    await consumer._client.set_topics(set(topics))


async def load_topic(consumer: Any, topic: str) -> None:
    """Without this, a first question about the topic's offsets fails once, and backs off."""
    if consumer.partitions_for_topic(topic) is None:
        await consumer._client.add_topic(topic)


async def stop_fetching(consumer: Any) -> None:
    """The consumer stays in its group, but fetches no more records."""
    await end(consumer._fetcher._fetch_task)


class Coordinator:
    """A consumer's link to its group. Use it only on the consumer's own loop."""

    def __init__(self, consumer: Any) -> None:
        self._inner = consumer._coordinator

    @property
    def generation(self) -> int:
        return self._inner.generation

    @property
    def running(self) -> bool:
        return not self._inner._coordination_task.done()

    async def committed(self, places: Sequence[Any]) -> dict[Any, Any]:
        """The offset and metadata of each topic partition that has a commit."""
        return await self._inner.fetch_committed_offsets(places)

    def collect_error(self) -> None:
        """Raise the pending error, if there is one. Until then, aiokafka stands still."""
        self._inner.check_errors()

    def rejoin(self) -> None:
        self._inner.request_rejoin()

    def raise_if_crashed(self) -> None:
        """Ask only once it is no longer `running`."""
        self._inner._coordination_task.result()
