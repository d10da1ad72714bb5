"""Pools, tenants' limits and lessons on real Kafka, with two workers."""

import asyncio

from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import CHAT, chat, eventually

RESPONSES = "/v1/responses"


async def test_a_pool_shares_duplicates_and_sends_a_follow_up_to_its_account(carpool, provider):
    async with Simulator() as second:
        # The first has room for one call a worker at most.
        routes = {
            "first": {"base_url": f"{provider.url}/v1", "pool": "p", "rpm": 0.1},
            "second": {"base_url": f"{second.url}/v1", "pool": "p"},
        }
        cluster = await carpool(workers=2, routes=routes)
        asks = (cluster.post(CHAT, chat(f"Q{number % 10}")) for number in range(100))
        assert {each.status for each in await asyncio.gather(*asks)} == {200}
        assert provider.stats.calls + second.stats.calls == 10 and provider.stats.calls in (1, 2)

        made = await cluster.post(RESPONSES, {"model": "sim-chat", "input": "Hi"})
        body = {"model": "sim-chat", "input": "Go on", "previous_response_id": made.json["id"]}
        followed = await cluster.post(RESPONSES, body)
        assert followed.status == 200
        assert {each.headers["x-carpool-route"] for each in (made, followed)} == {"second"}


async def test_a_tenants_limit_holds_and_lessons_outlive_the_workers(carpool, provider):
    async def is_stored():
        return any(
            b'"Lessons"' in each.key for each in await cluster.records(cluster.topics.control)
        )

    provider.latency_s, provider.calls_per_s, provider.rate_headers = 0.05, 1000, True
    cluster = await carpool(workers=2, tenants={"default": {"max_concurrency": 2}})
    asks = (cluster.post(CHAT, chat(f"Q{number}")) for number in range(30))
    assert {each.status for each in await asyncio.gather(*asks)} == {200}
    assert provider.stats.peak_concurrency <= 2

    await eventually(is_stored)
    await asyncio.gather(*(worker.stop() for worker in cluster.workers))
    cluster.workers.clear()
    provider.rate_headers = False
    worker = await cluster.add_worker()
    assert (await cluster.post(CHAT, chat("Later"))).status == 200
    (quota_queue,) = worker.parts.worker.dispatcher.quotas
    assert quota_queue.quota.stated.limits["requests"].limit == 60_000
