"""Requests that share nothing may go to any partition."""

import asyncio
from collections import Counter

from tests.rigs.cluster import chat, said


async def test_a_burst_reaches_every_partition_once_and_is_answered_transiently(carpool, provider):
    cluster = await carpool(gateways=0)
    client = await cluster.client()
    bodies = [chat(f"question {number}", temperature=1) for number in range(128)]

    replies = await asyncio.gather(*map(client.chat, bodies))

    assert all(f"question {n}" in said(reply.body) for n, reply in enumerate(replies))
    requests = await cluster.records(cluster.topics.requests)
    assert Counter(record.partition for record in requests) == dict.fromkeys(range(4), 32)
    assert len(await cluster.records(cluster.topics.transient("default"))) == len(bodies)
    assert await cluster.replies() == []


async def test_one_at_a_time_they_take_turns(carpool):
    cluster = await carpool(gateways=0)
    client = await cluster.client()

    for _ in range(8):
        await client.chat(chat("the same question", temperature=1))

    requests = await cluster.records(cluster.topics.requests)
    assert Counter(record.partition for record in requests) == dict.fromkeys(range(4), 2)
