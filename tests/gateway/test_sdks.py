"""Every endpoint, through the official SDKs and the libraries that are built on them."""

import asyncio
import base64
import json

import instructor
import openai
import pytest
from aiohttp import web
from google.genai import errors as gemini_errors
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from carpool.workflows.simulator import (
    answer_body,
    answer_for,
    error_for,
    floats_for,
    stream_frames,
)
from tests.gateway.conftest import ACME, KEYS
from tests.gateway.helpers import (
    FLASH,
    answer_with,
    closed_with,
    gemini_sdk,
    openai_sdk,
    stream_with,
    text_of,
)
from tests.rigs.cluster import CHAT, chat, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

EMBEDDER = "gemini-embedding-001"


class Invoice(BaseModel):
    reason: str
    total: int


TOOL = {"name": "file_invoice", "parameters": Invoice.model_json_schema()}
FORCED = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}


def azure_sdk(cluster):
    options = {"api_key": KEYS["acme"], "api_version": "2024-10-21"}
    return closed_with(cluster, openai.AsyncAzureOpenAI(azure_endpoint=cluster.url, **options))


@pytest.mark.parametrize(
    ("connect", "model", "path"),
    [
        (openai_sdk, "sim-chat", CHAT),
        (openai_sdk, "fast", CHAT),
        (openai_sdk, FLASH, "/v1beta/openai/chat/completions"),
        (azure_sdk, "sim-chat", CHAT),
        (azure_sdk, "my-deployment", "/openai/deployments/my-deployment/chat/completions"),
    ],
)
@pytest.mark.parametrize("extra", [{}, FORCED], ids=["text", "tool"])
async def test_chat_arrives_unchanged(cluster, sim, prompt, connect, model, path, extra):
    create, body = connect(cluster).chat.completions.create, chat(prompt, model=model, **extra)
    answer = await create(**body)
    stream = await create(**body, stream=True, stream_options={"include_usage": True})
    chunks = [chunk.to_dict() async for chunk in stream]

    whole, streamed = sim.calls
    assert whole.path == streamed.path == path
    assert whole.body == body | {"model": model.replace("fast", "sim-chat")}
    assert answer.to_dict() == answer_body(whole)
    assert chunks == [json.loads(frame[6:]) for frame in stream_frames(streamed)[:-1]]


@pytest.mark.parametrize("connect", [openai_sdk, azure_sdk])
@pytest.mark.parametrize(
    "extra", [{}, {"tools": [{"type": "function", **TOOL}], "tool_choice": "required"}]
)
async def test_responses_arrive_unchanged(cluster, sim, prompt, connect, extra):
    responses, body = connect(cluster).responses, {"model": "sim-chat", "input": prompt, **extra}
    answer = await responses.create(**body)
    events = [event.to_dict() async for event in await responses.create(**body, stream=True)]

    whole, streamed = sim.calls
    assert whole.body == body
    assert answer.to_dict() == answer_body(whole)
    assert events == [json.loads(each.partition(b"data:")[2]) for each in stream_frames(streamed)]


async def test_structured_output_streamed_and_not(cluster, sim, prompt):
    sdk = openai_sdk(cluster)
    chatting = chat(prompt, response_format=Invoice)
    responding = {"model": "sim-chat", "input": prompt, "text_format": Invoice}
    got = [(await sdk.chat.completions.parse(**chatting)).choices[0].message.parsed]
    async with sdk.chat.completions.stream(**chatting) as stream:
        got.append((await stream.get_final_completion()).choices[0].message.parsed)
    got.append((await sdk.responses.parse(**responding)).output_parsed)
    async with sdk.responses.stream(**responding) as stream:
        got.append((await stream.get_final_response()).output_parsed)

    assert got == [Invoice.model_validate_json(call.text) for call in sim.calls]


