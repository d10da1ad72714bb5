"""Flex is asked for while there is time, and its refusals are nobody else's concern."""

import asyncio

import pytest

from carpool.workflows.simulator import Simulator, openai_error
from tests.dispatch.rig import now, simulated
from tests.rigs.cluster import CHAT, chat
from tests.rigs.documents import APIS

from .rig import Shop


def shop_with(flex, route=(), backup=None, **settings):
    return Shop(
        Simulator(flex=flex, latency_s=1, **settings),
        main={"economy": "flex", **dict(route)},
        backup=backup,
    )


def tiers(shop):
    return [call.body.get("service_tier") for call in shop.simulator.calls if call.status == 200]


@simulated
async def test_only_economy_requests_that_name_no_tier_ask_for_flex():
    async with shop_with("open") as shop:
        half = await shop.post(CHAT, chat("a"), tier="economy")
        whole = await shop.post(CHAT, chat("b"))
        await shop.post(CHAT, chat("c", service_tier="default"), tier="economy")
        await shop.post(CHAT, chat("d", service_tier=None), tier="economy")
        assert tiers(shop) == ["flex", None, "default", "flex"]
        assert half.usd == pytest.approx(whole.usd / 2)


@pytest.mark.parametrize("name", ["OpenAI before 5.6", "Gemini"])
@simulated
async def test_refusals_neither_pause_nor_slow_ordinary_calls(name):
    api = APIS[name]
    async with shop_with("full", api.route("http://main")) as shop:
        waiting = [shop.question(api, "d", f"q{n}", tier="economy") for n in range(100)]
        for n in range(60):
            began = now()
            await shop.question(api, "d", f"ordinary {n}")
            assert now() - began < 1.1
        refused = len(shop.simulator.calls) - 60
        shop.simulator.flex = "open"
        assert not any([(await each).error for each in waiting])
        assert sum(call.tier == "flex" for call in shop.simulator.calls) == 100
        assert refused < 120


@simulated
async def test_a_backlog_falls_back_early_enough_for_a_slow_quota():
    async with shop_with("full", {"rpm": 30}) as shop:
        began = now()
        asked = [shop.post(CHAT, chat(f"q{n}"), tier="economy", timeout_s=1200) for n in range(400)]
        assert not any([(await each).error for each in asked])
        assert now() - began < 1200
        assert len(tiers(shop)) == 400
        assert "flex" not in tiers(shop)


@simulated
async def test_the_fall_back_names_the_ordinary_tier():
    async with shop_with("full") as shop:
        began = now()
        await shop.post(CHAT, chat("a"), tier="economy")
        assert 200 < now() - began < 400
        assert tiers(shop) == ["default"]


@simulated
async def test_a_model_without_flex_is_answered_and_not_asked_again():
    async with shop_with("unsupported") as shop:
        for prompt in "ab":
            assert not (await shop.post(CHAT, chat(prompt), tier="economy")).error
        assert [call.status for call in shop.simulator.calls] == [400, 200, 200]


@simulated
async def test_a_bad_request_gets_the_providers_error_and_flex_stays_in_use():
    async with shop_with("open", {"economy": ["flex", "batch"]}) as shop:
        shop.simulator.hook = lambda call, _: asyncio.sleep(0, openai_error(400, "Too long."))
        answer = await shop.post(CHAT, chat("a"), tier="economy", timeout_s=86_400)
        assert (answer.http_status, len(shop.simulator.calls)) == (400, 2)
        shop.simulator.hook = None
        await shop.post(CHAT, chat("b"), tier="economy")
        assert tiers(shop) == ["flex"]


async def never_answer_flex(call, request):
    if call.body.get("service_tier") == "flex":
        await asyncio.Event().wait()


@simulated
async def test_a_flex_call_that_hangs_is_abandoned_in_time_and_counted_as_billed():
    async with shop_with("open", hook=never_answer_flex) as shop:
        began, request = now(), shop.post(CHAT, chat("a"), tier="economy")
        assert not (await request).error
        assert now() - began < 400
        abandoned, _ = request.attempts
        assert (abandoned.tier, abandoned.estimated, abandoned.usd > 0) == ("flex", True, True)


@pytest.mark.parametrize(
    "settings", [{"flex": "full"}, {"flex": "open", "hook": never_answer_flex}]
)
@simulated
async def test_an_ordinary_duplicate_ends_the_wait(settings):
    async with shop_with(**settings) as shop:
        request = shop.post(CHAT, chat("a"), tier="economy")
        await asyncio.sleep(30)
        began, request.urgent = now(), True
        shop.workers[0].dispatcher.submit(request)
        assert not (await request).error
        assert now() - began < 1.1


@simulated
async def test_a_call_on_a_fallback_without_flex_is_never_abandoned():
    async def down_at_first(call, request):
        return openai_error(401) if call.number == 1 else None

    async with shop_with("open", {"fallback": ["backup"]}, backup={}, hook=down_at_first) as shop:
        shop.simulator.latency_s = 400
        assert not (await shop.post(CHAT, chat("a"), tier="economy")).error
        assert len(shop.simulator.calls) == 2


async def backlog(shop, size):
    """They come one after another, so the first, which are running, have the first deadlines."""
    asked = []
    for n in range(size):
        asked.append(shop.post(CHAT, chat(f"q{n}"), tier="economy"))
        await asyncio.sleep(0.005)
    assert not any([(await each).error for each in asked])
    return [attempt.result for each in asked for attempt in each.attempts]


@pytest.mark.parametrize("size", [300, 500])
@simulated
async def test_a_backlog_abandons_no_flex_call_that_will_be_in_time(size):
    async with shop_with("open", {"rpm": 120}) as shop:
        shop.simulator.latency_s = 30
        assert await backlog(shop, size) == ["answered"] * size
        assert "flex" in tiers(shop)


@pytest.mark.parametrize("size", [100, 300, 500, 1000])
@simulated
async def test_a_backlog_is_in_time_when_every_flex_call_hangs(size):
    async with shop_with("open", {"rpm": 120}, hook=never_answer_flex) as shop:
        await backlog(shop, size)
        assert now() < 600


@simulated
async def test_flex_that_is_too_slow_is_left_to_requests_with_more_time_and_tried_again_later():
    async with shop_with("open", hook=never_answer_flex) as shop:
        assert "cancelled" in await backlog(shop, 10)
        shop.simulator.hook = None
        await shop.post(CHAT, chat("soon"), tier="economy")
        await shop.post(CHAT, chat("patient"), tier="economy", timeout_s=86_400)
        await asyncio.sleep(3601)
        await shop.post(CHAT, chat("later"), tier="economy")
        assert tiers(shop)[-3:] == [None, "flex", "flex"]
