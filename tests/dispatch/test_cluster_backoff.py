"""Backoff, fallback and contracts on real Kafka. Each test has a model, so a quota, of its own."""

import asyncio
import time

import openai
import pytest
import pytest_asyncio
from aiohttp import web

from carpool.workflows.simulator import (
    Simulator,
    answer_body,
    answer_for,
    error_for,
    gemini_error,
    openai_error,
)
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")
PER_DAY = "GenerateRequestsPerDayPerProjectPerModel-FreeTier"
JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(kafka, tmp_path_factory):
    async with Simulator(models=[]) as provider:
        at = {"base_url": f"{provider.url}/v1"}
        routes = {
            "shaky": at
            | {"models": ["shaky-*"], "fallback": [{"route": "main", "model": "spare"}]},
            "main": at | {"max_attempts": 3},
            "gemini": {"kind": "gemini", "base_url": provider.url},
        }
        folder = tmp_path_factory.mktemp("carpool")
        async with Cluster(kafka, provider.url, folder, workers=2, routes=routes) as cluster:
            yield cluster, provider


@pytest.fixture
def cluster(shared):
    return shared[0]


@pytest.fixture
def provider(shared):
    shared[1].reset()
    shared[1].hook = None
    return shared[1]


def first(provider, reply, calls=1):
    async def hook(call, request):
        return reply(call) if call.number <= calls else None

    provider.hook = hook


async def paused_everywhere(cluster, model):
    def paused(worker):
        quotas = (each.quota for each in worker.parts.worker.dispatcher.quotas)
        return any(quota.step.model == model and quota.paused_until for quota in quotas)

    await eventually(lambda: all(map(paused, cluster.workers)))


def ask_gemini(cluster, model, prompt):
    body = {"contents": [{"parts": [{"text": prompt}]}]}
    return cluster.post(f"/v1beta/models/{model}:generateContent", body)


async def test_200_duplicates_meeting_one_429_make_two_calls(cluster, provider):
    first(provider, lambda _: openai_error(429, retry_after_s=2))
    early = [asyncio.create_task(cluster.post(CHAT, chat("Q", model="a"))) for _ in range(100)]
    await paused_everywhere(cluster, "a")
    late = [cluster.post(CHAT, chat("Q", model="a")) for _ in range(100)]
    assert {said(each.json) for each in await asyncio.gather(*early, *late)} == {answer_for("Q")}
    refused, answered = provider.calls
    assert answered.started_at - refused.started_at >= 2


async def test_a_429_pauses_the_other_worker_too(cluster, provider):
    first(provider, lambda _: openai_error(429, retry_after_s=2))
    refused = asyncio.create_task(cluster.post(CHAT, chat("first", model="b")))
    await paused_everywhere(cluster, "b")
    others = (cluster.post(CHAT, chat(f"other {n}", model="b")) for n in range(20))
    assert {each.status for each in await asyncio.gather(refused, *others)} == {200}
    assert len({call.headers["via"] for call in provider.calls}) == 2
    assert provider.calls[1].started_at - provider.calls[0].started_at >= 2


async def test_waiters_who_cannot_outwait_a_pause_get_staggered_hints(cluster, provider):
    first(provider, lambda _: openai_error(429, retry_after_s=900))
    responses = await asyncio.gather(*(cluster.post(CHAT, chat("Q", model="c")) for _ in range(20)))
    assert {(each.status, each.headers["x-should-retry"]) for each in responses} == {(429, "false")}
    hints = {int(each.headers["retry-after-ms"]) for each in responses}
    assert len(hints) > 10 and min(hints) > 850_000
    assert provider.stats.calls == 1


async def test_geminis_retry_delay_is_honoured(cluster, provider):
    first(provider, lambda _: gemini_error(429, retry_after_s=1.5))
    assert (await ask_gemini(cluster, "gemini-a", "Q")).status == 200
    assert provider.calls[1].started_at - provider.calls[0].started_at >= 1.5


