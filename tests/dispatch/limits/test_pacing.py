"""Limits hold for the whole cluster, and are used. On the jumping clock."""

import asyncio
import random
from collections import Counter

import pytest

from carpool.dispatch.limits.claims import fair_share
from tests.dispatch.limiters import bucket, fixed_window, sliding_window
from tests.dispatch.rig import Provider, Reply, Rig, codes, most_within, now, simulated

SEEDS = pytest.mark.parametrize("seed", range(3))
SPREAD = pytest.mark.parametrize("spread", [True, False])


async def use_of_quota(provider, per_s, spread=True, size=600, **options):
    """The share of calls that were refused, and the share of the quota that was used."""
    async with Rig(provider, workers=2, **options) as rig:
        began = now()
        assert set(codes(await rig.burst(size, spread))) == {"ok"}
        return len(provider.times(429)) / len(provider.calls), size / per_s / (now() - began + 1)


@SEEDS
@SPREAD
@simulated
async def test_a_set_rate_is_used_without_refusals(seed, spread):
    refused, used = await use_of_quota(Provider(bucket(20, 20)), 20, spread, main={"rpm": 1200})
    assert refused == 0 and used >= 0.9


@SEEDS
@SPREAD
@simulated
async def test_a_rate_is_learnt_from_refusals_alone(seed, spread):
    refused, used = await use_of_quota(Provider(bucket(20, 20)), 20, spread)
    assert refused <= 0.1 and used >= 0.75


@pytest.mark.parametrize(
    ("limiter", "per_s", "route"),
    [
        (lambda: bucket(20, 20, retry_after=None), 20, {}),
        (lambda: bucket(20, 20), 20, {"rpm": 6000}),
        (lambda: bucket(20, 5), 20, {}),
        (lambda: fixed_window(20, 1), 20, {}),
        (lambda: fixed_window(100, 60, hints=False), 100 / 60, {}),
        (lambda: sliding_window(100, 60), 100 / 60, {}),
    ],
    ids=["no hint", "rpm too high", "small burst", "by the second", "by the minute", "sliding"],
)
@simulated
async def test_other_kinds_of_limit_are_learnt(limiter, per_s, route):
    refused, used = await use_of_quota(Provider(limiter()), per_s, main=route)
    assert refused <= 0.25 and used >= 0.7


@simulated
async def test_rate_headers_end_the_refusals():
    provider = Provider(bucket(20, 20, headers=True))
    _, used = await use_of_quota(provider, 20)
    assert used >= 0.9
    assert max(provider.times(429)) < provider.calls[0].at + 1


@pytest.mark.parametrize("limit", ["0", "-1", "1e-300", "nan", "many"])
@simulated
async def test_a_senseless_rate_header_is_ignored(limit):
    headers = {"x-ratelimit-limit-requests": limit, "x-ratelimit-remaining-requests": "0"}
    async with Rig(Provider(lambda _: Reply(headers=headers))) as rig:
        await rig.burst(100)
        assert now() < 5


@simulated
async def test_a_learnt_rate_is_let_go_when_the_limit_is_lifted():
    async with Rig(provider := Provider(bucket(5, 5))) as rig:
        await rig.burst(100)
        provider.decide = None
        await asyncio.sleep(61)
        began = now()
        await rig.burst(500)
        assert now() - began < 3


