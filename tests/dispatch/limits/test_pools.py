"""Pools, overflow to a fallback, and tenants' own limits. On the jumping clock."""

import asyncio
import json
from collections import Counter

import pytest
from pydantic import ValidationError

from carpool.dispatch.provider.http import NotSent
from tests.dispatch.limiters import played_by
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, most_within, now, simulated
from tests.rigs.zoo import Bucket, Slots

POOL = {"pool": "both"}
WORKERS = pytest.mark.parametrize("workers", [1, 2])


def each_its_own(make):
    deciders = {route: played_by(make()) for route in ("main", "backup")}
    return Provider(lambda call: deciders[call.route](call))


@pytest.mark.parametrize(
    ("make", "limits"),
    [
        (lambda: Bucket(per_s=4, burst=4), {}),
        (lambda: Bucket(per_s=4, burst=4), {"rpm": 240}),
        (lambda: Slots(slots=4, queues=True, latency_s=(1, 1)), {}),
        (lambda: Slots(slots=4, queues=False, latency_s=(1, 1)), {"max_concurrency": 4}),
    ],
    ids=["rate learnt", "rate set", "queue learnt", "slots set"],
)
@WORKERS
@simulated
async def test_two_routes_give_nearly_twice_the_rate_of_one(workers, make, limits):
    async with Rig(each_its_own(make), workers, POOL | limits, POOL | limits) as rig:
        began = now()
        assert set(codes(await rig.burst(800))) == {"ok"}
        assert 800 / (now() - began) >= 1.8 * 4


def unreachable(call):
    raise NotSent("refused")


@pytest.mark.parametrize("bad", ["main", "backup"])
@pytest.mark.parametrize(
    "decide",
    [
        unreachable,
        lambda _: error(503),
        lambda _: error(401),
        lambda _: error(429, retry_after=900),
        lambda _: error(429, type="insufficient_quota"),
    ],
    ids=["unreachable", "failing", "bad key", "paused", "spent"],
)
@simulated
async def test_a_member_that_is_spent_or_failing_is_passed_over(decide, bad):
    provider = Provider(lambda call: decide(call) if call.route == bad else None)
    limits = POOL | {"rpm": 600}
    async with Rig(provider, 1, limits, limits) as rig:
        assert set(codes(await rig.burst(200))) == {"ok"} and now() < 25
    assert provider.routes.count(bad) <= 25


@simulated
async def test_a_member_that_lacks_the_model_fails_no_request():
    provider = Provider(lambda call: error(404) if call.route == "backup" else None)
    async with Rig(provider, 1, POOL | {"rpm": 600}, POOL) as rig:
        assert set(codes(await rig.burst(100))) == {"ok"}


@pytest.mark.parametrize(
    ("backup", "tenants", "asked"),
    [
        ({"models": ["other"]}, {}, {}),
        ({}, {"default": {"routes": ["main"]}}, {}),
        ({}, {}, {"url": "/v1/responses", "body": {"input": "Hi", "previous_response_id": "r"}}),
        ({}, {}, {"url": "/v1/responses", "body": {"include": ["reasoning.encrypted_content"]}}),
    ],
    ids=["another model", "not the tenant's", "names stored state", "encrypted state"],
)
@simulated
async def test_some_requests_stay_on_their_own_route(backup, tenants, asked):
    provider = Provider(lambda _: Reply(body={"status": "completed", "output": []}))
    async with Rig(provider, 1, POOL | {"rpm": 60}, POOL | backup, tenants=tenants) as rig:
        await rig.burst(5, **asked)
    assert set(provider.routes) == {"main"}


@simulated
async def test_priority_holds_across_a_pool():
    async with Rig(provider := Provider(), 1, POOL | {"rpm": 1}, POOL | {"rpm": 60}) as rig:
        for _ in range(100):
            rig.send()
        await asyncio.sleep(5)
        await (urgent := rig.send(priority=9))
        assert provider.calls[-1].prompt == urgent.id and now() < 9


