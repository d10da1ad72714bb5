"""Idempotency keys and jobs."""

import asyncio

import openai
import pytest

from carpool.workflows.simulator import answer_for, error_for, floats_for, stream_frames
from tests.gateway.conftest import ACME, BOLT, KEYS
from tests.gateway.helpers import (
    FLASH,
    answer_with,
    finished,
    hold,
    hold_after,
    openai_sdk,
    waiters,
)
from tests.rigs.cluster import CHAT, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")

LATER = {"prefer": "respond-async, wait=10"}


@pytest.fixture
def keyed(prompt):
    return ACME | {"idempotency-key": prompt}


@pytest.fixture
def sampled(prompt):
    return chat(prompt, temperature=1)


async def test_retries_join_the_first_or_get_its_result(cluster, sim, keyed, sampled):
    release = hold(sim)
    early = asyncio.gather(*(cluster.post(CHAT, sampled, keyed, n) for n in range(4)))
    await eventually(lambda: waiters(cluster) == 4)
    release.set()
    got = await early
    # A tenant's keys share its idempotency keys.
    got.append(await cluster.post(CHAT, sampled, keyed | {"api-key": KEYS["acme_ci"]}))

    assert [said(each.json) for each in got] == [sim.calls[0].text] * 5
    served = sorted(each.headers["x-carpool-served"] for each in got)
    assert served == ["cached", "called", "joined", "joined", "joined"]
    assert len(sim.calls) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_the_work_goes_on_when_the_caller_hangs_up(cluster, sim, keyed, sampled, stream):
    release, body = hold_after(sim, 2) if stream else hold(sim), sampled | {"stream": stream}
    first = asyncio.create_task(cluster.post(CHAT, body, keyed))
    await sim.wait_for_calls(1)
    first.cancel()
    await eventually(lambda: not waiters(cluster))
    release.set()
    retry = await cluster.post(CHAT, body, keyed, gateway=1)

    (call,) = sim.calls
    assert retry.body == b"".join(stream_frames(call)) if stream else said(retry.json) == call.text


async def test_a_key_is_refused_with_another_body(cluster, sim, prompt, keyed, sampled):
    async def conflicts():
        create = openai_sdk(cluster, 1).chat.completions.create
        with pytest.raises(openai.UnprocessableEntityError, match="another request"):
            await create(**chat("another"), extra_headers={"idempotency-key": prompt})
        assert (await cluster.post(CHAT, chat("another"), keyed | LATER)).status == 422

    release, first = hold(sim), asyncio.create_task(cluster.post(CHAT, sampled, keyed))
    await sim.wait_for_calls(1)
    await conflicts()
    release.set()
    assert (await first).status == 200
    await conflicts()
    assert len(sim.calls) == 1


async def test_keys_are_per_tenant(cluster, sim, keyed, sampled):
    got = [await cluster.post(CHAT, sampled, keyed | key) for key in (ACME, BOLT)]
    assert [said(each.json) for each in got] == [call.text for call in sim.calls]


async def test_a_failure_leaves_the_key_free_for_a_retry(cluster, sim, keyed, sampled):
    answer_with(sim, lambda call: error_for(call, 400) if call.number == 1 else None)
    assert [(await cluster.post(CHAT, sampled, keyed)).status for _ in range(2)] == [400, 200]


@pytest.mark.parametrize("texts", ["a", "abc"])
async def test_embeddings_with_a_key_and_as_a_job(cluster, prompt, keyed, texts):
    body = {"model": "sim-embed", "input": [prompt + text for text in texts]}
    got = [await cluster.post("/v1/embeddings", body, keyed, n) for n in range(2)]
    job = await cluster.post("/v1/embeddings", body, ACME | LATER)
    got.append(await finished(cluster, job))

    vectors = [[row["embedding"] for row in each.json["data"]] for each in got]
    assert vectors == [[floats_for(text, 8) for text in body["input"]]] * 3


async def test_a_job_is_polled_on_any_gateway_by_its_tenant_only(cluster, sim, sampled):
    release = hold(sim)
    job = await cluster.post(CHAT, sampled, ACME | LATER)
    address = job.headers["location"]
    assert (job.status, job.json["url"]) == (202, address)
    assert job.headers["preference-applied"] == "respond-async"
    assert (await cluster.get(address, ACME, gateway=1)).json["status"] == "pending"
    assert (await cluster.post(address, None, BOLT, method="DELETE")).status == 404
    release.set()

    assert said((await finished(cluster, job, gateway=1)).json) == sim.calls[0].text
    assert said((await cluster.get(address, ACME)).json) == sim.calls[0].text
    assert (await cluster.get(address, BOLT)).status == 404
    assert (await cluster.get(address)).status == 401
    assert (await cluster.get("/v1/jobs/none", ACME)).status == 404


async def test_cancelling_a_job_cancels_its_call(cluster, sim, sampled):
    hold(sim)
    address = (await cluster.post(CHAT, sampled, ACME | LATER)).headers["location"]
    await sim.wait_for_calls(1)
    got = [await cluster.post(address, None, ACME, n, "DELETE") for n in range(2)]

    assert [(each.status, each.json["status"]) for each in got] == [(200, "cancelled")] * 2
    await eventually(lambda: sim.calls[0].hung_up)
    assert (await cluster.get(address, ACME)).status == 410


async def test_a_job_sent_twice_under_a_key_is_one_job(cluster, sim, sampled):
    headers = ACME | LATER | {"idempotency-key": "order/7 ?50%#é"}
    jobs = [await cluster.post(CHAT, sampled, headers, n) for n in range(2)]

    assert jobs[0].json == jobs[1].json
    assert said((await finished(cluster, jobs[0])).json) == sim.calls[0].text
    assert len(sim.calls) == 1


@pytest.mark.parametrize("timeout_s", ["0.5", "0"])
async def test_a_failed_or_expired_job_says_so(cluster, sim, sampled, timeout_s):
    answer_with(sim, lambda call: error_for(call, 400, "No."))
    failed = await finished(cluster, await cluster.post(CHAT, sampled, ACME | LATER))
    hold(sim)
    hurried = ACME | LATER | {"x-carpool-timeout-s": timeout_s}
    expired = await finished(cluster, await cluster.post(CHAT, sampled, hurried))

    assert (failed.status, failed.json["error"]["message"]) == (400, "No.")
    assert (expired.status, expired.json["error"]["code"]) == (504, "expired")


async def test_a_gemini_job_and_a_streamed_one(cluster, sim, prompt):
    body = {"contents": [{"parts": [{"text": prompt}]}], "generationConfig": {"seed": 1}}
    job = await cluster.post(f"/v1/models/{FLASH}:generateContent", body, ACME | LATER)
    (candidate,) = (await finished(cluster, job)).json["candidates"]
    job = await cluster.post(CHAT, chat(prompt, stream=True), ACME | LATER)

    assert candidate["content"]["parts"] == [{"text": answer_for(prompt)}]
    assert (await finished(cluster, job)).body == b"".join(stream_frames(sim.calls[1]))