@pytest.mark.parametrize(
    ("connect", "model"),
    [(openai_sdk, "sim-embed"), (openai_sdk, EMBEDDER), (azure_sdk, "my-deployment")],
)
async def test_embeddings(cluster, prompt, connect, model):
    texts = [f"{prompt} {n}" for n in range(3)]
    create = connect(cluster).embeddings.create
    many = await create(model=model, input=texts, dimensions=4)
    one = await create(model=model, input=prompt, encoding_format="float")

    assert [(row.index, row.embedding) for row in many.data] == [
        (n, floats_for(text, 4)) for n, text in enumerate(texts)
    ]
    assert one.data[0].embedding == floats_for(prompt, 8)


async def test_images_streamed_and_not(cluster, sim, prompt):
    generate = openai_sdk(cluster).images.generate
    image = await generate(model="gpt-image-1", prompt=prompt)
    assert sim.calls[0].text.encode() in base64.b64decode(image.data[0].b64_json)

    kinds = ("partial_image", "completed")
    sent = [{"type": f"image_generation.{kind}", "b64_json": kind} for kind in kinds]
    stream_with(sim, lambda call: [b"data: %b\n\n" % json.dumps(each).encode() for each in sent])
    stream = await generate(model="gpt-image-1", prompt=prompt, stream=True)
    assert [event.to_dict() async for event in stream] == sent


@pytest.mark.parametrize("version", ["v1", "v1beta"])
async def test_gemini_text_and_embeddings(cluster, sim, prompt, version):
    sdk = gemini_sdk(cluster, api_version=version)
    asked = {"model": FLASH, "contents": prompt, "config": {"temperature": 0}}
    answer = await sdk.models.generate_content(**asked)
    chunks = [chunk.text async for chunk in await sdk.models.generate_content_stream(**asked)]
    config = {"task_type": "CLUSTERING", "output_dimensionality": 4}
    vectors = await sdk.models.embed_content(model=EMBEDDER, contents=["a", "b"], config=config)

    assert answer.text == answer_for(prompt)
    assert chunks == sim.calls[1].pieces()
    assert [row.values for row in vectors.embeddings] == [
        floats_for(text, 4, "CLUSTERING") for text in "ab"
    ]
    assert all(call.path.startswith(f"/{version}/models/") for call in sim.calls)


async def test_gemini_tool_calls_and_structured_output(cluster, sim, prompt):
    sdk = gemini_sdk(cluster)
    function = {"name": TOOL["name"], "parameters_json_schema": TOOL["parameters"]}
    calling = {"function_calling_config": {"mode": "ANY"}}
    tools = {"tools": [{"function_declarations": [function]}], "tool_config": calling}
    schema = {"response_mime_type": "application/json", "response_schema": Invoice}
    generate, stream = sdk.models.generate_content, sdk.models.generate_content_stream
    asked = {"model": FLASH, "contents": prompt}

    got = [(await generate(**asked, config=tools)).function_calls[0].args]
    got += [chunk.function_calls[0].args async for chunk in await stream(**asked, config=tools)]
    got.append((await generate(**asked, config=schema)).parsed.model_dump())
    got.append(json.loads("".join([c.text async for c in await stream(**asked, config=schema)])))

    assert got == [json.loads(call.text) for call in sim.calls]