@simulated
async def test_vectors_from_any_member_are_kept_under_the_fingerprint_that_they_had():
    async with Rig(Provider()) as rig:
        alone = rig.embed("text").plan.fingerprint
    async with Rig(Provider(), 1, POOL | {"rpm": 1}, POOL) as rig:
        await rig.embed("first")
        answer = await (request := rig.embed("text"))
    assert (answer.route, answer.reusable, request.plan.fingerprint) == ("backup", True, alone)


def test_a_pool_has_one_dialect():
    with pytest.raises(ValidationError, match="both has routes of two dialects"):
        Rig(Provider(), 1, POOL, POOL | {"kind": "gemini"})


@pytest.mark.parametrize(("timeout_s", "overflows"), [(20, True), (600, False)])
@WORKERS
@simulated
async def test_a_fallback_takes_what_would_expire_in_the_queue(workers, timeout_s, overflows):
    main = {"rpm": 120, "fallback": ["backup"]}
    async with Rig(provider := Provider(), workers, main, {"rpm": 120}) as rig:
        began = now()
        assert set(codes(await rig.burst(60, timeout_s=timeout_s))) == {"ok"}
        assert now() - began < timeout_s and ("backup" in provider.routes) == overflows


def limited(**limits):
    return {"tenants": {"small": limits, "large": {}}}


def times_of(requests):
    return [request.attempts[0].at for request in requests]


@pytest.mark.parametrize("limits", [{"rpm": 60}, {"tpm": 1200}])
@WORKERS
@simulated
async def test_a_tenants_rate_holds_over_workers_and_models_and_slows_no_other(workers, limits):
    async with Rig(Provider(), workers, {"rpm": 600}, **limited(**limits)) as rig:
        small = [rig.send({"model": "mn"[n % 3 % 2]}, n, tenant="small") for n in range(180)]
        await rig.burst(300, spread=False, tenant="large")
        assert now() < 40
        await asyncio.gather(*small)
    assert 54 <= most_within(times_of(small), 60) <= 60


@WORKERS
@simulated
async def test_a_tenants_calls_at_once_hold_and_its_models_take_turns(workers):
    async with Rig(provider := Provider(latency_s=1), workers, **limited(max_concurrency=3)) as rig:
        requests = [rig.send(worker=n, tenant="small") for n in range(60)]
        await asyncio.sleep(2)
        await rig.send({"model": "other"}, tenant="small")
        assert now() < 7
        await asyncio.gather(*requests)
        assert now() < 26
    assert max(call.running for call in provider.calls) == 3


@simulated
async def test_the_routes_limit_holds_for_a_tenant_with_a_higher_one():
    async with Rig(provider := Provider(), 2, {"rpm": 60}, **limited(rpm=600)) as rig:
        await rig.burst(100, tenant="small")
    assert most_within(provider.times(), 60) <= 60


@simulated
async def test_a_tenants_inputs_are_merged_while_they_wait_for_its_limit():
    async with Rig(provider := Provider(), **limited(rpm=6)) as rig:
        asks = (rig.ask({"input": [f"Text {n}"]}, tenant="small") for n in range(500))
        assert Counter(await asyncio.gather(*asks)) == {True: 500}
    assert len(provider.calls) == 1


@simulated
async def test_a_tenant_gets_its_whole_rate_from_a_later_member_of_a_pool():
    provider = Provider(latency_s=30)
    async with Rig(provider, 1, POOL | {"rpm": 1}, POOL, **limited(rpm=120)) as rig:
        await rig.burst(40, tenant="small")
    assert provider.calls[-1].at - provider.calls[0].at < 21


@pytest.mark.parametrize("tenant", ["small", "large"])
@pytest.mark.parametrize("model", ["m", "other"])
def test_pooling_routes_that_are_in_use_changes_no_fingerprint(tenant, model):
    def fingerprint(pool):
        tenants = {"small": {"routes": ["backup"]}, "large": {}}
        rig = Rig(Provider(), 1, pool | {"models": ["m"]}, pool, tenants=tenants)
        options = json.dumps({"url": "/v1/embeddings", "tenant": tenant})
        body = json.dumps({"model": model, "input": "text"})
        return rig.planner.plan(options.encode(), body.encode()).fingerprint

    assert fingerprint(POOL) == fingerprint({})
