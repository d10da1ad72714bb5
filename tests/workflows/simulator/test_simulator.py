"""The simulator, as the official SDKs and a fault-injecting test see it."""

import asyncio
import base64
import datetime
import json
import math
import sys
import time
from typing import Literal

import aiohttp
import jsonschema_rs
import openai
import pytest
from google import genai
from google.genai import errors, types
from pydantic import BaseModel, Field

from carpool.workflows.simulator import (
    Simulator,
    answer_for,
    drop_connection,
    error_for,
    floats_for,
    send_frames,
    stream_frames,
    vector_for,
)
from carpool.workflows.simulator.instances import instance_of

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
CHAT = {"model": "sim-chat", "messages": HELLO, "temperature": 0}
ANSWER = answer_for("Hello")


class Line(BaseModel):
    name: str
    quantity: int = Field(ge=3, le=9)


class Order(BaseModel):
    state: Literal["open", "paid"]
    lines: list[Line] = Field(min_length=2)
    note: str | None


class Tree(BaseModel):
    children: list["Tree"]
    parent: "Tree | None"
    share: float = Field(gt=0, lt=1)
    code: str = Field(max_length=3)
    pair: tuple[int, bool]
    day: datetime.date
    tens: int = Field(multiple_of=10, lt=0)


@pytest.fixture
async def sim():
    async with Simulator() as simulator:
        yield simulator


@pytest.fixture
async def client(sim):
    async with openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="k", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(params=["v1", "v1beta"])
async def gemini(sim, request):
    options = types.HttpOptions(base_url=sim.url, api_version=request.param)
    async with genai.Client(api_key="k", http_options=options).aio as sdk:
        yield sdk.models


@pytest.fixture
async def http(sim):
    async with aiohttp.ClientSession(sim.url) as session:
        yield session


async def test_chat_is_answered_recorded_and_billed(sim, client):
    first = await client.chat.completions.create(**CHAT)
    second = await client.chat.completions.create(**CHAT)

    assert first.choices[0].message.content == second.choices[0].message.content == ANSWER
    assert first.id != second.id
    call = sim.calls[0]
    assert (call.path, call.body, call.status) == ("/v1/chat/completions", CHAT, 200)
    assert call.headers["AUTHORIZATION"] == "Bearer k"
    assert (sim.stats.calls, sim.stats.ok) == (2, 2)
    assert sim.stats.prompt_tokens == 2 * first.usage.prompt_tokens == 10


async def test_only_sampled_answers_carry_the_call_number(client):
    sampled = await client.chat.completions.create(model="m", messages=HELLO)
    seeded = await client.chat.completions.create(model="m", messages=HELLO, seed=0)

    assert sampled.choices[0].message.content == f"{ANSWER} #1"
    assert seeded.choices[0].message.content == ANSWER


async def test_chat_stream_ends_with_a_reason_and_usage(client):
    stream = await client.chat.completions.create(
        **CHAT, stream=True, stream_options={"include_usage": True}
    )
    *pieces, finish, usage = [chunk async for chunk in stream]

    assert "".join(chunk.choices[0].delta.content for chunk in pieces) == ANSWER
    assert finish.choices[0].finish_reason == "stop"
    assert (usage.choices, usage.usage.prompt_tokens) == ([], 5)


async def test_chat_follows_schemas_json_mode_and_forced_tools(client):
    parsed = await client.chat.completions.parse(**CHAT, response_format=Order)
    assert parsed.choices[0].message.parsed.lines[0].name == ANSWER

    loose = await client.chat.completions.create(**CHAT, response_format={"type": "json_object"})
    assert json.loads(loose.choices[0].message.content) == {"answer": ANSWER}

    tools = [openai.pydantic_function_tool(Line), openai.pydantic_function_tool(Order)]
    named = {"type": "function", "function": {"name": "Line"}}
    forced = await client.chat.completions.parse(**CHAT, tools=tools, tool_choice=named)
    assert forced.choices[0].message.tool_calls[0].function.parsed_arguments.quantity == 3

    async with client.chat.completions.stream(**CHAT, tools=tools, tool_choice="required") as live:
        final = await live.get_final_completion()
    assert final.choices[0].message.tool_calls[0].function.parsed_arguments.note == ANSWER


async def test_responses_plain_streamed_structured_and_with_tools(client):
    ask = {"model": "m", "input": "Hello", "temperature": 0}
    assert (await client.responses.create(**ask)).output_text == ANSWER

    async with client.responses.stream(**ask, text_format=Order) as live:
        deltas = [e.delta async for e in live if e.type == "response.output_text.delta"]
        final = await live.get_final_response()
    assert Order.model_validate_json("".join(deltas)) == final.output_parsed

    tools = [openai.pydantic_function_tool(Line)]
    async with client.responses.stream(**ask, tools=tools, tool_choice="required") as live:
        final = await live.get_final_response()
    assert final.output[0].parsed_arguments.name == ANSWER


