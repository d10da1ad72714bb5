"""Limits, fairness and money on real Kafka, through restarts."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from carpool.workflows.simulator import drop_connection, openai_error, send_frames, stream_frames
from tests.dispatch.rig import most_within
from tests.rigs.cluster import CHAT, chat, eventually

DOLLAR_A_CALL = {"*": {"call": 1}}


@pytest.fixture
def tenants(monkeypatch):
    for name in ("bulk", "chat"):
        monkeypatch.setenv(f"{name.upper()}_KEY", f"key-of-{name}")
    return {name: {"api_key_env": f"{name.upper()}_KEY"} for name in ("bulk", "chat")}


def key_of(tenant):
    return {"authorization": f"Bearer key-of-{tenant}"}


def events(size, tenant, **fields):
    common = {"caller": "loader", "tenant": tenant, "url": CHAT, "timeout_s": 3000}
    return [common | {"id": str(n), "body": chat(f"bulk {n}", **fields)} for n in range(size)]


async def burst(cluster, size, name="Q", headers=None):
    asks = (cluster.post(CHAT, chat(f"{name} {n}"), headers) for n in range(size))
    return Counter(response.status for response in await asyncio.gather(*asks))


async def restart(cluster):
    await asyncio.gather(*(worker.stop() for worker in cluster.workers))
    cluster.workers.clear()
    await cluster.add_worker()


async def balance(cluster, headers=None):
    return (await cluster.get("/api/client/balance", headers)).json["balance"]


async def test_a_new_request_passes_another_tenants_backlog_of_10_000(carpool, provider, tenants):
    cluster = await carpool(workers=2, route={"rpm": 60}, tenants=tenants)
    await cluster.produce(*events(10_000, "bulk"))

    async def all_queued():
        waiting = sum(quota.waiting for each in await cluster.reports() for quota in each.quotas)
        return waiting + provider.stats.calls >= 10_000

    await eventually(all_queued)
    before = provider.stats.calls
    assert (await cluster.post(CHAT, chat("Mine"), key_of("chat"))).status == 200
    assert "Mine" in [call.prompt for call in provider.calls[before : before + 2]]


async def test_a_paused_backlog_past_the_memory_bound_holds_up_no_other(carpool, provider):
    async def hook(call, request):
        return openai_error(429, retry_after_s=900) if call.model == "gpt-4o-mini" else None

    async def parked():
        return sum(sum(each.backlog.values()) for each in await cluster.reports())

    provider.hook = hook
    cluster = await carpool(worker={"memory_mb": 1})
    await cluster.produce(*events(2000, "default", model="gpt-4o-mini"))
    await eventually(parked)
    assert await burst(cluster, 200) == {200: 200}
    assert await parked() > 1000 and provider.stats.throttled <= 16


async def test_two_workers_keep_to_the_calls_at_once_and_the_calls_a_day(carpool, provider):
    provider.latency_s = 0.05
    cluster = await carpool(workers=2, route={"max_concurrency": 3, "rpd": 50})
    assert await burst(cluster, 30) == {200: 30}
    assert len({call.headers["via"] for call in provider.calls}) == 2
    await restart(cluster)
    hasty = {"x-carpool-timeout-s": "60"}
    assert await burst(cluster, 30, "Later", hasty) == {200: 20, 429: 10}
    assert provider.stats.calls == 50 and provider.stats.peak_concurrency <= 3


async def test_a_budget_holds_across_workers_and_restarts(carpool, provider, tenants):
    tenants["bulk"] |= {"budget_usd": 10, "budget_period": "total"}
    cluster = await carpool(workers=2, tenants=tenants, prices=DOLLAR_A_CALL)
    assert (await balance(cluster, key_of("bulk")))["available_balance_usd"] == 10
    statuses = await burst(cluster, 50, headers=key_of("bulk"))
    assert statuses.keys() == {200, 402} and 10 <= statuses[200] == provider.stats.calls <= 12

    await restart(cluster)
    assert await burst(cluster, 5, "Later", key_of("bulk")) == {402: 5}
    assert await burst(cluster, 5, "Later", key_of("chat")) == {200: 5}
    own = await balance(cluster, key_of("bulk"))
    assert (own["spent_usd"], own["available_balance_usd"]) == (statuses[200], 0)
    assert own["low_balance"] and (await balance(cluster, key_of("chat")))["balance_usd"] is None
    assert (await cluster.get("/api/client/balance")).status == 401


async def test_a_stream_is_charged_for_though_it_reports_no_usage(carpool, provider):
    async def broken(call, request):
        await send_frames(call, request, stream_frames(call)[:3])
        await asyncio.sleep(0.05)
        return drop_connection(request)

    async def spent_over(usd):
        return (spent := (await balance(cluster))["spent_usd"]) > usd and spent

    cluster = await carpool(prices={"*": {"output": 10**6}})
    await cluster.post(CHAT, chat("Whole", stream=True))
    whole = await eventually(lambda: spent_over(0))
    assert whole == pytest.approx(provider.stats.completion_tokens, abs=1)
    provider.hook = broken
    await asyncio.gather(cluster.post(CHAT, chat("Cut", stream=True)), return_exceptions=True)
    assert await eventually(lambda: spent_over(whole)) == whole + 3


async def test_a_route_falls_back_while_its_providers_balance_is_spent(carpool, provider):
    account = {"balance": {"available_balance_usd": "0.00"}}

    async def state(request):
        return web.json_response(account)

    async def route():
        return (await cluster.post(CHAT, chat("Q", temperature=1))).headers["x-carpool-route"]

    async def is_back():
        return await route() == "main"

    async with RawTestServer(state) as bank:
        polled = {"url": str(bank.make_url("/")), "field": "balance.available_balance_usd"}
        at = {"base_url": f"{provider.url}/v1"}
        main = at | {"balance": polled | {"interval_s": 0.1}, "fallback": ["backup"]}
        cluster = await carpool(routes={"main": main, "backup": at})
        assert await route() == "backup"
        account["balance"]["available_balance_usd"] = 12.5
        await eventually(is_back)


@pytest.mark.long
async def test_the_days_calls_and_spend_outlive_kill_9(carpool, provider):
    async def recorded():
        return (await balance(cluster))["spent_usd"] == 6

    cluster = await carpool(workers=0, gateways=0, route={"rpd": 10}, prices=DOLLAR_A_CALL)
    doomed = await cluster.add_worker(process=True)
    await cluster.add_gateway()
    assert await burst(cluster, 6) == {200: 6}
    await eventually(recorded)
    await doomed.kill()
    await cluster.add_worker()
    assert await burst(cluster, 6, "Later", {"x-carpool-timeout-s": "60"}) == {200: 4, 429: 2}


@pytest.mark.long
@pytest.mark.timeout(240)
async def test_two_workers_at_60_rpm_make_at_most_60_calls_a_minute(carpool, provider):
    cluster = await carpool(workers=2, processes=True, route={"rpm": 60})
    assert await burst(cluster, 100) == {200: 100}
    assert most_within([call.started_at for call in provider.calls], 60) <= 60
