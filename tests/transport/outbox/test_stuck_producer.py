"""A producer that neither writes nor fails."""

import asyncio

from carpool.transport.outbox import Outbox, outbox
from carpool.transport.session import Session


async def test_it_is_replaced_and_its_records_are_written(carpool, monkeypatch):
    async def never_acknowledged(*_, **__):
        await asyncio.Future()

    cluster = await carpool(gateways=0)
    topic = cluster.topics.dead_letters
    async with Session() as session:
        own = await session.open(Outbox(cluster.connection))
        own.send(topic, 0, None, b"first")
        await own.flush()
        monkeypatch.setattr(outbox, "_LONGEST_TURN_S", 3)
        monkeypatch.setattr(own._producer, "write", never_acknowledged)
        own.send(topic, 0, None, b"second")
        await asyncio.wait_for(own.flush(), 60)

    assert list(dict.fromkeys(r.value for r in await cluster.records(topic))) == [
        b"first",
        b"second",
    ]
