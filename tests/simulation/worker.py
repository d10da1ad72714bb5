"""A worker around the real core. Nothing happens in it until one of its steps is called."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from carpool.schemas.stored.answer import read_answer
from carpool.schemas.stored.cache import Cache
from carpool.schemas.stored.control import Cluster
from carpool.streams.core.context import WorkerContext
from carpool.streams.core.recovery.checkpoint import checkpoint
from carpool.streams.core.recovery.resume import Stored, recover, stand_ins
from carpool.streams.core.recovery.takeover import load
from carpool.streams.core.state.answers import Answers, IndexLost
from carpool.streams.core.state.bookmark import Bookmark
from carpool.streams.core.state.journal import read_row
from carpool.streams.core.state.lanes import COLD, Memory

from .calls import Calls
from .log import Outbox, Turn


class Index(dict):
    def __init__(self, on_lost):
        self._on_lost, self.damaged = on_lost, False

    def get(self, key):
        if self.damaged:
            self.damaged = False
            self.clear()
            self._on_lost()
            raise IndexLost
        return super().get(key)

    def put(self, answer, value):
        self[answer.key] = read_answer(value)


@dataclass
class Checkpoint:
    exact: bool = False
    succeeded: bool | None = None


class Worker:
    def __init__(self, driver, name, skew_s=0):
        self._driver, self._log, self._skew_s = driver, driver.log, skew_s
        self._topics = driver.topics
        self.outbox, self.calls = Outbox(driver.log, self.now), Calls(self, driver.calls)
        self.partitions, self.leaving, self.callbacks = {}, {}, []
        self._followed = {}  # Where it has read to in `results` and `results.kept`.
        self._asked = self._running = None
        self.index, self.disturbed = Index(self._on_index_lost), False
        self.world = WorkerContext(
            settings=driver.settings,
            topics=driver.topics,
            planner=driver.planner,
            answers=Answers(Cache(2**24), self.index),
            memory=Memory(driver.memory),
            ids=(f"{name}-{number}" for number in count(1)),
            reply_partitions=dict.fromkeys(driver.settings.all_tenants, 1),
            send=self.outbox.send,
            send_durably=self.outbox.send,
            calls=self.calls,
            call_back=self.callbacks.append,
            observe=lambda record: None,
            warn=driver.warn,
            on_failure=lambda: None,
        )

    def now(self):
        return self._driver.now + self._skew_s

    # Moves

    def take_over(self, number, warm=True):
        log, topics = self._log, self._topics
        log.owners[number] = self
        for topic in (topics.results, topics.kept):
            self._followed[topic, number] = len(log.records[topic, number])
        self._load(topics.results, number)
        rows = {key: read_row(value) for key, value in log.table(number).items()}
        records = log.fetch(number, [offset for row in rows.values() for offset in row.missing()])
        records |= log.fetch(number, stand_ins(self.world.planner, rows.values(), records))
        stored = Stored(
            commit=log.committed(number),
            surviving=log.surviving(number, Bookmark.of(log.committed(number)).landmarks),
            restart_at=0,
            journal_end=len(log.records[topics.journal, number]),
            kept_end=len(log.records[topics.kept, number]),
            rows=rows,
            records=records,
        )
        self.partitions[number] = recover(self.world, number, stored, self.now())
        if warm:
            self.warm_up()

    def retake_failed(self):
        for number in [n for n, each in self.partitions.items() if not each.owned]:
            self.finish_checkpoint()
            self.outbox.deliver_all()
            self.leaving[self.partitions.pop(number)] = self.now() + self.world.settings.grace_s
            if self._log.owners[number] is self:
                self.take_over(number, warm=False)

    def _on_index_lost(self):
        for partition in self.partitions.values():
            partition.warm = False

    def warm_up(self):
        for partition in self.partitions.values():
            if not partition.warm:
                for number in self._driver.numbers:
                    if (place := (self._topics.kept, number)) in self.outbox.queues:
                        self.outbox.deliver(place)
                with suppress(IndexLost):  # A real load begins again if it meets damage.
                    self.index.get("")
                self._load(self._topics.kept, partition.number)
                partition.warm_up(self.now())

    def _load(self, topic, number):
        for record in self._log.records[topic, number]:
            load(self.world, Cluster(), record, kept=topic == self._topics.kept)

    def follow_results(self):
        for (topic, number), start in self._followed.items():
            start = 0 if self.disturbed else start
            records, partition = self._log.records[topic, number], self.partitions.get(number)
            self._followed[topic, number] = len(records)
            for record in records[start:] if partition else ():
                if partition.awaits(answer := read_answer(record.value)):
                    load(self.world, Cluster(), record, kept=topic == self._topics.kept)
                    partition.on_result(answer, self.now())

    def hand_over(self, number):
        """The planned way: lease what is running, write everything down, and let go."""
        until = self.now() + self.world.settings.grace_s
        self.partitions[number].lease(until)
        self.checkpoint(exact=True)
        self.disown(number, until)

    def disown(self, number, lease_until=0):
        partition = self.partitions.pop(number)
        partition.disown()
        self.leaving[partition] = lease_until

    # Steps

    def read(self, number, count=None):
        if self.disturbed:
            self.disturbed = False
            for each in self.partitions.values():
                each.rewind(self._log.surviving(each.number, each.landmarks), 0, self.now())
                each.after_disturbance(self.now())
        partition = self.partitions[number]
        records = self._log.records[self._topics.requests, number][partition.position :]
        if records:
            partition.take(records[:count], self.now())

    def unpark(self):
        memory = self.world.memory
        for number, partition in self.partitions.items():
            for lane in list(partition.backlog.lanes):
                if memory.room(lane) > 0 and (lane != COLD or partition.warm):
                    records = self._log.fetch(number, sorted(partition.backlog.peek(lane))[:2])
                    partition.unpark(lane, records, self.now())

    def tick(self):
        for partition in self.partitions.values():
            partition.tick(self.now())
        for partition, until in list(self.leaving.items()):
            partition.flights.disown()
            partition.audit.flush()
            if not partition.flights.by_key:
                del self.leaving[partition]
            for flight in list(partition.flights.by_key.values()) if self.now() >= until else ():
                self.calls.abort(flight)

    def call_back(self, failure=""):
        self.outbox.deliver_all()
        callback = self.callbacks.pop(0)
        if not callback.wanted():
            failure = "put off"
        elif not failure:
            self._driver.called_back.append(callback)
        callback.done(failure, self.now())

    # Checkpoints

    def ask_checkpoint(self):
        self._asked = self._asked or Checkpoint()
        return self._asked

    def step_checkpoint(self):
        if self._running is None:
            asked, self._asked = self.ask_checkpoint(), None
            partitions = list(self.partitions.values())
            steps = checkpoint(partitions, self, self.outbox, self.now(), asked.exact)
            self._running = asked, steps
        asked, steps = self._running
        try:
            steps.send(None)
        except StopIteration as end:
            asked.succeeded, self._running = end.value, None

    def finish_checkpoint(self):
        while self._running:
            self.step_checkpoint()
            self.outbox.deliver_all()

    def checkpoint(self, exact=False):
        asked = self.ask_checkpoint()
        asked.exact = exact
        while asked.succeeded is None:
            self.step_checkpoint()
            self.outbox.deliver_all()

    def write_row(self, partition, key, value):
        self.outbox.send(self._topics.journal, partition, key, value)

    async def flush_rows(self):
        await self.outbox.flush()

    def journal_end(self, partition):
        return self.outbox.ends[self._topics.journal, partition]

    async def commit(self, commits):
        await Turn()
        if any(self._log.owners[number] is not self for number in self.partitions):
            return False
        for number, commit in commits.items():
            if self._log.owners[number] is self:
                self._log.commits[number].append(commit)
        return True
