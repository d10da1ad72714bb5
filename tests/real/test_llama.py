"""Through Carpool, the SDK gets from a real model server what a direct call gets."""

import asyncio
import math
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL
from tests.rigs.cluster import Cluster, chat

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

QUESTION = chat("What is the capital of France?", model=CHAT_MODEL, max_tokens=40)


@pytest.fixture
async def sdks(request, kafka, tmp_path):
    """One SDK that calls the server, and one that calls Carpool."""
    server = request.getfixturevalue(getattr(request, "param", "chat_server"))
    async with (
        Cluster(kafka, server, tmp_path) as cluster,
        openai.AsyncOpenAI(base_url=f"{server}/v1", api_key="none") as direct,
        openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as through,
    ):
        yield direct, through


def lasting(answer):
    """All but what differs between any two calls."""
    return answer.model_dump(exclude={"id", "created", "timings"})


async def test_duplicates_share_the_answer_of_a_direct_call(sdks):
    direct, through = sdks
    expected = await direct.chat.completions.create(**QUESTION)
    answers = await asyncio.gather(*(through.chat.completions.create(**QUESTION) for _ in range(9)))

    assert "Paris" in expected.choices[0].message.content
    assert [lasting(answer) for answer in answers] == [lasting(expected)] * 9
    assert len({answer.id for answer in answers}) == 1


async def test_shared_streams_have_the_chunks_of_a_direct_stream(sdks):
    async def read(sdk):
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        return [chunk async for chunk in await sdk.chat.completions.create(**QUESTION, **usage)]

    direct, through = sdks
    expected = await read(direct)
    streams = await asyncio.gather(*(read(through) for _ in range(9)))

    assert len(expected) > 5
    assert [list(map(lasting, each)) for each in streams] == [list(map(lasting, expected))] * 9
    assert len({each[0].id for each in streams}) == 1


async def test_responses_streamed_and_not(sdks):
    asked = {"model": CHAT_MODEL, "input": "What is the capital of Italy?", "temperature": 0}
    asked["max_output_tokens"] = 40

    async def read(sdk):
        whole = await sdk.responses.create(**asked)
        events = [event async for event in await sdk.responses.create(**asked, stream=True)]
        return whole.output_text, [(each.type, getattr(each, "delta", "")) for each in events]

    expected, got = [await read(sdk) for sdk in sdks]
    assert "Rome" in expected[0]
    assert got == expected


async def test_structured_output(sdks):
    class Capital(BaseModel):
        city: Literal["Rome", "Paris"]

    answers = [
        await sdk.chat.completions.parse(**QUESTION, response_format=Capital) for sdk in sdks
    ]

    expected, got = (answer.choices[0].message for answer in answers)
    assert isinstance(got.parsed, Capital)
    assert got.content == expected.content


async def test_an_error_and_the_model_list(sdks):
    async def read(sdk):
        with pytest.raises(openai.BadRequestError) as refused:
            await sdk.chat.completions.create(**chat("word " * 3000, model=CHAT_MODEL))
        return refused.value.body, [model.id async for model in sdk.models.list()]

    expected, got = [await read(sdk) for sdk in sdks]
    assert got == expected


@pytest.mark.parametrize("sdks", ["embedding_server"], indirect=True)
async def test_batched_vectors_match_direct_ones(sdks):
    async def embed(sdk, texts, **options):
        answer = await sdk.embeddings.create(model=EMBEDDING_MODEL, input=texts, **options)
        return [row.embedding for row in answer.data]

    direct, through = sdks
    texts = ["A cat sleeps.", "A kitten is napping.", *(f"Invoice {n} is due." for n in range(30))]
    expected = [(await embed(direct, text))[0] for text in texts]
    # Overlapping requests in both encodings, which Carpool splits, merges and puts back in order.
    starts = range(0, len(texts), 4)
    forms = [{}, {"encoding_format": "float"}] * 4
    asked = zip(starts, forms, strict=True)
    got = await asyncio.gather(*(embed(through, texts[n : n + 9], **form) for n, form in asked))

    assert math.dist(expected[0], expected[1]) < 0.8 * math.dist(expected[0], expected[2])
    for start, vectors in zip(starts, got, strict=True):
        assert vectors == [pytest.approx(each, abs=1e-5) for each in expected[start : start + 9]]
