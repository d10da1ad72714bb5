"""A worker around the real core. Nothing happens in it until one of its steps is called."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from carpool.schemas.stored.answer import Answer
from carpool.schemas.stored.cache import Cache
from carpool.schemas.stored.control import Cluster
from carpool.schemas.stored.results import Mark, read_result
from carpool.streams.core.recovery.checkpoint import checkpoint
from carpool.streams.core.recovery.holdings import Holdings
from carpool.streams.core.recovery.kept import IndexLoader
from carpool.streams.core.recovery.logs import survey_requests
from carpool.streams.core.recovery.takeover import Takeover
from carpool.streams.core.state.context import WorkerContext
from carpool.streams.core.state.lanes import Memory
from carpool.streams.core.state.store import IndexLost, Store

from .calls import Dispatcher
from .log import Outbox, Reader, Turn, at_once


class Index:
    """In memory. Set `damaged`, and the next lookup finds that out."""

    def __init__(self, on_lost):
        self._on_lost, self._results, self._positions = on_lost, {}, {}
        self.damaged, self.changed, self.generation = False, False, 0

    def get(self, key):
        if self.damaged:
            self.damaged, self._results, self._positions = False, {}, {}
            self.generation += 1
            self._on_lost()
            raise IndexLost
        return self._results.get(key)

    def put(self, result, value):
        self._results[result.key] = read_result(value)

    def get_mark(self, key):
        return found if isinstance(found := self.get(key), Mark) else None

    def get_many(self, keys):
        return {key: found for key in keys if (found := self.get(key))}

    def put_block(self, block):
        self._results |= {each.key: each for each in block.answers()}

    def purge(self, purge):
        self._results = {
            key: each
            for key, each in self._results.items()
            if not (isinstance(each, Answer) and purge.covers(each))
        }

    def forget(self, partition):
        self._results = {
            k: each for k, each in self._results.items() if each.partition != partition
        }
        yield

    def positions(self):
        return self._positions

    def advance(self, positions, generation):
        if generation == self.generation:
            self._positions |= positions


async def _run_steps(steps):
    list(steps)


@dataclass
class Checkpoint:
    exact: bool = False
    succeeded: bool | None = None


class Worker:
    def __init__(self, driver, name, skew_s=0):
        self._driver, self._log, self._skew_s = driver, driver.log, skew_s
        self._topics, self._reader = driver.topics, Reader(driver.log)
        self.outbox = Outbox(driver.log, self.now)
        self.calls = Dispatcher(self, sent=driver.calls)
        self.holdings, self.callbacks = Holdings(), []
        self.partitions = self.holdings.held
        self.index, self.disturbed = Index(on_lost=self.holdings.make_cold), False
        self._takeovers = {}  # By partition.
        self._asked = self._running = None
        self.context = WorkerContext(
            settings=driver.settings,
            topics=driver.topics,
            planner=driver.planner,
            store=Store(Cache(2**24), self.index),
            memory=Memory(driver.memory),
            ids=(f"{name}-{number}" for number in count(1)),
            reply_partitions=dict.fromkeys(driver.settings.all_tenants, 1),
            transient_partitions=dict.fromkeys(driver.settings.all_tenants, 1),
            send=self.outbox.send,
            send_durably=self.outbox.send,
            dispatcher=self.calls,
            call_back=self.callbacks.append,
            observe=lambda record: None,
            warn=driver.warn,
            on_failure=lambda: None,
        )
        self._loader = IndexLoader(
            self.context, Cluster(), self.holdings, clock=self.now, run_steps=_run_steps
        )

    def now(self):
        return self._driver.now + self._skew_s

    def model(self, text):
        return self._driver.model(text)

    # Moves

    def take_over(self, number, warm=True):
        self._log.owners[number] = self
        takeover = self._takeovers[number] = Takeover(self.context, Cluster(), clock=self.now)
        commits = {number: self._log.committed(number)}
        at_once(takeover.run(self._reader, self.holdings, commits, rows_of=self._log.table))
        if warm:
            self.warm_up()

    def retake_failed(self):
        for number in [n for n, each in self.partitions.items() if not each.owned]:
            self.finish_checkpoint()
            self.outbox.deliver_all()
            self.disown(number, lease_until=self.now() + self.context.settings.grace_s)
            if self._log.owners[number] is self:
                self.take_over(number, warm=False)

    def warm_up(self):
        while self._loader.is_needed:
            for number in self._driver.numbers:
                if (place := (self._topics.kept, number)) in self.outbox.queues:
                    self.outbox.deliver(place)
            with suppress(IndexLost):  # A real index meets its damage when it is written to.
                self.index.get("")
            at_once(self._loader.warm_up(self._reader))

    def follow_results(self):
        for takeover in self._takeovers.values():
            for (topic, number), start in takeover.result_ends.items():
                records = self._log.records[topic, number]
                takeover.result_ends[topic, number] = len(records)
                takeover.take_in(topic, records[0 if self.disturbed else start :])

    def hand_over(self, number):
        """The planned way: lease what is running, write everything down, and let go."""
        until = self.now() + self.context.settings.grace_s
        self.partitions[number].leases.grant(until)
        self.checkpoint(exact=True)
        self.disown(number, lease_until=until)

    def disown(self, number, lease_until=0):
        del self._takeovers[number]
        self.holdings.keep_only(
            self.partitions.keys() - {number}, lease_until=lease_until, now=self.now()
        )

    # Steps

    def read(self, number, count=None):
        if self.disturbed:
            self.disturbed = False
            self._check_log()
        partition = self.partitions[number]
        records = self._log.records[self._topics.requests, number]
        if records := records[partition.position.next_offset :]:
            partition.take(records[:count], self.now())

    def _check_log(self):
        read = {number: each.position.landmarks for number, each in self.partitions.items()}
        surveys = at_once(survey_requests(self._reader, self.context, read, self.now()))
        for number, survey in surveys.items():
            self.partitions[number].rewind(survey.surviving, survey.restart_at, self.now())
            self.partitions[number].after_disturbance(self.now())

    def unpark(self):
        memory = self.context.memory
        for number, partition in self.partitions.items():
            for lane in list(partition.backlog.lanes):
                if memory.room(lane) > 0 and partition.may_unpark(lane):
                    offsets = sorted(partition.backlog.peek(lane))[:2]
                    records = at_once(self._reader.fetch(self._topics.requests, number, offsets))
                    partition.unpark(lane, records, self.now())

    def tick(self):
        for partition in self.partitions.values():
            partition.tick(self.now())
        self.holdings.end_leases(self.now())

    def call_back(self, failure=""):
        self.outbox.deliver_all()
        callback = self.callbacks.pop(0)
        if callback.output:  # Kafka takes it, but only a worker that is still the owner sends it.
            is_owner = all(self._log.owners[number] is self for number in self.partitions)
            failure = "" if is_owner else "put off"
        if failure == "put off" or not callback.is_wanted():
            return callback.on_put_off(self.now())
        if not failure:
            self._driver.called_back.append(callback)
        callback.on_tried(failure, self.now())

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
