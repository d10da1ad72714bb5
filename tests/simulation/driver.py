"""Feeds the core, moves its clock, and shows what callers and the provider would see."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import msgspec

from carpool.schemas.dialects.embedding import unpack
from carpool.schemas.events import wire
from carpool.schemas.events.columns import read_column_reply
from carpool.schemas.events.topics import Topics
from carpool.schemas.planning.planner import Planner
from carpool.schemas.settings.models import Settings
from carpool.schemas.stored.audit import read_audit, read_dead_letter
from carpool.streams.core.flights.children import BROKEN
from carpool.workflows.simulator import vector_for
from tests.rigs.cluster import CHAT, chat

from .calls import DIMENSIONS
from .log import Log
from .worker import Worker

START = 1_800_000_000.0


class Injected(Exception):
    """Stands for a bug. Any other exception fails the test."""


@dataclass(eq=False)
class Sent:
    driver: "Driver"
    event: dict
    at: float

    @property
    def tenant(self):
        return self.event.get("tenant", "default")

    @property
    def replies(self):
        """Each with the time at which it was sent."""
        return self.driver.replies()[self.tenant, self.event["caller"], self.event["id"]]

    @property
    def reply(self):
        """The first final reply with all its parts, as a client would put it together."""
        parts = wire.Parts()
        for _, reply in self.replies:
            if reply.status == "part":
                parts.add(reply)
            else:
                return parts.whole(reply) or wire.failure(BROKEN)
        return None

    @property
    def outcome(self):
        reply = self.reply
        return reply and (reply.error.code if reply.error else reply.served)

    @property
    def answer(self):
        return json.loads(self.reply.content)


def _as_reply(column):
    """As if it were the reply to an ordinary request, with each input's `served` in its row."""
    if column.failures:
        reply = wire.read_reply(column.failures[min(column.failures)])
        reply.id = column.id
        return reply
    rows = [{"embedding": unpack(each.packed), "served": each.served} for each in column.cells]
    body = msgspec.Raw(wire.encode({"data": rows}))
    return wire.WireReply(v=1, id=column.id, caller="", status="ok", body=body)


class Driver:
    def __init__(self, partitions=1, memory=2**28, **values):
        routes = {"main": {"base_url": "http://127.0.0.1/v1", "allow_state": True}}
        values = {"routes": routes, "kafka": {"partitions": partitions}} | values
        self.settings = Settings.model_validate(values)
        self.planner, self.topics = Planner(self.settings.policy()), Topics("carpool")
        self.now, self.memory, self.log = START, memory, Log(self.topics)
        self.numbers = range(partitions)
        self.calls, self.called_back, self.workers, self.warnings = [], [], [], []
        self._ids, self._read = count(1), defaultdict(int)
        self._replies = defaultdict(list)
        self.model = lambda text: vector_for(text, DIMENSIONS)
        self.restart()

    def warn(self, event, exc_info=None, **fields):
        if exc_info and not isinstance(exc_info, Injected):
            raise exc_info
        self.warnings.append(event)

    def new_worker(self, skew_s=0):
        self.workers.append(worker := Worker(self, f"w{next(self._ids)}", skew_s))
        return worker

    def write(self, event, partition=0):
        event = {"id": f"r{next(self._ids)}", "caller": "test"} | event
        value, at_ms = json.dumps(event).encode(), int(self.now * 1000)
        self.log.append(self.topics.requests, partition, None, value, at_ms)
        return Sent(self, event, self.now)

    def write_column(self, texts, tenant="default", **fields):
        """Those of the texts that belong to the first one's partition."""
        event = {"url": "/v1/embeddings", "tenant": tenant, "packed": "float"} | fields
        options = wire.write_options({"url": event["url"], "tenant": tenant})
        homes = [
            self.planner.plan(options, wire.encode({"model": "m", "input": text})).partition
            for text in texts
        ]
        own = [text for text, home in zip(texts, homes, strict=True) if home == homes[0]]
        return self.write(event | {"column": {}, "body": {"model": "m", "input": own}}, homes[0])

    def replies(self):
        for tenant in self.settings.all_tenants:
            topic = self.topics.transient(tenant)
            for record in self.log.records[topic, 0][self._read[topic] :]:
                reply = _as_reply(read_column_reply(record.value))
                seen = record.timestamp / 1000, reply
                self._replies[tenant, record.key.decode(), reply.id].append(seen)
            self._read[topic] = len(self.log.records[topic, 0])
            records = self.log.records[self.topics.replies(tenant), 0]
            for record in records[self._read[tenant] :]:
                reply = wire.read_reply(record.value)
                assert record.key == reply.caller.encode()
                for request_id in (reply.id, *reply.also):
                    seen = record.timestamp / 1000, reply
                    self._replies[tenant, reply.caller, request_id].append(seen)
            self._read[tenant] = len(records)
        return self._replies

    def cut(self, topic, partition, count):
        """The log loses its last records. `offsets` stands for the group's commits."""
        if topic == "offsets":
            del self.log.commits[partition][-count:]
            return
        self.replies()
        del self.log.records[topic, partition][-count:]
        for tenant in self.settings.all_tenants:
            transient = self.topics.transient(tenant)
            self._read[tenant] = len(self.log.records[self.topics.replies(tenant), 0])
            self._read[transient] = len(self.log.records[transient, 0])

    def audit(self):
        for worker in self.workers:
            worker.checkpoint()
        return [read_audit(each.value) for each in self.log.all(self.topics.audit)]

    def dead_letters(self):
        return [read_dead_letter(each.value) for each in self.log.all(self.topics.dead_letters)]

    # For scenarios: each of these runs everything until only the provider is awaited.

    def submit(self, body, url=CHAT, **fields):
        sent = self.write(
            {"url": url, "body": chat(body) if isinstance(body, str) else body} | fields
        )
        self.settle()
        return sent

    def submit_column(self, texts, **fields):
        sent = self.write_column(texts, **fields)
        self.settle()
        return sent

    def send(self, **event):
        sent = self.write(event)
        self.settle()
        return sent

    def advance(self, seconds):
        self.now += seconds
        self.settle()

    def answer(self, fails=False):
        """Let every running call go on to its end."""
        for worker in self.workers:
            for call in list(worker.calls.running):
                while call in worker.calls.running:
                    worker.calls.advance(call, fails)
        self.settle()

    def restart(self):
        """Kill every worker, and let a new one take all partitions."""
        self.workers.clear()
        self._take_all()

    def move(self):
        for worker in self.workers:
            for number in list(worker.partitions):
                worker.hand_over(number)
        self._take_all()

    def _take_all(self):
        worker = self.new_worker()
        for number in self.numbers:
            worker.take_over(number)
        self.settle()

    def settle(self):
        before = None
        while before != (before := self._progress()):
            for worker in self.workers:
                self._run(worker)

    def _progress(self):
        parked = [
            sum(p.backlog.counts.values()) for w in self.workers for p in w.partitions.values()
        ]
        return sum(map(len, self.log.records.values())), len(self.calls), parked

    def _run(self, worker):
        worker.retake_failed()
        worker.warm_up()
        worker.tick()
        worker.follow_results()
        for number in worker.partitions:
            worker.read(number)
        worker.unpark()
        for call in list(worker.calls.queued):
            worker.calls.start(call)
        for call in [each for each in worker.calls.running if each.cancelled or not each.number]:
            if not call.cancelled:
                worker.checkpoint()
            worker.calls.advance(call)
        worker.outbox.deliver_all()
