"""What headers say, and what is learnt, kept, shown and forgotten. On the jumping clock."""

import asyncio

import pytest

from carpool.gateway.dashboard.routes import route_rows
from carpool.schemas.settings.routes import Route
from tests.dispatch.limiters import played_by
from tests.dispatch.rig import NOON, Provider, Reply, Rig, codes, most_within, now, simulated
from tests.rigs.zoo import Bucket, Slots, TokensUpFront

LEARNT = pytest.mark.parametrize(
    ("make", "name", "least", "most"),
    [
        (lambda: Bucket(per_s=5, burst=5), "rpm", 270, 330),
        (lambda: Bucket(per_s=5, burst=5, headers=True), "rpm", 270, 300),
        (lambda: Slots(slots=6, queues=False, latency_s=(0.5, 2)), "max_concurrency", 6, 7),
        (lambda: Slots(slots=4, queues=True, latency_s=(1, 1)), "max_concurrency", 4, 12),
    ],
    ids=["rate", "headers", "calls at once", "silent queue"],
)


def shown(rig):
    (row,) = route_rows(["main"], rig.settings, rig.workers[0].cluster, {}, rig.clock())
    return row


async def restart(rig):
    await rig.workers[0].stop()
    await asyncio.sleep(10)
    await rig.add_worker()


@LEARNT
@simulated
async def test_a_learnt_limit_is_shown_as_learnt_and_survives_a_restart(make, name, least, most):
    async with Rig(provider := Provider(played_by(make()))) as rig:
        await rig.burst(500)
        assert shown(rig)["learnt"] == [name] and least <= shown(rig)["limits"][name] <= most
        await restart(rig)
        provider.calls.clear()
        await rig.burst(60)
    assert len(provider.times(429)) <= 1 and max(call.running for call in provider.calls) <= 12


@simulated
async def test_a_limit_that_is_set_is_not_shown_as_learnt():
    provider = Provider(played_by(Bucket(per_s=5, burst=1, headers=True)))
    async with Rig(provider, main={"rpm": 300}) as rig:
        await rig.burst(50)
        assert (shown(rig)["learnt"], shown(rig)["limits"]["rpm"]) == ([], 300)


@simulated
async def test_what_was_learnt_of_one_account_is_not_used_for_another():
    async with Rig(provider := Provider(played_by(Bucket(per_s=2, burst=2)))) as rig:
        await rig.burst(100)
        provider.decide = None
        moved = {"main": Route(base_url="http://elsewhere/v1")}
        rig.settings = rig.settings.model_copy(update={"routes": moved})
        await restart(rig)
        began = now()
        await rig.burst(100)
        assert now() - began < 2


@simulated
async def test_a_model_that_nobody_uses_is_forgotten():
    headers = {"x-ratelimit-limit-requests": "600"}
    async with Rig(Provider(lambda _: Reply(headers=headers))) as rig:
        await asyncio.gather(*(rig.send({"model": f"m{number}"}) for number in range(150)))
        await asyncio.sleep(10)
        assert len(rig.workers[0].cluster.lessons["main"].models) == 100
        await rig.workers[0].stop()
        await asyncio.sleep(9 * 86_400)
        await rig.add_worker()
        await rig.send()
        await asyncio.sleep(10)
        assert list(rig.workers[0].cluster.lessons["main"].models) == ["m"]


@pytest.mark.parametrize("limits", [{}, {"tpm": 60_000}], ids=["nothing set", "tpm set"])
@pytest.mark.parametrize("workers", [1, 2])
@simulated
async def test_an_output_cap_that_is_charged_up_front_brings_no_429(workers, limits):
    provider = Provider(played_by(TokensUpFront(per_s=1000, burst=60_000)))
    async with Rig(provider, workers, limits) as rig:
        assert set(codes(await rig.burst(200, body={"max_tokens": 1000}))) == {"ok"}
        assert now() < 220
    assert not provider.times(429)


@simulated
async def test_a_provider_whose_headers_show_that_it_charges_usage_is_used_in_full():
    class ByUsage(TokensUpFront):
        def cost(self, work):
            return work.prompt_tokens + 10

    provider = Provider(played_by(ByUsage(per_s=200, burst=12_000, latency_s=(3, 3))))
    async with Rig(provider) as rig:
        await rig.burst(1800, body={"max_tokens": 4000})
        assert now() < 140
    assert sum(at > 10 for at in provider.times(429)) <= 0.01 * 1800


@simulated
async def test_a_header_that_counts_a_day_is_read_as_a_day():
    left = 1000

    def decide(call):
        nonlocal left
        left -= 1
        stated = {"limit": "1000", "remaining": str(left), "reset": f"{(1000 - left) * 86.4:.1f}s"}
        return Reply(headers={f"x-ratelimit-{k}-requests": v for k, v in stated.items()})

    async with Rig(provider := Provider(decide)) as rig:
        for _ in range(1100):
            rig.send()
        await asyncio.sleep(300)
        assert shown(rig)["learnt"] == ["rpd"] and shown(rig)["limits"]["rpm"] is None
    assert 970 <= most_within(provider.times(), 30) <= len(provider.calls) <= 1004


@pytest.mark.parametrize(("given", "hour"), [({}, 7), ({"day_timezone": "UTC"}, 0)])
@simulated
async def test_geminis_day_ends_in_pacific_time(given, hour):
    address = {"base_url": "https://generativelanguage.googleapis.com/v1beta/openai", "rpd": 1}
    async with Rig(Provider(), main=address | given) as rig:
        await rig.send()
        refusal = await rig.send(timeout_s=10)
        assert round((NOON + now() + refusal.retry_after_s) % 86_400 / 3600) % 24 == hour
