"""The Python client, with an event loop and without."""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
import pytest_asyncio
from aiohttp import web

from carpool.client import (
    AsyncClient,
    Cancelled,
    Client,
    Expired,
    InvalidRequest,
    ProviderError,
    Shed,
    Unavailable,
)
from carpool.workflows.simulator import (
    Simulator,
    answer_body,
    answer_for,
    error_for,
    floats_for,
    stream_frames,
)
from tests.gateway.conftest import ACME
from tests.gateway.helpers import FLASH, answer_with, code_in, hold, hold_after, output_of, waiters
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(running):
    return await running[0].client("acme")


def address_of(cluster, tenant="acme"):
    return cluster.settings.kafka.model_dump(exclude_unset=True) | {"tenant": tenant}


def text_of(events):
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


async def test_thousands_in_flight_each_get_their_own_answer(cluster, sim, client):
    release, prompts = hold(sim), [f"question {n % 50}" for n in range(3000)]
    asked = asyncio.gather(*(client.chat(chat(prompt)) for prompt in prompts))
    await eventually(lambda: waiters(cluster) == len(prompts))
    release.set()
    replies = await asked

    assert [said(reply.body) for reply in replies] == [answer_for(prompt) for prompt in prompts]
    assert sum(reply.served == "called" for reply in replies) == len(sim.calls) == 50
    assert len({reply.id for reply in replies}) == len(prompts)


async def test_the_client_and_the_gateway_share_calls_keys_and_jobs(cluster, sim, client, prompt):
    sampled = chat(prompt, temperature=1)
    plain = await cluster.post(CHAT, chat(prompt), ACME)
    keyed = await cluster.post(CHAT, sampled, ACME | {"idempotency-key": prompt})
    job = await cluster.post(CHAT, sampled, ACME | {"prefer": "respond-async"})

    assert (await client.chat(chat(prompt))).body == plain.json
    assert (await client.chat(sampled, idempotency_key=prompt)).body == keyed.json
    assert said((await eventually(lambda: client.poll(job.json["id"]))).body) == sim.calls[2].text
    assert len(sim.calls) == 3


@pytest.mark.parametrize("model", ["sim-embed", "gemini-embedding-001"])
async def test_embed(sim, client, model):
    await client.embed(model, ["a"], dimensions=4)
    assert await client.embed(model, list("bac"), 4) == [floats_for(text, 4) for text in "bac"]
    assert sorted(text for call in sim.calls for text in call.inputs) == list("abc")


async def test_a_stream_is_live_and_shared(sim, client, prompt):
    release = hold_after(sim, 2)
    first, second = (client.stream(CHAT, chat(prompt, stream=True)) for _ in range(2))
    events = [[await anext(stream), await anext(stream)] for stream in (first, second)]
    release.set()
    for seen, stream in zip(events, (first, second), strict=True):
        seen.extend([event async for event in stream])

    assert list(map(text_of, events)) == [answer_for(prompt)] * 2
    assert len(sim.calls) == 1


async def test_a_gemini_stream(sim, client, prompt):
    url = f"/v1beta/models/{FLASH}:streamGenerateContent"
    stream = client.stream(url, {"contents": [{"parts": [{"text": prompt}]}]})
    parts = [event["candidates"][0]["content"]["parts"] async for event in stream]

    assert parts == [[{"text": piece}] for piece in sim.calls[0].pieces()]


async def test_a_broken_stream_raises_and_a_closed_one_is_cancelled(sim, client, prompt):
    release = hold_after(sim, 1, lambda call: stream_frames(call)[:1])
    async with aclosing(client.stream(CHAT, chat(prompt, stream=True))) as closed:
        await anext(closed)
    await eventually(lambda: sim.calls[0].hung_up)

    await anext(broken := client.stream(CHAT, chat(prompt, stream=True)))
    release.set()
    with pytest.raises(ProviderError):
        await anext(broken)


async def test_cancelling_one_caller_leaves_the_other_served(cluster, sim, client, prompt):
    release = hold(sim)
    first, second = (asyncio.create_task(client.chat(chat(prompt))) for _ in range(2))
    await eventually(lambda: waiters(cluster) == 2)
    first.cancel()
    await eventually(lambda: waiters(cluster) == 1)
    release.set()

    assert said((await second).body) == answer_for(prompt)


async def test_a_large_body_and_answer(sim, client, prompt):
    padding = 'é"\n' * 1_000_000
    answer_with(sim, lambda call: web.json_response(answer_body(call) | {"padding": padding}))
    reply = await client.chat(chat(prompt, padding=padding))

    assert len({reply.body["padding"], sim.calls[0].body["padding"], padding}) == 1


