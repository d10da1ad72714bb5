"""Prices, budgets and the provider's balance. On the jumping clock."""

import asyncio
import random
from collections import Counter

import pytest

from carpool.schemas.stored.account_names import budget_account, day_account, is_closed
from tests.dispatch.limiters import script
from tests.dispatch.rig import NOON, Provider, Reply, Rig, codes, completion, error, now, simulated

# A call of the provider below costs a cent, and about as much is held while it runs.
PRICES = {"m": {"input": 0, "output": 10}, "free": {}}
CENT = (10, 1000)
BALANCE = {"balance": {"url": "http://main/balance", "field": "left.usd", "interval_s": 10}}


def budget(usd, **rules):
    return {"prices": PRICES, "tenants": {"default": {"budget_usd": usd} | rules, "other": {}}}


async def spent(rig):
    await asyncio.sleep(1.5)
    return rig.workers[0].cluster.totals[budget_account("default", "month", rig.clock())]


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_a_burst_spends_the_budget_and_at_most_a_call_a_worker_more(seed, workers):
    provider = Provider(lambda _: Reply(after_s=random.choice((0.01, 1, 30))), tokens=CENT)
    async with Rig(provider, workers, **budget(2)) as rig:
        outcomes = Counter(codes(await rig.burst(1000)))
        assert outcomes.keys() == {"ok", "budget_exhausted"}
        assert 200 <= outcomes["ok"] == len(provider.calls) <= 200 + workers
        assert await spent(rig) == pytest.approx(outcomes["ok"] / 100)


@simulated
async def test_what_is_held_but_not_spent_goes_to_those_who_waited():
    async with Rig(Provider(tokens=(10, 10)), 2, **budget(0.05)) as rig:
        assert set(codes(await rig.burst(100))) == {"ok"}


@simulated
async def test_a_tenant_near_its_budget_holds_up_no_other():
    async with Rig(Provider(latency_s=30, tokens=CENT), **budget(0.02)) as rig:
        for _ in range(100):
            rig.send(priority=9)
        await rig.send(tenant="other")
        assert now() < 32


@simulated
async def test_a_budget_outlives_workers_and_begins_again_with_its_period():
    async with Rig(Provider(tokens=CENT), **budget(0.025, budget_period="day")) as rig:
        await rig.burst(3)
        await rig.workers[0].stop()
        await rig.add_worker()
        assert codes([await rig.send(), await rig.send({"model": "free"})]) == [
            "budget_exhausted",
            "ok",
        ]
        await rig.workers[0].stop()
        await asyncio.sleep(12 * 3600)
        await rig.add_worker()
        assert codes([await rig.send()]) == ["ok"]


@simulated
async def test_a_model_without_a_price_cannot_get_round_a_budget():
    async with Rig(Provider(), **budget(5)) as rig:
        requests = [rig.send({"model": "new"}, tenant=name) for name in ("default", "other")]
        assert codes(await asyncio.gather(*requests)) == ["forbidden", "ok"]


@simulated
async def test_refusals_are_free_but_broken_answers_and_unreported_usage_are_not():
    replies = error(429), error(500), completion("no JSON", CENT), completion("1" * 400, None)
    async with Rig(Provider(script(*replies)), **budget(5)) as rig:
        answer = await (request := rig.send({"response_format": {"type": "json_object"}}))
        assert [each.usd for each in request.attempts] == pytest.approx([0, 0, 0.01, 0.001])
        assert await spent(rig) == pytest.approx(answer.usd) == 0.011


@simulated
async def test_a_routes_daily_spend_sends_the_rest_to_the_fallback():
    main = {"usd_per_day": 0.095, "fallback": ["backup"]}
    async with Rig(provider := Provider(tokens=CENT), 2, main, {}, prices=PRICES) as rig:
        assert set(codes(await rig.burst(50))) == {"ok"}
    assert 10 <= provider.routes.count("main") <= 12


@simulated
async def test_a_spent_balance_admits_no_paid_call_until_it_is_topped_up():
    provider = Provider()
    provider.pages["/balance"] = Reply(body={"left": {"usd": "0.00"}})
    async with Rig(provider, main=BALANCE, prices=PRICES) as rig:
        assert codes([await rig.send()]) == ["quota_exhausted"] and not provider.calls
        assert codes([await rig.send({"model": "free"})]) == ["ok"]
        provider.pages["/balance"] = Reply(body={"left": {"usd": 5}})
        await asyncio.sleep(10)
        assert codes([await rig.send()]) == ["ok"]


@simulated
async def test_waiting_calls_move_to_the_fallback_when_the_balance_runs_out():
    provider = Provider()
    async with Rig(provider, 1, BALANCE | {"rpm": 6, "fallback": ["backup"]}, {}) as rig:
        provider.pages["/balance"] = Reply(body={"left": {"usd": -1}})
        await rig.burst(10)
        assert provider.routes == ["main"] + ["backup"] * 9 and now() < 12


@pytest.mark.parametrize("page", [Reply(500), Reply(body=[]), Reply(body={"left": {"usd": None}})])
@simulated
async def test_an_unreadable_balance_is_not_zero(page):
    provider = Provider()
    provider.pages["/balance"] = page
    async with Rig(provider, main=BALANCE) as rig:
        assert codes([await rig.send()]) == ["ok"]


def test_only_accounts_of_past_periods_are_closed():
    day = day_account("calls", "main", "a model", "Pacific/Honolulu", NOON)
    accounts = [day, *(budget_account("t", period, NOON) for period in ("month", "total"))]
    for days, closed in ((1, 0), (4, 1), (20, 2), (9999, 2)):
        assert sum(is_closed(each, NOON + days * 86_400) for each in accounts) == closed
