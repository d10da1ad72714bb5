"""Who goes next, and how full batches get. On the jumping clock."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from carpool.dispatch.call import Call
from carpool.dispatch.limits.queue import FairQueue, withdraw
from tests.dispatch.limiters import bucket, script
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, now, simulated

TENANTS = {"bulk": {}, "chat": {}}


def call_of(tenant, priority=5):
    lane = SimpleNamespace(tenant=tenant)
    plan = SimpleNamespace(lane=lane, batch_key=b"", tokens=1, input_json=b"")
    return Call(id="", plan=plan, priority=priority)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("maxima", [{}, dict.fromkeys("abc", 9)], ids=["unset", "set"])
def test_the_queue_goes_by_tenants_in_turn_then_priority_then_age(maxima, seed):
    rng, queue, waiting, served = random.Random(seed), FairQueue(None, maxima), [], []
    for _ in range(1500):
        if (roll := rng.random()) < 0.5:
            waiting.append(call_of(rng.choice("aaaabc"), rng.choice((0, 5, 5, 9))))
            queue.add(waiting[-1])
        elif waiting and roll < 0.6:
            assert withdraw(waiting.pop(rng.randrange(len(waiting))))
        elif waiting:
            (call,) = queue.take(sizing=None)
            tenant, top = call.plan.lane.tenant, max(each.priority for each in waiting)
            rivals = [each for each in waiting if each.priority == top or not maxima]
            own = [each for each in rivals if each.plan.lane.tenant == tenant]
            assert call is max(own, key=lambda each: each.priority)
            last = {name: turn for turn, name in enumerate(served)}
            assert last.get(tenant, -1) == min(last.get(c.plan.lane.tenant, -1) for c in rivals)
            waiting.remove(call)
            served.append(tenant)
        assert queue.size == len(waiting)
    assert set(queue) == set(waiting)


def test_calls_that_nobody_wants_are_handed_back_not_taken():
    dropped, calls = [], [call_of("a") for _ in range(3)]
    queue = FairQueue(dropped.append, {})
    for call in calls:
        call.wanted = call is calls[2]
        queue.add(call)
    assert (queue.take(sizing=None), dropped, queue.size) == (calls[2:], calls[:2], 0)


@pytest.mark.parametrize(
    ("workers", "spread", "worker"),
    [(1, False, 0), (2, True, 0), (2, False, 0), (2, False, 1)],
    ids=["one worker", "backlog on both", "on the same worker", "on the other worker"],
)
@simulated
async def test_a_new_request_passes_another_tenants_backlog_of_10_000(workers, spread, worker):
    async with Rig(provider := Provider(), workers, {"rpm": 1200}, tenants=TENANTS) as rig:
        for number in range(10_000):
            rig.send(worker=number * spread, tenant="bulk")
        for _ in range(20):
            await asyncio.sleep(1 + random.random())
            sent = now()
            await (request := rig.send(worker=worker, tenant="chat"))
            later = [call.prompt for call in provider.calls if call.at > sent + 0.005]
            assert request.id not in later[2:]
            assert request.attempts[0].waited_s < 2.1 / (20 * 0.97)


@simulated
async def test_tenants_with_backlogs_get_equal_parts():
    async with Rig(Provider(), 2, {"rpm": 600}, tenants=TENANTS) as rig:
        tenants = ["bulk"] * 1000 + ["chat"] * 200
        requests = [rig.send(worker=n, tenant=tenant) for n, tenant in enumerate(tenants)]
        await asyncio.sleep(20)
        served = Counter(each.plan.lane.tenant for each in requests if each.done.done())
        assert served["chat"] > 90 and abs(served["bulk"] - served["chat"]) <= 2


@pytest.mark.parametrize(
    ("bulk", "chat", "priority", "passed"),
    [
        ({}, {}, 5, True),
        ({}, {}, 0, True),
        ({}, {"max_priority": 9}, 5, True),
        ({"max_priority": 5}, {}, 5, True),
        ({"max_priority": 9}, {}, 5, False),
        ({}, {"max_priority": 5}, 9, False),
    ],
)
@simulated
async def test_only_the_operator_puts_one_tenant_ahead_of_another(bulk, chat, priority, passed):
    tenants = {"bulk": bulk, "chat": chat}
    async with Rig(provider := Provider(), main={"rpm": 60}, tenants=tenants) as rig:
        for _ in range(300):
            rig.send(tenant="bulk", priority=9)
        await (request := rig.send(tenant="chat", priority=priority))
    assert [call.prompt for call in provider.calls].index(request.id) == (1 if passed else 300)


@simulated
async def test_a_flight_moves_up_with_its_priority_and_otherwise_keeps_its_place():
    async with Rig(provider := Provider(), main={"rpm": 60}) as rig:
        a, b, c, d = (rig.send() for _ in range(4))
        b.soonest, d.priority = rig.clock() + 100, 9
        for joined in (b, d):
            rig.workers[0].dispatcher.submit(joined)
        await c
    assert [call.prompt for call in provider.calls] == [d.id, a.id, b.id, c.id]


@simulated
async def test_a_slow_route_cannot_take_all_of_a_workers_calls():
    provider = Provider(lambda call: Reply(after_s=900) if call.route == "main" else None)
    async with Rig(provider, 1, {"models": ["m"]}, {}, worker={"max_calls": 50}) as rig:
        slow = [rig.send() for _ in range(200)]
        await asyncio.sleep(5)
        assert set(codes(await rig.burst(30, body={"model": "other"}))) == {"ok"} and now() < 15
        await asyncio.gather(*slow)
    assert max(call.running for call in provider.calls) <= 50


@simulated
async def test_inputs_that_come_during_a_pause_go_out_together():
    async with Rig(provider := Provider(script(error(429, retry_after=2)))) as rig:
        requests = []
        for number in range(50):
            requests.append(rig.embed(f"text {number}"))
            await asyncio.sleep(0.02)
        assert set(codes(await asyncio.gather(*requests))) == {"ok"}
    assert [len(call.body["input"]) for call in provider.calls] == [1, 50]


@pytest.mark.parametrize("workers", [1, 2])
@simulated
async def test_batches_fill_while_calls_are_paced(workers):
    texts = iter(range(2000))

    async def client():
        for number in texts:
            await asyncio.sleep(random.uniform(0.002, 0.015))
            assert not (await rig.embed(f"text {number}", random.randrange(workers))).error

    async with Rig(provider := Provider(bucket(20, 20)), workers, {"rpm": 1200}) as rig:
        began = now()
        await asyncio.gather(*(client() for _ in range(64)))
        # With no quota at all, 64 clients would need 2000 / 64 round trips.
        assert now() - began < 1.4 * 2000 / 64 * 0.21
    assert not provider.times(429)


@simulated
async def test_a_batch_that_fails_goes_out_again_whole():
    async with Rig(provider := Provider(script(error(503)))) as rig:
        await asyncio.gather(*(rig.embed(f"text {number}") for number in range(64)))
    failed, answered = provider.calls
    assert failed.body == answered.body
