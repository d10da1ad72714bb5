"""Kafka, as far as the core can tell: ordered partitions, a compacted table and fenced commits."""

from collections import defaultdict, deque

from carpool.schemas.records import Made


class Log:
    def __init__(self, topics):
        self.topics = topics
        self.records = defaultdict(list)  # By topic and partition.
        self.table = defaultdict(dict)  # By partition.
        self.committed = defaultdict(int)
        self.owners = {}

    def append(self, topic, partition, key, value, timestamp_ms, headers=()):
        if topic != self.topics.journal:
            records = self.records[topic, partition]
            records.append(Made(partition, len(records), timestamp_ms, key, value, headers))
        elif value is None:
            self.table[partition].pop(key, None)
        else:
            self.table[partition][key] = value

    def all(self, topic):
        return [each for (name, _), run in self.records.items() if name == topic for each in run]


class Outbox:
    """Writes keep their order within a partition, and in no other way."""

    def __init__(self, log, clock):
        self._log, self._clock = log, clock
        self.queues = defaultdict(deque)
        self._sent = 0

    def send(self, topic, partition, key, value, timestamp_ms=None, headers=()):
        self._sent += 1
        record = key, value, timestamp_ms or int(self._clock() * 1000), headers
        self.queues[topic, partition].append((self._sent, record))

    def deliver(self, place, count=None):
        queue = self.queues[place]
        for _ in range(min(count or len(queue), len(queue))):
            self._log.append(*place, *queue.popleft()[1])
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