def test_instances_fit_recursive_and_bounded_schemas():
    schema = Tree.model_json_schema()
    instance = instance_of(schema, "some text")

    assert jsonschema_rs.is_valid(schema, instance)
    assert Tree.model_validate(instance).children


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
async def test_embeddings_take_every_form_of_input(sim, client, options):
    for given, inputs in [
        ("a", ["a"]),
        (["a", "b"], ["a", "b"]),
        ([1, 2], [[1, 2]]),
        ([[1, 2], [3]], [[1, 2], [3]]),
    ]:
        reply = await client.embeddings.create(model="m", input=given, dimensions=5, **options)
        assert [row.embedding for row in reply.data] == [floats_for(one, 5) for one in inputs]
    assert sim.stats.inputs == 6


def test_vectors_are_finite_and_distinct():
    vectors = {vector_for(str(i), 2) for i in range(5000)}
    vectors |= {vector_for([1], 2), vector_for("[1]", 2), vector_for("1", 2, "CLUSTERING")}

    assert len(vectors) == 5003
    assert all(math.isfinite(value) for value in floats_for("a", 100_000))


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b'{"model":"m"}',
        b'{"model":"m","input":[]}',
        b'{"model":"m","input":["a",""]}',
        b'{"model":"m","input":["a",[1]]}',
        b'{"model":"m","input":["a","b","c"]}',
        b'{"model":"m","input":"a","dimensions":-1}',
    ],
)
async def test_bad_embedding_requests_are_refused_unbilled(sim, http, body):
    sim.max_inputs = 2
    reply = await http.post("/v1/embeddings", data=body)

    assert (reply.status, (await reply.json())["error"]["type"]) == (400, "invalid_request_error")
    assert sim.stats.inputs == 0


async def test_images_models_and_large_bodies(sim, client):
    images = await client.images.generate(model="gpt-image-1", prompt="x" * 5_000_000, n=2)
    png = base64.b64decode(images.data[1].b64_json)

    assert png.startswith(b"\x89PNG") and answer_for("x" * 5_000_000).encode() in png
    assert [model.id async for model in client.models.list()] == sim.models
    assert (sim.stats.calls, sim.stats.listings) == (1, 1)


async def test_azure_streams_open_with_an_empty_chunk(sim):
    sim.api_key = "k"
    async with openai.AsyncAzureOpenAI(azure_endpoint=sim.url, api_key="k", api_version="1") as sdk:
        first, *rest = [c async for c in await sdk.chat.completions.create(**CHAT, stream=True)]

    assert first.choices == []
    assert "".join(chunk.choices[0].delta.content or "" for chunk in rest) == ANSWER
    assert sim.calls[0].path == "/openai/deployments/sim-chat/chat/completions"


async def test_geminis_openai_endpoint_has_its_quirks(http):
    path = "/v1beta/openai/embeddings"
    ask = {"model": "m", "input": ["a", "b"], "encoding_format": "base64"}
    body = await (await http.post(path, json=ask)).json()
    assert [row.get("index") for row in body["data"]] == [None, 1]
    assert body["data"][0]["embedding"] == floats_for("a", 8)
    assert "usage" not in body

    refused = await http.post(path, json=ask | {"input": ["a"] * 101})
    assert (await refused.json())[0]["error"]["code"] == 400


async def test_gemini_generates_streams_and_follows_schemas(gemini):
    ask = {"model": "gemini-2.5-flash", "contents": "Hello"}
    cold = {"temperature": 0}
    assert (await gemini.generate_content(**ask, config=cold)).text == ANSWER

    chunks = [chunk async for chunk in await gemini.generate_content_stream(**ask, config=cold)]
    assert "".join(chunk.text for chunk in chunks) == ANSWER
    assert [chunk.candidates[0].finish_reason for chunk in chunks] == [None, None, None, "STOP"]

    structured = cold | {"response_mime_type": "application/json", "response_schema": Order}
    assert (await gemini.generate_content(**ask, config=structured)).parsed.note == ANSWER

    function = {"name": "add", "parameters_json_schema": Line.model_json_schema()}
    forced = cold | {
        "tools": [{"function_declarations": [function]}],
        "tool_config": {"function_calling_config": {"mode": "ANY"}},
    }
    (made,) = (await gemini.generate_content(**ask, config=forced)).function_calls
    assert (made.name, made.args) == ("add", {"name": ANSWER, "quantity": 3})


async def test_gemini_embeds_and_pages_its_models(sim, gemini):
    model = "gemini-embedding-001"
    config = {"task_type": "CLUSTERING", "output_dimensionality": 3}
    reply = await gemini.embed_content(model=model, contents=["a", "b"], config=config)
    assert [row.values for row in reply.embeddings] == [
        floats_for(t, 3, "CLUSTERING") for t in "ab"
    ]

    with pytest.raises(errors.ClientError, match="at most 100"):
        await gemini.embed_content(model=model, contents=["a"] * 101)

    names = [entry.name async for entry in await gemini.list(config={"page_size": 3})]
    assert names == [f"models/{name}" for name in sim.models]
    assert sim.stats.listings == 3


