"""A worker is killed or frozen, and the next one carries on from the table."""

import asyncio
import signal

import pytest

from carpool.workflows.simulator import answer_for, floats_for
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.scenes import RESPONSES, acting, all_committed, answers, event, finals


async def start_victim(carpool, partitions):
    """A cluster whose one worker is a process, and is soon given up on. Its successor is not."""
    brief = {"partitions": partitions, "session_timeout_s": 1.5}
    cluster = await carpool(workers=0, gateways=0, kafka_settings=brief)
    victim = await cluster.add_worker(process=True)
    cluster.configure(kafka=cluster.values["kafka"] | {"session_timeout_s": 30})
    return cluster, victim


@pytest.mark.parametrize("earlier", [0, pytest.param(3, marks=pytest.mark.long)])
async def test_a_slow_request_survives_a_commit_of_the_fast_ones_after_it(carpool, gate, earlier):
    cluster, victim = await start_victim(carpool, partitions=1)
    prompts = [*(f"earlier {n}" for n in range(earlier)), "slow", *(f"fast {n}" for n in range(4))]
    await cluster.produce(*(event(prompt, prompt) for prompt in prompts))
    await finals(cluster, len(prompts) - 1)
    await cluster.produce(event("marker", "fast 0"))
    await all_committed(cluster)

    await victim.kill()
    gate.open()
    await cluster.add_worker()

    replies = await finals(cluster, len(prompts) + 1)
    assert all(answers(replies[prompt], prompt) for prompt in prompts)
    assert {p: gate.calls(p) for p in prompts} == dict.fromkeys(prompts, 1) | {"slow": 2}


async def test_every_kind_of_waiter_is_answered_after_a_kill_in_mid_call(carpool, provider, gate):
    cluster, victim = await start_victim(carpool, partitions=4)
    await cluster.add_gateway()
    large, texts = "slow and long " * 100_000, ["one", "two", "three"]

    async def hold(call, request):
        call.prompt = call.prompt or "slow embedding"
        await gate(call, request)

    provider.hook = hold
    assert (await cluster.post(CHAT, chat("finished"))).status == 200
    job = await cluster.post(CHAT, chat("slow job"), {"prefer": "respond-async"})
    posts = [
        cluster.post(CHAT, chat(large)),
        cluster.post(CHAT, chat("slow draw", temperature=1), {"idempotency-key": "draw"}),
        cluster.post(RESPONSES, acting("slow act"), {"idempotency-key": "act"}),
    ]
    posts = asyncio.gather(*posts)
    embedding = {"url": "/v1/embeddings", "body": {"model": "sim-embed", "input": texts}}
    await cluster.produce(event("vectors", "", **embedding))
    await cluster.produce(*(event(f"waiter {n}", "slow") for n in range(500)))
    await gate.holds("slow", large, "slow job", "slow draw", "slow act", "slow embedding")
    await all_committed(cluster)

    await victim.kill()
    gate.open()
    await cluster.add_worker()

    long, draw, act = await posts
    assert said(long.json) == answer_for(large)
    assert said(draw.json).startswith(answer_for("slow draw"))
    replies = await finals(cluster, 505)  # The first had its reply on the transient topic.
    assert all(answers(replies[f"waiter {n}"], "slow") for n in range(500))
    vectors = [row["embedding"] for row in replies["vectors"]["body"]["data"]]
    assert vectors == [pytest.approx(floats_for(text, 8)) for text in texts]
    assert said((await cluster.get(job.json["url"])).json) == answer_for("slow job")
    assert gate.calls("slow") == 2

    retry = await cluster.post(RESPONSES, acting("slow act"), {"idempotency-key": "act"})
    assert act.json["error"]["code"] == retry.json["error"]["code"] == "outcome_unknown"
    assert gate.calls("slow act") == 1

    await cluster.produce(event("again", "finished"))
    await eventually(lambda: _has(cluster, "again"))
    assert gate.calls("finished") == 1


async def _has(cluster, id):
    return id in await finals(cluster, 1)


@pytest.mark.long
async def test_a_frozen_worker_that_wakes_up_makes_no_state_changing_call(carpool, gate):
    cluster, victim = await start_victim(carpool, partitions=1)
    await cluster.produce(event("first", "", url=RESPONSES, body=acting("first")))
    await all_committed(cluster)
    await finals(cluster, 1)
    victim.signal(signal.SIGSTOP)
    # Its fetch is waiting at the broker, so it will find these when it wakes.
    prompts = [f"act {n}" for n in range(20)]
    await cluster.produce(*(event(p, p, url=RESPONSES, body=acting(p)) for p in prompts))
    successor = await cluster.add_worker()
    replies = await finals(cluster, len(prompts) + 1)
    await successor.stop()  # An empty group takes a commit from anyone.
    await asyncio.sleep(10)  # So that its upkeep is due, which notes how far its index reaches.

    victim.signal(signal.SIGCONT)
    await eventually(lambda: victim.log.read_text().count('"serving"') > 1)
    await cluster.produce(*(event(p, p, url=RESPONSES, body=acting(p)) for p in prompts))
    await cluster.produce(event("later", "", url=RESPONSES, body=acting("later")))
    await eventually(lambda: _has(cluster, "later"))

    assert {reply["status"] for reply in replies.values()} == {"ok"}
    assert [gate.calls(prompt) for prompt in prompts] == [1] * len(prompts)