async def test_gemini_as_curl_sends_it(cluster, sim, prompt):
    """In snake_case, with the key in the query, and a stream that is one JSON array."""

    async def post(model, method, body):
        path = f"/v1beta/models/{model}:{method}?key={KEYS['acme']}"
        return (await cluster.post(path, body)).json

    content = {"parts": [{"text": prompt}]}
    body = {"contents": [content], "generation_config": {"temperature": 0}}
    answers = [await post(FLASH, "generateContent", body) for _ in range(2)]
    array = await post(FLASH, "streamGenerateContent", body)
    one = await post(EMBEDDER, "embedContent", {"content": content, "output_dimensionality": 3})

    whole, streamed, _ = sim.calls
    assert answers == [answer_body(whole)] * 2
    assert array == [json.loads(frame[6:]) for frame in stream_frames(streamed)]
    assert one["embedding"]["values"] == floats_for(prompt, 3)
    assert not any("key" in call.query for call in sim.calls)


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["unnumbered", "all-zero"])
async def test_parallel_tool_calls_as_google_streams_them(cluster, sim, prompt, index):
    function = {"name": TOOL["name"], "arguments": '{"reason":"due","total":1}'}
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls = [{"id": name, "function": function, **signed, **index} for name in "ab"]
    choices = [{"index": 0, "delta": {"tool_calls": [call]}} for call in calls]
    sent = [{"choices": [each]} for each in (*choices, {"index": 0, "finish_reason": "stop"})]
    stream_with(sim, lambda call: [b"data: %b\n\n" % json.dumps(each).encode() for each in sent])

    body = chat(prompt, model=FLASH, stream=True, **FORCED)
    stream = await openai_sdk(cluster).chat.completions.create(**body)

    assert [chunk.to_dict() async for chunk in stream] == sent


