"""Every kind of limit is found and used, with nothing set. On the jumping clock."""

import asyncio

import pytest

from tests.dispatch.limiters import played_by, script
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, now, simulated
from tests.rigs.zoo import Bucket, Slots, Unlimited
from tests.rigs.zoo_loads import keep_busy, scenarios, told_the_limit, work_in

ZOOS = {
    "usual": scenarios(),
    "slow answers": scenarios(per_s=3, slots=20, latency_s=2, phase_s=7),
    "few slots": scenarios(per_s=5, slots=3, latency_s=0.3, phase_s=52),
    "late in the window": scenarios(per_s=4.5, slots=12, latency_s=1, phase_s=38),
}
NAMES = pytest.mark.parametrize("name", ZOOS["usual"])
WORKERS = pytest.mark.parametrize("workers", [1, 2])
LONG = pytest.mark.long
RUNS = pytest.mark.parametrize(
    ("zoo", "seed"),
    [
        pytest.param(zoo, seed, marks=() if (zoo, seed) == ("usual", 0) else LONG)
        for zoo in ZOOS
        for seed in range(3)
    ],
)


async def figures_of(scenario, *, workers, limits, seed):
    provider = scenario.provider(seed=seed)
    async with Rig(Provider(played_by(provider)), workers, limits) as rig:
        return await keep_busy(rig.ask, provider, callers=scenario.callers, length_s=180)


@NAMES
@WORKERS
@RUNS
@simulated
async def test_with_nothing_set(name, workers, zoo, seed):
    figures = await figures_of(ZOOS[zoo][name], workers=workers, limits={}, seed=seed)
    assert figures["used %"] >= 90 and figures["429s %"] <= 5 and not figures["failures"]


@NAMES
@WORKERS
@RUNS
@simulated
async def test_with_the_limit_set(name, workers, zoo, seed):
    scenario = ZOOS[zoo][name]
    figures = await figures_of(scenario, workers=workers, limits=scenario.limits, seed=seed)
    assert figures["used %"] >= 95 and figures["429s %"] <= 1 and not figures["failures"]


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_two_workers_do_not_take_a_rate_for_one_call_at_once(seed):
    scenario = scenarios(per_s=3, latency_s=0.8)["no burst"]
    figures = await figures_of(scenario, workers=2, limits=scenario.limits, seed=seed)
    assert figures["used %"] >= 95


@simulated
async def test_the_calls_after_a_pause_are_not_closer_than_the_rest():
    provider = Bucket(per_s=15, burst=1)
    async with Rig(Provider(played_by(provider))) as rig:
        figures = await keep_busy(rig.ask, provider, callers=40, length_s=120)
    assert figures["used %"] >= 90


@NAMES
@simulated
async def test_the_direct_client_shows_that_each_capacity_is_there(name):
    scenario = ZOOS["usual"][name]
    provider = scenario.provider()

    async def send(body):
        await asyncio.sleep(0.002)
        status, after_s, _ = provider.call(now(), work_in(body))
        await asyncio.sleep(after_s)
        return status == 200

    ask = told_the_limit(send, provider)
    figures = await keep_busy(ask, provider, callers=scenario.callers, length_s=180)
    assert 95 <= figures["used %"] <= 100 and not figures["failures"]


@pytest.mark.parametrize("latency_s", [(0.16, 0.16), (0.05, 0.5)])
@pytest.mark.parametrize("seed", range(2))
@WORKERS
@simulated
async def test_an_urgent_request_passes_2000_at_a_server_that_queues(workers, seed, latency_s):
    provider = Provider(played_by(Slots(slots=4, queues=True, latency_s=latency_s, seed=seed)))
    async with Rig(provider, workers) as rig:
        for number in range(2000):
            rig.send(worker=number)
        for wait_s in (0.3, 1, 3, 10, 20, 20):
            await asyncio.sleep(wait_s)
            sent = now()
            await rig.send(priority=9)
            assert now() - sent < 3
    assert max(call.running for call in provider.calls) <= 40


@simulated
async def test_a_server_that_is_known_to_queue_is_not_flooded_before_its_first_slow_answer():
    provider = Provider(played_by(Slots(slots=1, queues=True, latency_s=(10, 10))))
    provider.pages["/v1/models"] = Reply(body={"data": [{"id": "m", "owned_by": "llamacpp"}]})
    async with Rig(provider) as rig:
        await rig.burst(100)
    assert max(call.running for call in provider.calls) <= 8


@pytest.mark.parametrize("latency_s", [(0.2, 60), (0.2, 0.2), (1, 2), (3, 3), (60, 60)])
@WORKERS
@simulated
async def test_a_provider_with_no_limit_is_not_held_back(workers, latency_s):
    async with Rig(provider := Provider(played_by(Unlimited(latency_s=latency_s))), workers) as rig:
        for most_s in (5, 1.5):  # The second time, it is known.
            began = now()
            assert set(codes(await rig.burst(1000))) == {"ok"}
            assert provider.calls[-1].at - began < most_s


@pytest.mark.parametrize("seed", range(2))
@simulated
async def test_answers_that_grow_long_are_not_taken_for_a_queue(seed):
    provider = Unlimited(seed=seed)
    async with Rig(Provider(played_by(provider))) as rig:
        requests = []
        for latency_s in ((0.2, 0.2), (20, 20), (15, 25)):
            provider.latency_s = latency_s
            for _ in range(300):
                requests.append(rig.send())
                await asyncio.sleep(0.2)
        await asyncio.gather(*requests)
    assert max(request.attempts[0].waited_s for request in requests) < 1


@pytest.mark.parametrize("gap_s", [1, 5])
@pytest.mark.parametrize("retry_after", [None, 1])
@simulated
async def test_one_429_in_light_traffic_does_not_set_the_pace_for_long(gap_s, retry_after):
    async with Rig(Provider(script(*[None] * 29, error(429, retry_after=retry_after)))) as rig:
        for _ in range(30):
            await asyncio.sleep(gap_s)
            await rig.send()
        began = now()
        assert set(codes(await rig.burst(200))) == {"ok"} and now() - began < 15
