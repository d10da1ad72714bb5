"""Kafka, as far as the core can tell: ordered partitions, a compacted table and fenced commits."""

from collections import defaultdict, deque

from carpool.schemas.events.records import Made
from carpool.streams.core.state.bookmark import Commit


class Log:
    def __init__(self, topics):
        self.topics = topics
        self.records = defaultdict(list)  # By topic and partition.
        self.commits = defaultdict(list)  # By partition, oldest first.
        self.owners = {}

    def append(self, topic, partition, key, value, timestamp_ms, headers=()):
        records = self.records[topic, partition]
        records.append(
            Made(
                partition=partition,
                offset=len(records),
                timestamp=timestamp_ms,
                key=key,
                value=value,
                headers=headers,
            )
        )

    def committed(self, partition):
        return self.commits[partition][-1] if self.commits[partition] else Commit()

    def table(self, partition):
        rows = {each.key: each.value for each in self.records[self.topics.journal, partition]}
        return {key: value for key, value in rows.items() if value is not None}

    def fetch(self, partition, offsets):
        records = self.records[self.topics.requests, partition]
        return {at: records[at] if at < len(records) else None for at in offsets}

    def surviving(self, partition, landmarks):
        end, kept = len(self.records[self.topics.requests, partition]), list(landmarks)
        found = self.fetch(partition, [each.offset for each in kept if each.offset >= 0])
        while kept and not (kept[-1].offset < end and kept[-1].matches(found.get(kept[-1].offset))):
            kept.pop()
        return kept

    def all(self, topic):
        return [each for (name, _), run in self.records.items() if name == topic for each in run]


class Outbox:
    """Writes keep their order within a partition, and in no other way."""

    def __init__(self, log, clock):
        self._log, self._clock = log, clock
        self.queues = defaultdict(deque)
        self._sent = 0
        self.ends = {}

    def send(self, topic, partition, key, value, timestamp_ms=None, headers=()):
        self._sent += 1
        record = key, value, timestamp_ms or int(self._clock() * 1000), headers
        self.queues[topic, partition].append((self._sent, record))

    def deliver(self, place, count=None):
        queue = self.queues[place]
        for _ in range(min(count or len(queue), len(queue))):
            self._log.append(*place, *queue.popleft()[1])
            self.ends[place] = len(self._log.records[place])
        if not queue:
            del self.queues[place]

    def deliver_all(self):
        for place in list(self.queues):
            self.deliver(place)

    async def flush(self):
        sent = self._sent
        await Turn()
        while any(queue[0][0] <= sent for queue in self.queues.values()):
            await Turn()


class Turn:
    """Hands control back to whoever steps the coroutine, who may then crash it."""

    def __await__(self):
        yield
