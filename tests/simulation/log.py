"""Kafka, as far as the core can tell: ordered partitions, a compacted table and fenced commits."""

from collections import defaultdict, deque

from carpool.schemas.events.records import Made
from carpool.streams.core.state.position import Commit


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

    def all(self, topic):
        return [each for (name, _), run in self.records.items() if name == topic for each in run]


class Reader:
    """Reads the log for the real recovery code. It never has to wait."""

    def __init__(self, log):
        self._records = log.records

    async def beginnings(self, topic, partitions):
        return dict.fromkeys(partitions, 0)

    async def ends(self, topic, partitions):
        return {number: len(self._records[topic, number]) for number in partitions}

    async def offsets_at(self, topic, times):
        offsets = {}
        for number, moment in times.items():
            records = self._records[topic, number]
            later = (each.offset for each in records if each.timestamp >= int(moment * 1000))
            offsets[number] = next(later, len(records))
        return offsets

    async def scan(self, topic, starts, ends, join=True):
        for number, start in starts.items():
            if run := self._records[topic, number][start : ends[number]]:
                yield run

    async def fetch(self, topic, partition, offsets):
        return {offset: self._at(topic, partition, offset) for offset in offsets}

    async def records_at(self, topic, offsets):
        found = {number: self._at(topic, number, offset) for number, offset in offsets.items()}
        return {number: record for number, record in found.items() if record}

    async def surviving(self, topic, read):
        return {number: self._surviving(topic, number, list(read[number])) for number in read}

    def _surviving(self, topic, number, landmarks):
        end = len(self._records[topic, number])
        while landmarks:
            last = landmarks[-1]
            if last.offset < end and last.matches(self._at(topic, number, last.offset)):
                break
            landmarks.pop()
        return landmarks

    def _at(self, topic, number, offset):
        records = self._records[topic, number]
        return records[offset] if 0 <= offset < len(records) else None


def at_once(coroutine):
    """The result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("It waited")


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
