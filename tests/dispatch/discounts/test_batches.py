"""The Batch API on a moved clock: half price, once, and never late."""

import asyncio
import random

import pytest

from carpool.dispatch.provider.http import Lost
from carpool.workflows.simulator import PRICE, BatchRules, Simulator, openai_error, vector_for
from tests.dispatch.rig import now, simulated
from tests.rigs.cluster import CHAT, chat
from tests.rigs.documents import answers

from .rig import Shop

DAY_S = 86_400
TEXTS = [f"text {number:03}" for number in range(100)]
FULL_USD = 100 * 2 * PRICE["input"] / 1e6


@pytest.fixture(autouse=True)
def few_heartbeats(monkeypatch):
    """Or a simulated day would take seconds. There is one worker."""
    monkeypatch.setattr("carpool.streams.runtime.heartbeat.HEARTBEAT_S", 600)


def shop_with(route=(), values=(), **rules):
    simulator = Simulator(batch_rules=BatchRules(**{"takes_s": 600} | rules), latency_s=1)
    return Shop(simulator, main={"economy": "batch", **dict(route)}, **dict(values))


def embed(shop, texts=TEXTS, timeout_s=DAY_S, **options):
    bodies = ({"model": "sim-embed", "input": text} for text in texts)
    return [
        shop.post("/v1/embeddings", b, timeout_s=timeout_s, tier="economy", **options)
        for b in bodies
    ]


async def check_answers(requests, texts=TEXTS):
    assert [(await each).body for each in requests] == [vector_for(text, 8) for text in texts]


def stored(shop, kind):
    return [id for id in shop.simulator.account.objects if id.startswith(kind)]


async def check_tidy(shop):
    await asyncio.sleep(300)
    assert not stored(shop, "file")
    assert not shop.journal.written


@simulated
async def test_inputs_and_prompts_pay_half_and_leave_no_file():
    async with shop_with() as shop:
        asked = [
            shop.post(CHAT, chat("same", temperature=1), tier="economy", timeout_s=DAY_S)
            for _ in "ab"
        ]
        await check_answers(embed(shop))
        assert all([answers((await each).body.decode(), "same") for each in asked])
        assert len(stored(shop, "batch")) == 2
        assert all(attempt.tier == "batch" for each in shop.sent for attempt in each.attempts)
        assert shop.usd == pytest.approx(shop.simulator.stats.usd)
        await check_tidy(shop)


@simulated
async def test_tenants_have_batches_of_their_own():
    async with shop_with(values={"tenants": {"a": {}, "b": {}}}) as shop:
        await check_answers(embed(shop, tenant="a") + embed(shop, tenant="b"), TEXTS * 2)
        assert len(stored(shop, "batch")) == 2


@simulated
async def test_a_near_deadline_goes_in_no_batch():
    async with shop_with() as shop:
        await check_answers(embed(shop, timeout_s=600))
        assert now() < 10
        assert not stored(shop, "batch")


@pytest.mark.parametrize("cancelling_s", [500, 3 * DAY_S])
@simulated
async def test_a_batch_that_never_finishes_makes_nobody_late_even_under_a_slow_quota(cancelling_s):
    route = {"rpm": 0.01, "max_batch_inputs": 10}  # The ordinary calls take over 15 hours.
    async with shop_with(route, takes_s=1e12, window_s=1e12, cancelling_s=cancelling_s) as shop:
        await check_answers(embed(shop, timeout_s=2 * DAY_S))
        assert now() < 2 * DAY_S
        assert len(stored(shop, "batch")) >= 1
        assert shop.simulator.stats.usd == pytest.approx(FULL_USD)


@pytest.mark.parametrize(
    "rules", [{"takes_s": 2 * DAY_S, "cancelling_s": 500}, {"takes_s": 10_000, "window_s": 6000}]
)
@simulated
async def test_rows_that_ran_before_a_cancellation_or_an_expiry_are_not_paid_for_again(rules):
    async with shop_with(**rules) as shop:
        await check_answers(embed(shop))
        stats = shop.simulator.stats
        assert now() < DAY_S
        assert stats.inputs == 100
        assert shop.usd == pytest.approx(stats.usd)
        assert stats.usd < 0.8 * FULL_USD
        await check_tidy(shop)


@simulated
async def test_a_full_queue_gets_smaller_batches():
    async with shop_with(queue_tokens=70) as shop:
        await check_answers(embed(shop))
        assert shop.simulator.stats.usd == pytest.approx(FULL_USD / 2)
        await check_tidy(shop)


