"""The dispatcher's rig in front of the simulator, with no sockets, and a journal in memory."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
from multidict import CIMultiDict
from yarl import URL

from carpool.schemas.events import wire
from carpool.schemas.stored.discounts import BatchEntry
from carpool.workflows.simulator import PRICE
from tests.dispatch.rig import Request, Rig, now
from tests.rigs.documents import request_for


class Wire:
    """Stands in for `Http`. `after` sees each call once the provider has acted, and may raise."""

    def __init__(self, simulator):
        self.simulator, self.after = simulator, None

    async def close(self):
        pass

    @asynccontextmanager
    async def open(self, url, headers, body, connect_s=0, read_s=0, method=None):
        async def read():
            return body or b""

        async def chunks():
            for start in range(0, len(response.body), 5000):
                yield response.body[start : start + 5000]

        async def whole(max_bytes):
            return response.body

        await asyncio.sleep(random.uniform(0.001, 0.005))
        address, method = URL(url), method or ("GET" if body is None else "POST")
        request = SimpleNamespace(
            path=address.path,
            query=address.query,
            headers=CIMultiDict(headers),
            method=method,
            transport=SimpleNamespace(is_closing=lambda: False),
            read=read,
        )
        response = await self.simulator.handle(request)
        if self.after:
            await self.after(method, address.path)
        yield SimpleNamespace(
            status=response.status,
            headers=response.headers,
            request_id="",
            chunks=chunks(),
            read=whole,
        )


class Journal:
    """One partition's. `durable` is what a crash would leave."""

    def __init__(self):
        self.owned = self.ready = True
        self.written, self.durable, self.unclaimed = {}, {}, []

    def write(self, entry, now):
        self.written[entry.name] = msgspec.msgpack.encode(entry)

    def erase(self, entry):
        self.written.pop(entry.name, None)

    def audit_unclaimed(self, entry, attempt, now):
        self.unclaimed.append(attempt)


class Shop(Rig):
    def __init__(self, simulator, workers=1, main=(), **values):
        super().__init__(Wire(simulator), workers, main, prices={"*": PRICE}, **values)
        self.simulator, self.journal, self.sent = simulator, Journal(), []

    async def add_worker(self):
        await super().add_worker()
        self.workers[-1].dispatcher.desk._around.checkpoint = self._checkpoint

    async def _checkpoint(self):
        journal = self.journal
        written = dict(journal.written)
        await asyncio.sleep(0.05)
        journal.durable = written
        return True

    async def crash(self):
        """Kill the worker. Another takes over its batches, and the calls that have no answer."""
        former, unanswered = self.journal, [each for each in self.sent if not each.done.done()]
        await self.workers[0].stop(killed=True)
        await self.add_worker()
        self.journal = Journal()
        self.journal.written, self.journal.durable = dict(former.durable), dict(former.durable)
        dispatcher = self.workers[0].dispatcher
        for stored in former.durable.values():
            entry = msgspec.msgpack.decode(stored, type=BatchEntry)
            dispatcher.desk.batches.resume(entry, self.journal)
        for old in unanswered:
            self.sent.remove(old)
            self._submit(old.plan, key=old.key, soonest=old.soonest, worker=0, done=old.done)

    def post(self, url, body, worker=0, timeout_s=600, **options):
        options = wire.write_options({"url": url, "timeout_s": timeout_s} | options)
        plan = self.planner.plan(options, json.dumps(body).encode())
        key = plan.key("caller", str(len(self.sent)))
        return self._submit(plan, key=key, soonest=self.clock() + timeout_s, worker=worker)

    def _submit(self, plan, *, worker, **fields):
        priority = plan.resolved.priority
        request = Request(id="r", plan=plan, priority=priority, journal=self.journal, **fields)
        self.sent.append(request)
        self.workers[worker % len(self.workers)].dispatcher.submit(request)
        return request

    def question(self, api, document, question, **options):
        worker = random.randrange(len(self.workers))
        return self.post(*request_for(api, document, question), worker=worker, **options)

    async def direct(self, api, document, question):
        url, body = request_for(api, document, question)
        headers = {"anthropic-version": "2023-06-01"}
        async with self.provider.open(url, headers, json.dumps(body).encode()) as response:
            assert response.status == 200

    async def measure(self, ask, work, clients=64):
        """The bill and the time, when so many clients each ask one question after another."""
        pending, began = iter(work), now()

        async def client():
            for document, question in pending:
                await ask(document, question)

        self.simulator.reset()
        await asyncio.gather(*(client() for _ in range(clients)))
        return self.simulator.stats.usd, now() - began

    @property
    def usd(self):
        """What Carpool says that it has spent."""
        attempts = [attempt for call in self.sent for attempt in call.attempts]
        return sum(each.usd for each in attempts + self.journal.unclaimed)
