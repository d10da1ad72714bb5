"""The bulk of the load: plain events, mostly duplicates, written straight to Kafka."""

import asyncio
import time
from itertools import count

import msgspec
import orjson

from carpool.schemas.events.topics import partition_of
from carpool.transport.outbox import Outbox
from carpool.transport.reader import Reader
from carpool.transport.session import Session
from carpool.transport.tasks import end
from tests.chaos.evidence import exchanges
from tests.chaos.stage import TENANTS
from tests.rigs.cluster import CHAT, chat, said

CALLER = "flood"
_EVENT = b'{"v":1,"id":"%b","caller":"flood","tenant":"%b","timeout_s":%d,"url":"%b","body":%b}'
_BATCH = 200


class Reply(msgspec.Struct):
    id: str
    status: str
    error: dict = {}
    body: msgspec.Raw = msgspec.Raw(b"null")


class Flood:
    """Each request's id is `tenant.prompt.serial.temperature`, so a reply needs no lookup.

    `sampled` is the share that has a temperature, and so may not share an answer.
    """

    def __init__(self, cluster, checker, random, *, duplicates=50, sampled=0, timeout_s=7200):
        self._cluster, self._checker, self._random = cluster, checker, random
        self._duplicates, self._timeout_s = duplicates, timeout_s
        self._sampled, self._serials = sampled, count()
        self.sent = self.replies = 0

    async def __aenter__(self):
        connection = self._cluster.connection
        async with Session() as session:
            self._outbox = await session.open(Outbox(connection))
            self._reader = await session.open(Reader(connection, following=True))
            self._reading = asyncio.create_task(self._read())
            session.push_async_callback(end, self._reading)
            self._stack = session.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
        if not self._reading.cancelled():
            self._reading.result()

    async def run(self, per_s=None, window=None, pace=lambda: 1):
        """For ever: at `per_s` times `pace()`, or as replies come, with `window` outstanding."""
        last, owed = time.monotonic(), 0
        while True:
            if per_s:
                now = time.monotonic()
                last, owed = now, owed + (now - last) * per_s * pace()
            else:
                owed = window - len(self._checker.waiting)
            await self.send(count := min(int(owed), 25 * _BATCH))
            owed -= count
            await asyncio.sleep(0.01)

    async def send(self, requests):
        """Each batch goes to any partition, so that most of it must be forwarded."""
        cluster, random = self._cluster, self._random
        for start in range(0, requests, _BATCH):
            partition, names = random.randrange(cluster.settings.kafka.partitions), []
            for _ in range(min(_BATCH, requests - start)):
                serial = next(self._serials)
                number, tenant = serial // self._duplicates, random.choice(TENANTS)
                if self._duplicates > 1:  # Some join a flight, and some find its answer.
                    number -= int(random.expovariate(0.05))
                temperature = int(random.random() < self._sampled)
                prompt, name = f"flood {number}", f"{tenant}.{number}.{serial}.{temperature}"
                self._checker.asked(tenant, prompt, alone=name * temperature)
                names.append(name)
                body = orjson.dumps(chat(prompt, temperature=temperature))
                fields = name.encode(), tenant.encode(), self._timeout_s, CHAT.encode(), body
                self._outbox.send(cluster.topics.requests, partition, None, _EVENT % fields)
            self._checker.sent("kafka", names)
            self.sent += len(names)
        await self._outbox.flush()

    async def _read(self):
        topics, decode = self._cluster.topics, msgspec.json.Decoder(Reply).decode
        own = partition_of(CALLER, self._cluster.settings.kafka.partitions)
        tenants = {topics.replies(tenant): tenant for tenant in TENANTS}
        async for topic, run in self._reader.follow({(topic, own): 0 for topic in tenants}):
            for record in run:
                if record.key == b"flood":
                    exchanges.set([(topic, own, record.offset, record.value)])
                    self._judge(decode(record.value), tenants[topic])
            await asyncio.sleep(0)

    def _judge(self, reply, tenant):
        self.replies += 1
        asker, number, _, temperature = reply.id.split(".")
        if asker != tenant:
            self._checker.crossed(reply.id, f"the reply is on the topic of {tenant}")
        elif reply.status != "ok":
            self._checker.failed(reply.id, reply.error["code"])
        else:
            text = said(orjson.loads(bytes(reply.body)))
            alone = reply.id * int(temperature)
            self._checker.answered(reply.id, tenant, f"flood {number}", text, alone=alone)
