"""Requests share input by input, and inputs go out together."""

import asyncio
import base64

import pytest
from google import genai
from openai import AsyncOpenAI

from carpool.workflows.simulator import floats_for, tokens_in, vector_for
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    WAYS,
    gemini,
    on_the_shared_loop,
    texts,
    vectors_for,
)

pytestmark = on_the_shared_loop


@pytest.mark.parametrize("way", WAYS)
async def test_only_inputs_that_are_not_cached_are_sent(rig, way):
    a, b, c = texts(3)
    assert await rig.embed([a], way) == vectors_for([a])
    assert await rig.embed([b, a, c, b], way) == vectors_for([b, a, c, b])
    assert sorted(rig.sent) == [a, b, c]


async def test_overlapping_requests_share_in_flight_however_they_came(rig):
    own, release = texts(5), rig.hold()
    asks = {"openai": own[:3], "client": own[1:4], "kafka": own[2:]}
    answers = asyncio.gather(*(rig.embed(inputs, way) for way, inputs in asks.items()))
    await rig.until_waiting(9)
    release.set()
    assert await answers == [vectors_for(inputs) for inputs in asks.values()]
    assert sorted(rig.sent) == own


async def test_inputs_that_wait_for_a_busy_route_go_out_in_one_call(rig):
    (first, *rest), release = texts(31), rig.hold()
    running = asyncio.ensure_future(rig.embed([first], model="single-a"))
    await rig.provider.wait_for_calls(1)
    ways = ("openai", "client", "openai")
    asks = [rig.embed([text], ways[n % 3], "single-a") for n, text in enumerate(rest)]
    answers = asyncio.gather(running, *asks)
    await rig.until_waiting(31)
    release.set()
    assert await answers == [vectors_for([text]) for text in (first, *rest)]
    assert [len(call.inputs) for call in rig.provider.calls] == [1, 30]


async def test_inputs_with_other_options_never_go_out_together(rig):
    (first, text), release = texts(2), rig.hold()
    bodies = [{"input": text}, {"input": text, "dimensions": 4}, {"input": [7, 8, 9]}]
    running = asyncio.ensure_future(rig.embed([first], model="single-b"))
    await rig.provider.wait_for_calls(1)
    answers = asyncio.gather(*(rig.ask(EMBEDDINGS, {"model": "single-b"} | b) for b in bodies))
    await rig.until_waiting(4)
    release.set()
    await running
    expected = [floats_for(text, 8), floats_for(text, 4), floats_for([7, 8, 9], 8)]
    assert [each["data"][0]["embedding"] for each in await answers] == expected
    assert len(rig.provider.calls) == 4


@pytest.mark.parametrize("way", ["http", "kafka"])
async def test_float_and_base64_share_one_input(rig, way):
    own, release = texts(2), rig.hold()
    body = {"model": "sim-embed", "input": own}
    asks = (rig.ask(EMBEDDINGS, body | {"encoding_format": f}, way) for f in ("float", "base64"))
    answers = asyncio.gather(*asks)
    await rig.until_waiting(4)
    release.set()
    plain, packed = ([row["embedding"] for row in each["data"]] for each in await answers)
    assert plain == vectors_for(own)
    assert list(map(base64.b64decode, packed)) == [vector_for(text, 8) for text in own]
    assert sorted(rig.sent) == own


@pytest.mark.parametrize("way", ["openai", "kafka"])
async def test_token_arrays_share_with_each_other(rig, way):
    one, two = [len(way), 2, 3], [len(way), 23]
    flat = await rig.ask(EMBEDDINGS, {"model": "sim-embed", "input": one}, way)
    assert [row["embedding"] for row in flat["data"]] == vectors_for([one])
    assert await rig.embed([two, one], way) == vectors_for([two, one])
    assert rig.sent == [one, two]


async def test_whitespace_in_an_input_counts(rig):
    (text,) = texts(1)
    own = [text, f"{text} ", f"\n{text}"]
    assert await rig.embed(own) == vectors_for(own)


async def test_gemini_task_types_and_widths_are_different_inputs(rig):
    (text,) = texts(1)
    asked = [("RETRIEVAL_QUERY", 8), ("RETRIEVAL_DOCUMENT", 8), ("RETRIEVAL_QUERY", 4)]
    url, items = gemini([])[0], []
    for task, width in asked:
        items += gemini([text], taskType=task, outputDimensionality=width)[1]["requests"]
    answer = await rig.ask(url, {"requests": items})
    expected = [floats_for(text, width, task) for task, width in asked]
    assert [row["values"] for row in answer["embeddings"]] == expected
    single = await rig.ask(url.replace("batchEmbedContents", "embedContent"), items[1])
    assert single["embedding"]["values"] == expected[1]
    assert rig.sent == [text] * 3


async def test_the_official_sdks_may_send_more_than_the_provider_takes(rig):
    many, more = texts(2100), texts(250)
    async with AsyncOpenAI(base_url=f"{rig.cluster.url}/v1", api_key="none") as client:
        answer = await client.embeddings.create(model="sim-embed", input=many)
    assert [row.embedding for row in answer.data] == vectors_for(many)
    google = genai.Client(api_key="none", http_options={"base_url": rig.cluster.url})
    async with google.aio as client:
        answer = await client.models.embed_content(model="gemini-embedding-001", contents=more)
    assert [row.values for row in answer.embeddings] == vectors_for(more)
    assert {call.status for call in rig.provider.calls} == {200}
    assert rig.billed == 2350


async def test_usage_is_each_callers_share_and_the_same_on_a_hit(rig):
    short, long = texts(2)
    long *= 20
    both = await rig.ask(EMBEDDINGS, {"model": "sim-embed", "input": [short, long]})
    assert both["usage"]["prompt_tokens"] == rig.provider.stats.prompt_tokens
    again = await rig.ask(EMBEDDINGS, {"model": "sim-embed", "input": [short, long]}, "kafka")
    assert again["usage"] == both["usage"]
    shares = [
        (await rig.ask(EMBEDDINGS, {"model": "sim-embed", "input": text}))["usage"]["total_tokens"]
        for text in (short, long)
    ]
    assert sum(shares) == both["usage"]["prompt_tokens"]
    assert shares == pytest.approx([tokens_in(short), tokens_in(long)], abs=2)
    assert rig.billed == 2
