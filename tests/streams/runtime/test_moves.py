"""Planned changes fail no request, and repeat no call that ends within the grace period."""

import asyncio
from collections import Counter
from itertools import count

from carpool.workflows.simulator import answer_for, error_for
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.scenes import RESPONSES, acting, answers, event, finals, group, streamed_text

# Nothing in these tests may wait for a lease or a session to run out.
PATIENT = {"grace_s": 300, "kafka_settings": {"session_timeout_s": 300}}
SLOW = [f"slow {n}" for n in range(12)]  # Enough to fall on every partition.


async def test_a_worker_that_joins_during_long_calls_repeats_none(carpool, gate):
    cluster = await carpool(gateways=0, **PATIENT)
    await cluster.produce(*(event(prompt, prompt) for prompt in SLOW))
    await gate.holds(*SLOW)

    await cluster.add_worker()
    await cluster.balanced(2)
    before = await group(cluster)
    await cluster.produce(*(event(f"late {prompt}", prompt) for prompt in SLOW))
    await cluster.produce(*(event(f"fast {n}", f"fast {n}") for n in range(12)))
    await finals(cluster, 12)
    gate.open()

    replies = await finals(cluster, 36)
    assert all(answers(replies[p], p) and answers(replies[f"late {p}"], p) for p in SLOW)
    assert [gate.calls(prompt) for prompt in SLOW] == [1] * len(SLOW)
    assert await group(cluster) == before == ("Stable", before[1])


async def test_sigterm_lets_running_calls_finish_and_exits_cleanly(carpool, gate):
    cluster = await carpool(workers=0, gateways=0, **PATIENT)
    leaver = await cluster.add_worker(process=True)
    await cluster.add_gateway()
    posts = asyncio.gather(
        cluster.post(CHAT, chat("slow")),
        cluster.post(CHAT, chat("slow stream", stream=True)),
        cluster.post(RESPONSES, acting("slow act")),
    )
    await gate.holds("slow", "slow stream", "slow act")

    stopping = asyncio.create_task(leaver.stop())
    await eventually(lambda: _is_empty(cluster))
    await cluster.add_worker()
    assert (await cluster.post(CHAT, chat("meanwhile"))).status == 200
    assert not stopping.done()
    gate.open()

    plain, stream, act = await posts
    assert said(plain.json) == answer_for("slow")
    assert streamed_text(stream.body) == answer_for("slow stream")
    assert act.status == 200
    assert [gate.calls(prompt) for prompt in ("slow", "slow stream", "slow act")] == [1, 1, 1]
    assert await stopping == 0


async def _is_empty(cluster):
    return not (await group(cluster))[1]


async def test_a_rolling_restart_under_load_fails_nothing_and_repeats_nothing(carpool, provider):
    provider.latency_s = 0.05
    cluster = await carpool(workers=2, **PATIENT)
    numbers, done, stop = count(), [], False

    async def ask():
        while not stop:
            prompt = f"prompt {(n := next(numbers))}"
            body, headers = [
                (chat(prompt), {}),
                (chat(prompt, temperature=1), {}),
                (chat(prompt, temperature=1), {"idempotency-key": prompt}),
                (acting(prompt), {}),
            ][n % 4]
            path = RESPONSES if "input" in body else CHAT
            done.append((prompt, await cluster.post(path, body, headers)))

    async def some_more():
        wanted = len(done) + 60
        await eventually(lambda: len(done) >= wanted)

    async with asyncio.TaskGroup() as callers:
        for _ in range(30):
            callers.create_task(ask())
        for old in list(cluster.workers):
            await some_more()
            await old.stop()
            await some_more()
            await cluster.add_worker()
        await some_more()
        stop = True

    assert [each for prompt, each in done if answer_for(prompt).encode() not in each.body] == []
    assert Counter(call.prompt for call in provider.calls) == {prompt: 1 for prompt, _ in done}


async def test_a_call_that_outlasts_the_grace_is_made_again_unless_it_acts(carpool, gate):
    cluster = await carpool(gateways=0, grace_s=0.3)
    await cluster.produce(
        event("plain", "slow"), event("act", "", url=RESPONSES, body=acting("slow act"))
    )
    await gate.holds("slow", "slow act")

    await cluster.workers[0].stop()
    gate.open()
    await cluster.add_worker()

    replies = await finals(cluster, 2)
    assert answers(replies["plain"], "slow")
    assert replies["act"]["error"]["code"] == "outcome_unknown"
    assert (gate.calls("slow"), gate.calls("slow act")) == (2, 1)


async def test_a_call_that_fails_during_a_drain_is_retried_without_waiting(carpool, provider, gate):
    async def fail_once(call, request):
        await gate(call, request)
        return error_for(call, 500) if gate.calls(call.prompt) == 1 else None

    provider.hook = fail_once
    cluster = await carpool(gateways=0, **PATIENT)
    await cluster.produce(event("plain", "slow"))
    await gate.holds("slow")

    stopping = asyncio.create_task(cluster.workers[0].stop())
    await eventually(lambda: _is_empty(cluster))
    gate.open()
    await stopping
    await cluster.add_worker()

    assert answers((await finals(cluster, 1))["plain"], "slow")


async def test_commits_that_are_asked_for_during_a_rebalance_do_not_start_another(carpool):
    """A provider's batch asks for a checkpoint until it gets one."""
    cluster = await carpool(gateways=0)
    checkpoints = cluster.workers[0].parts.worker._checkpoints

    async def keep_committing():
        while True:
            await checkpoints.confirm_ownership()
            await asyncio.sleep(0.001)

    committing = asyncio.create_task(keep_committing())
    try:
        before = checkpoints._group._generation
        async with asyncio.timeout(30):
            for workers in (2, 3):
                await cluster.add_worker()
                await cluster.balanced(workers)
        assert checkpoints._group._generation <= before + 4
    finally:
        committing.cancel()