@pytest.mark.parametrize(
    ("url", "body", "options", "code"),
    [
        ("/v1/fine_tuning/jobs", chat("a"), {}, "not_found"),
        (CHAT, b"{", {}, "invalid_request"),
        (CHAT, chat("a"), {"timeout": 1}, "invalid_request"),
        (CHAT, chat("a"), {"priority": 10}, "invalid_request"),
        ("/v1beta/models/sim-chat:generateContent", {"contents": []}, {}, "model_not_found"),
    ],
)
async def test_invalid_requests(sim, client, url, body, options, code):
    with pytest.raises(InvalidRequest) as raised:
        await client.request(url, body, **options)
    assert (raised.value.code, raised.value.retryable, sim.calls) == (code, False, [])


async def test_a_providers_error_and_a_missed_deadline(sim, client, prompt):
    answer_with(sim, lambda call: error_for(call, 400, "Too vague."))
    with pytest.raises(ProviderError) as raised:
        await client.chat(chat(prompt))
    with pytest.raises(Expired):
        await client.chat(chat(prompt), deadline=datetime.now(UTC))

    assert (raised.value.http_status, raised.value.body["error"]["message"]) == (400, "Too vague.")
    assert len(sim.calls) == 1


async def test_jobs(sim, client, prompt):
    release = hold(sim)
    kept, dropped = [await client.submit(CHAT, chat(prompt + name)) for name in "ab"]
    assert await client.poll(kept) is None
    assert await client.cancel(dropped)
    release.set()

    assert said((await eventually(lambda: client.poll(kept))).body) == answer_for(prompt + "a")
    assert not await client.cancel(kept)
    with pytest.raises(Cancelled):
        await client.poll(dropped)
    with pytest.raises(InvalidRequest, match="no such job"):
        await client.cancel("none")


async def test_closing_fails_what_is_in_flight_and_what_follows(cluster, sim, prompt):
    hold(sim)
    async with AsyncClient(**address_of(cluster)) as client:
        asked = asyncio.create_task(client.chat(chat(prompt)))
        await sim.wait_for_calls(1)

    with pytest.raises(Unavailable):
        await asked
    with pytest.raises(RuntimeError, match="not open"):
        await client.chat(chat(prompt))
    await eventually(lambda: not waiters(cluster))


async def test_a_client_that_cannot_open_says_why(cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        servers = f"127.0.0.1:{deaf.getsockname()[1]}"
        wrong = {"bootstrap_servers": servers, "tenant": "acne", "topic_prefix": "never-made"}
        for name, value in wrong.items():
            with pytest.raises(Unavailable, match=value):
                await asyncio.to_thread(Client(**address_of(cluster) | {name: value}).__enter__)


async def test_the_blocking_client(cluster, sim, prompt):
    prompts = [f"{prompt}{n % 5}" for n in range(200)]

    def use():
        with Client(**address_of(cluster)) as client, ThreadPoolExecutor(8) as threads:
            futures = [client.start(CHAT, chat(each)) for each in prompts]
            replies = [*threads.map(client.chat, map(chat, prompts))]
            replies += [future.result() for future in futures]
            assert [said(each.body) for each in replies] == [*map(answer_for, prompts)] * 2
            assert len(sim.calls) == 5
            assert text_of(client.stream(CHAT, chat(prompt, stream=True))) == answer_for(prompt)
            assert client.embed("sim-embed", [prompt]) == [floats_for(prompt, 8)]
            with pytest.raises(InvalidRequest):
                client.request(CHAT, {})

            hold_after(sim, 1)
            job = client.submit(CHAT, chat("job", stream=True))
            assert (client.poll(job), client.cancel(job)) == (None, True)
            next(unfinished := client.stream(CHAT, chat("left", stream=True)))
            pending = client.start(CHAT, chat("left", stream=True))
        unfinished.close()
        assert isinstance(pending.exception(30), Unavailable)
        with pytest.raises(RuntimeError, match="not open"):
            client.chat(chat(prompt))

    await asyncio.to_thread(use)


async def test_shedding_and_the_pages_programs(kafka, tmp_path):
    few = {"few": {"max_waiters": 1}}
    async with (
        Simulator() as sim,
        Cluster(kafka, sim.url, tmp_path, gateways=0, workloads=few) as cluster,
    ):
        address = f"{kafka!r}, topic_prefix={cluster.topics.prefix!r}"
        programs = "\n".join(code_in("kafka", "python")).replace('"127.0.0.1:9092"', address)
        shown = await output_of(sys.executable, "-c", programs)
        assert [call.text in shown for call in sim.calls] == [True] * 3

        release, client = hold(sim), await cluster.client()
        first = asyncio.create_task(client.chat(chat("a"), workload="few"))
        await sim.wait_for_calls(4)
        with pytest.raises(Shed) as raised:
            await client.chat(chat("a"), workload="few")
        release.set()
        await first
    assert raised.value.retryable and raised.value.retry_after_s
