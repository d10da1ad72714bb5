"""The two ends of a pipeline: a source topic to write to, and what its output must be like."""

import asyncio
import json
from collections import defaultdict
from zlib import crc32

from carpool.schemas.dialects.embedding import pack
from carpool.transport.outbox import Outbox
from carpool.transport.topic_admin import create_topic, partition_counts
from carpool.workflows.simulator import vector_for
from tests.rigs.cluster import eventually

EMBEDDING = {
    "url": "/v1/embeddings",
    "body": {"model": "sim-embed", "input": "{{ payload.text }}"},
    "into": "embedding",
}


def is_vector_of(text, numbers):
    return pack(numbers) == vector_for(text, 8)


class Piped:
    """A pipeline's topics. They have the cluster's prefix, and so are deleted with its own."""

    def __init__(self, cluster, name, partitions=3):
        self.cluster, self.name, self.partitions = cluster, name, partitions
        self.source, self.sink = (f"{cluster.topics.prefix}-{name}-{end}" for end in ("in", "out"))
        self._outbox = None

    def configure(self, **settings):
        """For the workers that start from now on."""
        own = {"from_topic": self.source, "to_topic": self.sink, "quiet_ms": 100} | settings
        self.cluster.configure(
            pipelines=self.cluster.values.get("pipelines", {}) | {self.name: own}
        )
        return self

    async def create(self, **config):
        connection = self.cluster.connection
        async with connection.admin() as admin:
            await create_topic(connection, admin, self.source, self.partitions, config)

            async def exists():
                return (await partition_counts(admin)).get(self.source)

            await eventually(exists)
        self._outbox = await self.cluster._stack.open(Outbox(connection))
        return self

    def send(self, key, value, headers=()):
        """`value`: bytes or None as they are, and anything else as JSON."""
        key = key.encode() if isinstance(key, str) else key
        value = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
        self._outbox.send(
            self.source, crc32(key or b"") % self.partitions, key, value, None, headers
        )

    async def flush(self):
        await self._outbox.flush()

    async def output(self, until=lambda records: True, timeout_s=60):
        async with asyncio.timeout(timeout_s):
            while True:
                async with self.cluster.connection.admin() as admin:
                    exists = (await partition_counts(admin)).get(self.sink)
                if until(records := await self.cluster.records(self.sink) if exists else []):
                    return records
                await asyncio.sleep(0.2)

    async def values(self, at_least):
        records = await self.output(lambda records: len(records) >= at_least)
        return [each.value and json.loads(each.value) for each in records]


class Versions:
    """Numbers each key's events in a header, which a tombstone can have too, and judges the output.

    `answer` says whether the field `into` is right for a text.
    """

    def __init__(self, answer=is_vector_of, into="embedding"):
        self._answer, self._into = answer, into
        self.sent = defaultdict(list)  # By key: each text, or None for a tombstone.

    def next(self, key, text):
        """The key, value and headers to send."""
        key = key.encode()
        self.sent[key].append(text)
        value = None if text is None else json.dumps({"text": text}).encode()
        return key, value, [("n", b"%d" % (len(self.sent[key]) - 1))]

    def numbers(self, records):
        """By key, the number of the event that each record is for."""
        found = defaultdict(list)
        for record in records:
            found[record.key].append(int(dict(record.headers)["n"]))
        return found

    def wrong(self, records):
        def is_right(record):
            text = self.sent[record.key][int(dict(record.headers)["n"])]
            if text is None or record.value is None:
                return text is record.value
            return self._answer(text, json.loads(record.value)[self._into])

        return [f"{each.key}: {(each.value or b'')[:80]}" for each in records if not is_right(each)]

    def out_of_order(self, records):
        return [f"{key}: {own}" for key, own in self.numbers(records).items() if own != sorted(own)]

    def behind(self, records):
        """The keys whose last record is not for their last event."""
        found = self.numbers(records)
        return [key for key, texts in self.sent.items() if found[key][-1:] != [len(texts) - 1]]