async def test_geminis_daily_quota_fails_at_once(cluster, provider):
    first(provider, lambda _: gemini_error(429, retry_after_s=1, quota_id=PER_DAY))
    assert (await ask_gemini(cluster, "gemini-b", "Q")).status == 429
    await paused_everywhere(cluster, "gemini-b")
    assert (await ask_gemini(cluster, "gemini-b", "Another")).status == 429
    assert provider.stats.calls == 1


async def test_no_money_is_one_call_and_a_final_error(cluster, provider):
    first(provider, lambda _: openai_error(429, type="insufficient_quota"))
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as sdk:
        with pytest.raises(openai.RateLimitError) as raised:
            await sdk.chat.completions.create(**chat("Q", model="d"))
    assert raised.value.type == "insufficient_quota" and provider.stats.calls == 1


async def test_a_request_that_can_never_fit_fails_alone(cluster, provider):
    too_large = "Request too large for e on tokens per min (TPM): Limit 100, Requested 200."
    first(provider, lambda _: openai_error(429, too_large, type="tokens", retry_after_s=900))
    response = await cluster.post(CHAT, chat("Long", model="e"))
    assert (response.status, response.headers["x-should-retry"]) == (429, "false")
    others = (cluster.post(CHAT, chat(f"Short {n}", model="e")) for n in range(10))
    assert {each.status for each in await asyncio.gather(*others)} == {200}
    assert provider.stats.calls == 11


async def test_sdk_retries_do_not_multiply_the_attempts(cluster, provider):
    def waiting():
        partitions = (p for each in cluster.workers for p in each.parts.worker.partitions.values())
        return sum(len(partition.flights.waiting) for partition in partitions)

    async def hook(call, request):
        await eventually(lambda: waiting() >= 10)
        return openai_error(503, retry_after_s=0.1)

    provider.hook = hook
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as sdk:
        asks = (sdk.chat.completions.create(**chat("Q", model="f")) for _ in range(10))
        errors = await asyncio.gather(*asks, return_exceptions=True)
    assert all(isinstance(error, openai.InternalServerError) for error in errors)
    assert provider.stats.calls == 3


@pytest.mark.parametrize("stream", [False, True])
async def test_a_429_that_comes_with_http_200_is_a_pause(cluster, provider, stream):
    error = '{"error":{"code":429,"message":"Please retry in 0.3s."}}'
    kind, text = ("text/event-stream", f"data: {error}\n\n") if stream else ("a/json", error)
    first(provider, lambda _: web.Response(text=text, content_type=kind))
    response = await cluster.post(CHAT, chat("Q", model=f"g{stream}", stream=stream))
    assert response.status == 200 and b"error" not in response.body
    assert provider.calls[1].started_at - provider.calls[0].started_at >= 0.3


async def test_a_fallbacks_answer_names_its_route_and_is_not_cached(cluster, provider):
    first(provider, lambda call: error_for(call, 503))
    responses = [await cluster.post(CHAT, chat("Q", model="shaky-1")) for _ in range(3)]
    assert [(r.headers["x-carpool-route"], r.headers["x-carpool-served"]) for r in responses] == [
        ("main", "called"),
        ("shaky", "called"),
        ("shaky", "cached"),
    ]
    assert [call.model for call in provider.calls] == ["shaky-1", "spare", "shaky-1"]


async def test_a_violation_is_never_a_success_nor_cached(cluster, provider):
    def prose(call):
        call.text = "Here is your JSON"
        return web.json_response(answer_body(call))

    first(provider, prose, calls=3)
    began = time.time()
    broken = await cluster.post(CHAT, body := chat("Q", model="h", **JSON_MODE))
    assert (broken.status, broken.json["error"]["code"]) == (502, "contract_violation")
    responses = await asyncio.gather(*(cluster.post(CHAT, body) for _ in range(20)))
    assert all(said(each.json).startswith("{") for each in responses)
    assert provider.stats.calls == 4

    async def letters():
        return [
            each for each in await cluster.events(cluster.topics.dead_letters) if each["at"] > began
        ]

    (letter,) = await eventually(letters)
    assert [attempt["result"] for attempt in letter["attempts"]] == ["violated"] * 2