@simulated
async def test_a_provider_without_the_api_gets_ordinary_calls():
    async def lacks_it(call, request):
        return None if call.endpoint else openai_error(404)

    async with shop_with() as shop:
        shop.simulator.hook = lacks_it
        await check_answers(embed(shop))
        await check_answers(embed(shop, ["more"]), ["more"])
        assert now() < 10
        assert sum(not call.endpoint for call in shop.simulator.calls) == 1


@simulated
async def test_a_bad_input_fails_alone_with_the_providers_error():
    async with shop_with() as shop:
        bad, *good = embed(shop, ["", *TEXTS])
        await check_answers(good)
        assert (await bad).http_status == 400


@simulated
async def test_an_ordinary_duplicate_leaves_the_batch_and_its_row_is_still_counted():
    async with shop_with() as shop:
        first, *rest = embed(shop)
        await asyncio.sleep(100)
        began, first.urgent = now(), True
        shop.workers[0].dispatcher.submit(first)
        await first
        assert now() - began < 1.1
        await check_answers(rest, TEXTS[1:])
        await check_tidy(shop)
        assert len(shop.journal.unclaimed) == 1
        assert shop.usd == pytest.approx(shop.simulator.stats.usd)


@simulated
async def test_a_batch_that_nobody_waits_for_is_cancelled():
    async with shop_with(takes_s=DAY_S) as shop:
        asked = embed(shop)
        await asyncio.sleep(100)
        for each in asked:
            shop.workers[0].dispatcher.abort(each)
        await check_tidy(shop)
        assert shop.simulator.stats.inputs == 0


@simulated
async def test_a_batch_whose_partition_moves_during_a_poll_is_left_running():
    async with shop_with(takes_s=DAY_S) as shop:
        asked, paths = embed(shop), []
        await asyncio.sleep(100)

        async def move_away(method, path):
            paths.append(path)
            shop.journal.owned = False
            for each in asked:
                shop.workers[0].dispatcher.abort(each)

        shop.provider.after = move_away
        await asyncio.sleep(300)
        assert [path.startswith("/v1/batches/") for path in paths if "models" not in path] == [True]


@simulated
async def test_a_batch_stays_within_its_tenants_budget():
    async with shop_with(values={"tenants": {"default": {"budget_usd": FULL_USD / 10}}}) as shop:
        outcomes = [await each for each in embed(shop)]
        assert {each.error.code for each in outcomes if each.error} == {"budget_exhausted"}
        assert shop.simulator.stats.usd == pytest.approx(FULL_USD / 10, rel=0.1)


@pytest.mark.parametrize("seed", range(15))
@simulated
async def test_no_row_is_paid_for_twice_through_crashes_and_lost_replies(seed):
    troubles, crash = 6, asyncio.Event()

    async def after(method, path):
        nonlocal troubles
        is_poll = method == "GET" and path.startswith("/v1/batches/")
        if troubles and "models" not in path and random.random() < (0.03 if is_poll else 0.5):
            troubles -= 1
            if random.random() < 0.5:
                raise Lost("cut")
            crash.set()
            await asyncio.sleep(random.choice((0.01, 1)))

    async def crashing():
        while await crash.wait():
            await asyncio.sleep(random.choice((0, 0.03, 0.1)))
            await shop.crash()
            crash.clear()

    async with shop_with() as shop:
        shop.provider.after, task = after, asyncio.create_task(crashing())
        await check_answers(embed(shop))
        await asyncio.sleep(300)
        task.cancel()
        assert shop.simulator.stats.inputs == 100
        assert shop.simulator.stats.usd == pytest.approx(FULL_USD / 2)
        assert len(stored(shop, "batch")) == 1
        assert not shop.journal.written


@simulated
async def test_batches_leave_ordinary_calls_a_part_of_the_budget():
    values = {"tenants": {"default": {"budget_usd": FULL_USD / 4}}}
    async with shop_with(values=values, takes_s=20_000) as shop:
        embed(shop)
        await asyncio.sleep(5000)
        assert not (await shop.post("/v1/embeddings", {"model": "sim-embed", "input": "a"})).error
        assert now() < 5010


@simulated
async def test_a_duplicate_with_little_time_leaves_without_cancelling_the_batch():
    async with shop_with(takes_s=5000) as shop:
        first, *rest = embed(shop)
        await asyncio.sleep(100)
        first.soonest = shop.clock() + 600
        shop.workers[0].dispatcher.submit(first)
        await first
        assert now() < 700
        await check_answers(rest, TEXTS[1:])
        assert len(stored(shop, "batch")) == 1