async def test_gemini_forms_that_its_sdk_does_not_send(http):
    content = {"parts": {"text": "Hello"}}
    ask = {"contents": content, "generation_config": {"temperature": 0}}
    chunks = await (await http.post("/v1/models/m:streamGenerateContent", json=ask)).json()
    assert "".join(c["candidates"][0]["content"]["parts"][0]["text"] for c in chunks) == ANSWER

    one = await (await http.post("/v1/models/m:embedContent", json={"content": content})).json()
    assert one["embedding"]["values"] == floats_for("Hello", 8)


async def test_quota_throttles_each_dialect_in_its_own_words(sim, client, gemini):
    sim.calls_per_s, sim.burst, sim.rate_headers, sim.retry_after_s = 0.05, 1, True, 1.5
    await client.chat.completions.create(**CHAT)

    with pytest.raises(openai.RateLimitError, match="Rate limit reached") as caught:
        await client.chat.completions.create(**CHAT)
    headers = caught.value.response.headers
    assert (headers["retry-after"], headers["retry-after-ms"]) == ("2", "1500")
    assert headers["x-ratelimit-limit-requests"] == "3"
    assert headers["x-ratelimit-remaining-requests"] == "0"

    with pytest.raises(errors.ClientError) as caught:
        await gemini.generate_content(model="m", contents="Hello")
    assert caught.value.details["error"]["details"][1]["retryDelay"] == "1.5s"

    sim.calls_per_s = 1000
    await asyncio.sleep(0.01)
    await client.chat.completions.create(**CHAT)
    assert (sim.stats.ok, sim.stats.throttled) == (2, 2)


async def test_token_quota_tells_too_large_from_used_up(sim, client):
    sim.tokens_per_min = 100
    with pytest.raises(openai.RateLimitError, match=r"too large.*Limit 100, Requested 101"):
        await client.embeddings.create(model="m", input="x" * 404)
    await client.embeddings.create(model="m", input="x" * 400)
    with pytest.raises(openai.RateLimitError, match=r"Rate limit reached.*TPM"):
        await client.embeddings.create(model="m", input="x" * 400)


async def test_a_wrong_key_is_refused(sim, client, gemini):
    sim.api_key = "another"
    with pytest.raises(openai.AuthenticationError):
        await client.chat.completions.create(**CHAT)
    with pytest.raises(errors.ClientError, match="API_KEY_INVALID"):
        await gemini.generate_content(model="m", contents="Hello")


async def test_a_hook_can_hold_calls_and_fail_some(sim, client):
    release = asyncio.Event()

    async def hook(call, request):
        await release.wait()
        return error_for(call, 503) if call.number == 1 else None

    sim.hook = hook
    asking = [client.chat.completions.create(**CHAT) for _ in range(3)]
    replies = asyncio.gather(*asking, return_exceptions=True)
    await sim.wait_for_calls(3)
    release.set()

    assert sum(isinstance(reply, openai.InternalServerError) for reply in await replies) == 1
    assert [call.status for call in sim.calls] == [503, 200, 200]
    assert sim.stats.peak_concurrency == 3


async def test_a_hook_can_cut_a_stream(sim, http):
    async def hook(call, request):
        await send_frames(call, request, stream_frames(call)[:2])
        return drop_connection(request)

    sim.hook = hook
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await http.post("/v1/chat/completions", json=CHAT | {"stream": True})).read()
    assert (sim.stats.ok, sim.calls[0].hung_up) == (0, False)


async def test_a_caller_leaving_mid_stream_is_noticed(sim, client):
    sim.chunk_interval_s = 60
    async with await client.chat.completions.create(**CHAT, stream=True) as stream:
        await anext(stream)
    async with asyncio.timeout(5):
        while sim.in_flight:
            await asyncio.sleep(0.005)

    assert (sim.calls[0].hung_up, sim.calls[0].status, sim.stats.ok) == (True, 200, 0)


async def test_an_outage_cuts_open_calls_and_ends_on_the_same_port(sim, client):
    sim.latency_s = 60
    asking = asyncio.create_task(client.chat.completions.create(**CHAT))
    await sim.wait_for_calls(1)
    await sim.stop()
    for attempt in (asking, client.chat.completions.create(**CHAT)):
        with pytest.raises(openai.APIConnectionError):
            await attempt

    sim.latency_s = 0
    await sim.start()
    await client.chat.completions.create(**CHAT)
    assert [(call.status, call.hung_up) for call in sim.calls] == [(None, False), (200, False)]


async def test_it_runs_in_its_own_process_and_is_steered_over_http():
    command = ["-m", "carpool.cli.simulator", "--dimensions", "2"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        async with aiohttp.ClientSession(url) as http:
            assert (await http.post("/_set", json={"latency": 1})).status == 400
            assert (await http.post("/_set", json={"latency_s": "long"})).status == 400
            assert (await http.post("/_set", json={"latency_s": 0.06})).status == 200

            started = time.monotonic()
            reply = await http.post("/v1/embeddings", json={"model": "m", "input": "a"})
            assert time.monotonic() - started >= 0.05
            assert (await reply.json())["data"][0]["embedding"] == floats_for("a", 2)

            assert (await (await http.get("/_stats")).json())["inputs"] == 1
            assert (await (await http.post("/_reset")).json())["calls"] == 0
    finally:
        process.terminate()
    assert await process.wait() == 0