@pytest.mark.parametrize(("workers", "rpm"), [(2, 60), (3, 10), (7, 60), (4, 300)])
@SEEDS
@simulated
async def test_no_minute_is_over_the_set_rate(seed, workers, rpm):
    async with Rig(provider := Provider(), workers, {"rpm": rpm}) as rig:
        await rig.burst(size := rpm * 5 // 3)
    assert 0.9 * rpm <= most_within(provider.times(), 60) <= rpm
    assert len(provider.calls) == size


@SEEDS
@simulated
async def test_a_rate_holds_as_load_moves_between_workers(seed):
    async with Rig(provider := Provider(), 3, {"rpm": 300}) as rig:
        requests = []
        for _ in range(25):
            worker = random.randrange(3)
            requests += [rig.send(worker=worker) for _ in range(random.randrange(60))]
            await asyncio.sleep(random.expovariate(1 / 5))
        await asyncio.gather(*requests)
    assert most_within(provider.times(), 60) <= 300


@pytest.mark.parametrize("asked", [{}, {"max_tokens": 8000}], ids=["too low", "too high"])
@simulated
async def test_token_estimates_are_corrected_from_usage(asked):
    provider = Provider(latency_s=3, tokens=(100, 400))
    async with Rig(provider, 2, {"tpm": 60_000}) as rig:
        await rig.burst(600, body=asked)
    settled = [at for at in provider.times() if at > 90]
    assert 0.9 * 60_000 <= 500 * most_within(settled, 60) <= 60_000


@simulated
async def test_each_model_has_its_own_limit():
    route = {"rpm": 6000, "limits": {"slow": {"rpm": 6}}}
    async with Rig(Provider(), main=route) as rig:
        slow = [rig.send({"model": "slow"}) for _ in range(3)]
        await rig.burst(100)
        assert [request.done.done() for request in slow] == [True, False, False]


@pytest.mark.parametrize(("workers", "capacity"), [(1, 4), (2, 1), (3, 2), (3, 10)])
@SEEDS
@simulated
async def test_calls_at_once_never_pass_the_limit(seed, workers, capacity):
    provider = Provider(lambda _: Reply(after_s=random.expovariate(2)))
    async with Rig(provider, workers, {"max_concurrency": capacity}) as rig:
        requests = []
        for _ in range(20):
            worker = random.randrange(workers)
            requests += [rig.send(worker=worker) for _ in range(random.randrange(3 * capacity))]
            await asyncio.sleep(random.expovariate(1))
        await asyncio.gather(*requests)
    assert max(call.running for call in provider.calls) == capacity


@simulated
async def test_a_busy_worker_takes_the_idle_ones_slots_and_gives_them_back():
    async with Rig(provider := Provider(latency_s=1), 3, {"max_concurrency": 6}) as rig:
        for _ in range(200):
            rig.send()
        await asyncio.sleep(5)
        assert provider.running == 6
        began = now()
        await rig.send(worker=1)
        assert now() - began < 2.2


@simulated
async def test_a_single_slot_is_passed_round():
    async with Rig(Provider(latency_s=3), 2, {"max_concurrency": 1}) as rig:
        backlog = [rig.send() for _ in range(100)]
        await asyncio.sleep(1)
        await rig.send(worker=1)
        assert sum(request.done.done() for request in backlog) < 10


@simulated
async def test_a_dead_workers_slots_come_back():
    async with Rig(provider := Provider(latency_s=1), 2, {"max_concurrency": 4}) as rig:
        for _ in range(50):
            rig.send()
        await asyncio.sleep(3)
        await rig.workers[0].stop(killed=True)
        provider.calls.clear()
        await rig.burst(20)
        assert max(call.running for call in provider.calls) == 4


@SEEDS
@simulated
async def test_the_days_calls_are_exact_across_workers_and_restarts(seed):
    async with Rig(provider := Provider(), 3, {"rpd": 100}) as rig:
        await rig.burst(30)
        for worker in list(rig.workers):
            await worker.stop()
            await rig.add_worker()
        outcomes = await rig.burst(200, timeout_s=600)
        assert Counter(codes(outcomes)) == {"ok": 70, "rate_limited": 130}
        assert len(provider.calls) == 100
        assert outcomes[-1].retry_after_s == pytest.approx(12 * 3600, abs=60)


@simulated
async def test_patient_work_waits_for_the_providers_midnight():
    # The clock begins at noon in UTC, which is 23:00 there.
    route = {"rpd": 2, "day_timezone": "Pacific/Noumea"}
    async with Rig(provider := Provider(), main=route) as rig:
        await rig.burst(4)
    assert [round(at / 60) for at in provider.times()] == [0, 0, 60, 60]


@SEEDS
def test_shares_add_up_and_favour_the_modest(seed):
    rng = random.Random(seed)
    for _ in range(300):
        capacity, at = rng.randrange(30), rng.random() * 100
        demands = {f"w{n}": rng.randrange(20) for n in range(rng.randint(1, 6))}
        shares = {name: fair_share(capacity, demands, name, len(demands), at) for name in demands}
        assert min(capacity, sum(demands.values())) <= sum(shares.values()) <= capacity
        for name, share in shares.items():
            assert share >= min(demands[name], capacity // len(demands))


@pytest.mark.parametrize("killed", [False, True])
@simulated
async def test_an_absurd_output_cap_does_not_block_the_quota(killed):
    headers = {"x-ratelimit-limit-tokens": "60000", "x-ratelimit-remaining-tokens": "50000"}
    async with Rig(Provider(lambda _: Reply(headers=headers), latency_s=1), 2) as rig:
        await rig.burst(2)
        rig.send({"max_tokens": 10**12})
        await asyncio.sleep(0.5)
        if killed:
            await rig.workers[0].stop(killed=True)
        await asyncio.sleep(1)
        await rig.burst(10)
        assert now() < 30
