"""429s that come whatever the load are no limit. On the jumping clock."""

import asyncio
import random

import pytest

from tests.dispatch.limiters import played_by, script
from tests.dispatch.rig import Provider, Rig, codes, error, now, simulated
from tests.rigs.zoo import Bucket, Unlimited
from tests.rigs.zoo_loads import keep_busy

WORKERS = pytest.mark.parametrize("workers", [1, 2])


def with_strays(provider, share, retry_after=None, seed=0):
    chance, decide = random.Random(seed), played_by(provider)
    stray = error(429, retry_after=retry_after)
    return Provider(lambda call: stray if chance.random() < share else decide(call))


async def meet_strays(rig, provider):
    return await keep_busy(rig.ask, provider, callers=10, length_s=60, learning_s=180)


@pytest.mark.parametrize(("share", "retry_after"), [(0.02, None), (0.02, 2), (0.05, None)])
@WORKERS
@simulated
async def test_strays_do_not_hold_back_a_provider_with_no_limit(workers, share, retry_after):
    provider = Unlimited(latency_s=(0.5, 0.5))
    async with Rig(with_strays(provider, share, retry_after), workers) as rig:
        figures = await meet_strays(rig, provider)
    assert figures["used %"] >= 85 and not figures["failures"]


@WORKERS
@simulated
async def test_a_limit_that_comes_after_strays_is_learnt(workers):
    provider, limited = Unlimited(latency_s=(0.5, 0.5)), Bucket(per_s=4, burst=4)
    async with Rig(with_strays(provider, 0.02), workers) as rig:
        await meet_strays(rig, provider)
        rig.provider.decide = played_by(limited)
        figures = await keep_busy(rig.ask, limited, callers=40, length_s=180)
    assert figures["used %"] >= 90 and figures["429s %"] <= 5 and not figures["failures"]


@pytest.mark.parametrize(
    ("retry_after", "timeout_s", "route"), [(2, 60, "main"), (2, 1, "backup"), (8, 60, "backup")]
)
@simulated
async def test_a_stray_is_waited_out_alone_or_else_falls_back(retry_after, timeout_s, route):
    provider = Unlimited(latency_s=(0.5, 0.5))
    async with Rig(with_strays(provider, 0.02), 1, {"fallback": ["backup"]}, {}) as rig:
        await meet_strays(rig, provider)
        rig.provider.decide = None
        await asyncio.sleep(5)
        await rig.burst(50)
        rig.provider.decide, began = script(error(429, retry_after=retry_after)), now()
        refused = rig.send(timeout_s=timeout_s)
        await asyncio.sleep(0.1)
        assert codes([await rig.send(timeout_s=1)]) == ["ok"]
        answer = await refused
        assert answer.route == route and not answer.error
        if route == "main":
            assert now() - began >= retry_after and rig.provider.routes[-3:] == ["main"] * 3