async def test_unknown_fields_pass_through_both_ways(cluster, sim, prompt):
    answer_with(sim, lambda call: web.json_response(answer_body(call) | {"novel": [1.5, "é"]}))
    sent = (
        b'{ "zeta": 1.50, "big": 123456789012345678901234567890,\n'
        + (json.dumps(chat(prompt)).encode()[1:])
    )
    got = await cluster.post(CHAT, sent, ACME | {"openai-beta": "x=1", "cookie": "secret"})

    assert sim.calls[0].raw == sent
    assert sim.calls[0].headers["openai-beta"] == "x=1"
    assert "cookie" not in sim.calls[0].headers
    assert got.json["novel"] == [1.5, "é"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_providers_error_keeps_its_status_and_body(cluster, sim, prompt, stream):
    answer_with(sim, lambda call: error_for(call, 422, "Too vague."))
    with pytest.raises(openai.UnprocessableEntityError) as raised:
        await openai_sdk(cluster).chat.completions.create(**chat(prompt, stream=stream))
    with pytest.raises(openai.UnprocessableEntityError) as wrapped:
        await openai_sdk(cluster).chat.completions.create(**chat(prompt, model=FLASH))
    sdk = gemini_sdk(cluster)
    with pytest.raises(gemini_errors.ClientError) as googles:
        await sdk.models.generate_content(model=FLASH, contents=prompt)

    bodies = [raised.value.response.json(), wrapped.value.response.json(), googles.value.details]
    assert bodies == [json.loads(error_for(call, 422, "Too vague.").body) for call in sim.calls]


async def test_a_providers_error_page_cannot_run_as_the_gateways(cluster, sim, prompt):
    page = "<script>alert(1)</script>"
    answer_with(sim, lambda call: web.Response(status=400, text=page, content_type="text/html"))
    got = await cluster.post(CHAT, chat(prompt), ACME)

    assert (got.status, got.body.decode()) == (400, page)
    assert got.headers["content-security-policy"] == "sandbox"


async def test_models_are_listed_for_each_tenant_and_dialect(cluster, sim):
    async def listed(sdk):
        return {model.id async for model in sdk.models.list()}

    async def complete():
        return await listed(openai_sdk(cluster)) == {*sim.models, "fast", "my-deployment"}

    await eventually(complete)
    listings, bolt = sim.stats.listings, gemini_sdk(cluster, KEYS["bolt"])
    assert await listed(openai_sdk(cluster, key=KEYS["bolt"])) == {"sim-chat", "fast", FLASH}
    assert await listed(azure_sdk(cluster)) == {*sim.models, "fast", "my-deployment"}
    assert [model.name async for model in await bolt.models.list()] == [f"models/{FLASH}"]
    assert (await bolt.models.get(model=FLASH)).supported_actions == ["generateContent"]
    assert (await openai_sdk(cluster).models.retrieve("fast")).owned_by == "sim"
    with pytest.raises(openai.NotFoundError):
        await openai_sdk(cluster, key=KEYS["bolt"]).models.retrieve("gpt-5.4-mini")
    assert sim.stats.listings == listings


async def test_an_unavailable_model_costs_one_call(cluster, sim, prompt):
    async def not_found(call, request):
        return error_for(call, 404, f"The model {call.model} does not exist.")

    sim.hook = not_found
    assert (await cluster.post(CHAT, chat(prompt, model="sim-chta"), ACME)).status == 404
    with pytest.raises(openai.NotFoundError) as raised:
        await openai_sdk(cluster).chat.completions.create(**chat(prompt, model="sim-chta"))
    sdk = gemini_sdk(cluster)
    for model in ("gemini-0", "sim-chat"):  # The second is served, but in the other dialect.
        with pytest.raises(gemini_errors.ClientError) as googles:
            await sdk.models.generate_content(model=model, contents=prompt)
        assert (googles.value.code, googles.value.status) == (404, "NOT_FOUND")

    assert raised.value.code == "model_not_found"
    assert [call.model for call in sim.calls] == ["sim-chta", "gemini-0"]


async def test_other_paths_say_what_is_served(cluster):
    with pytest.raises(openai.NotFoundError, match=f"{CHAT}.*generateContent.*/v1/models"):
        await openai_sdk(cluster).fine_tuning.jobs.list()
    sdk = gemini_sdk(cluster)
    with pytest.raises(gemini_errors.ClientError, match=r"NOT_FOUND.*streamGenerateContent"):
        await sdk.tunings.get(name="tunedModels/a")
    assert (await cluster.get("/v1/embeddings", ACME)).status == 405


def with_parse(sdk):
    async def extract(prompt):
        messages = [{"role": "user", "content": prompt}]
        answer = await sdk.chat.completions.parse(
            model="gpt-4o-mini", messages=messages, response_format=Invoice
        )
        return answer.choices[0].message.parsed

    return extract


def with_langchain(sdk):
    headers = {"x-carpool-workload": "extraction"}
    model = ChatOpenAI(
        model="gpt-4o-mini",
        base_url=str(sdk.base_url),
        api_key=sdk.api_key,
        default_headers=headers,
        http_async_client=sdk._client,  # One that gets closed.
    )
    return model.with_structured_output(Invoice).ainvoke


def with_instructor(sdk):
    create = instructor.from_openai(sdk).chat.completions.create
    return lambda prompt: create(
        model="gpt-4o-mini", messages=[{"role": "user", "content": prompt}], response_model=Invoice
    )


def with_pydantic_ai(sdk, api=OpenAIChatModel):
    model = api("gpt-4o-mini", provider=OpenAIProvider(openai_client=sdk))
    agent = Agent(model, output_type=Invoice)

    async def extract(prompt):
        return (await agent.run(prompt)).output

    return extract


def with_pydantic_ai_responses(sdk):
    return with_pydantic_ai(sdk, OpenAIResponsesModel)


@pytest.mark.parametrize(
    "library",
    [with_parse, with_langchain, with_instructor, with_pydantic_ai, with_pydantic_ai_responses],
)
async def test_fifty_duplicate_extractions_make_one_call(cluster, sim, prompt, library):
    headers = {"x-carpool-workload": "extraction"}
    extractors = [library(openai_sdk(cluster, n, default_headers=headers)) for n in range(2)]
    got = await asyncio.gather(*(extractors[n % 2](prompt) for n in range(50)))

    (call,) = sim.calls
    assert "temperature" not in call.body
    assert [each.model_dump() for each in got] == [json.loads(call.text)] * 50


async def test_extraction_leaves_sampled_prose_unshared(cluster, sim, prompt):
    sdk = openai_sdk(cluster, default_headers={"x-carpool-workload": "extraction"})
    body = chat(prompt, temperature=1, stream=True)
    streams = [await sdk.chat.completions.create(**body) for _ in range(2)]

    assert len({text_of([chunk async for chunk in each]) for each in streams}) == 2
    assert streams[0].response.headers["x-carpool-unshared"] == "sampled"
