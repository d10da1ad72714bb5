"""llama.cpp's Messages endpoint, reranker and completions, through Carpool and directly."""

import asyncio

import anthropic
import openai
import pytest

from tests.real.conftest import CHAT_MODEL, RERANKING_MODEL
from tests.rigs.cluster import Cluster

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
# The SDK no longer has a temperature, but this server takes one.
QUESTION = {"model": CHAT_MODEL, "max_tokens": 40, "messages": MESSAGES}
QUESTION["extra_body"] = {"temperature": 0}


@pytest.fixture
async def sdks(chat_server, kafka, tmp_path):
    """One of Anthropic's SDKs that calls the server, and one that calls Carpool."""
    routes = {"main": {"kind": "anthropic", "base_url": chat_server}}
    async with (
        Cluster(kafka, chat_server, tmp_path, routes=routes) as cluster,
        anthropic.AsyncAnthropic(base_url=chat_server, api_key="none") as direct,
        anthropic.AsyncAnthropic(base_url=cluster.url, api_key="none") as through,
    ):
        yield direct, through


async def test_messages_are_those_of_a_direct_call(sdks):
    direct, through = sdks
    expected = await direct.messages.create(**QUESTION)
    answers = await asyncio.gather(*(through.messages.create(**QUESTION) for _ in range(9)))
    later = await through.messages.create(**QUESTION)

    assert "Paris" in expected.content[0].text
    assert [each.content for each in answers] == [expected.content] * 9
    assert {each.id for each in answers} == {later.id}


async def test_shared_message_streams_have_the_events_of_a_direct_one(sdks):
    async def read(sdk):
        async with sdk.messages.stream(**QUESTION) as stream:
            events = [(event.type, getattr(event, "text", "")) async for event in stream]
            return events, (await stream.get_final_message()).id

    direct, through = sdks
    expected, _ = await read(direct)
    streams = await asyncio.gather(*(read(through) for _ in range(9)))

    assert len(expected) > 5
    assert [events for events, _ in streams] == [expected] * 9
    assert len({id for _, id in streams}) == 1


async def test_token_counts_and_errors_are_those_of_a_direct_call(sdks):
    async def read(sdk):
        count = await sdk.messages.count_tokens(model=CHAT_MODEL, messages=MESSAGES)
        too_long = [{"role": "user", "content": "word " * 3000}]
        with pytest.raises(anthropic.BadRequestError) as refused:
            await sdk.messages.create(**QUESTION | {"messages": too_long})
        return count.input_tokens, refused.value.body

    expected, got = [await read(sdk) for sdk in sdks]
    assert expected[0] > 5
    assert got == expected


async def test_a_legacy_completion_is_that_of_a_direct_call(chat_server, kafka, tmp_path):
    asked = {"model": CHAT_MODEL, "prompt": "One, two, three,", "temperature": 0, "max_tokens": 8}
    async with Cluster(kafka, chat_server, tmp_path) as cluster:
        texts = []
        for url in (chat_server, cluster.url):
            async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as sdk:
                texts.append((await sdk.completions.create(**asked)).choices[0].text)

    assert "four" in texts[0]
    assert texts[1] == texts[0]


async def test_reranks_share_the_scores_of_a_direct_call(reranking_server, kafka, tmp_path):
    documents = ["Invoice 7 is due.", "Paris is the capital of France.", "A cat sleeps."]
    body = {"model": RERANKING_MODEL, "query": MESSAGES[0]["content"], "documents": documents}
    async with Cluster(kafka, reranking_server, tmp_path) as cluster:
        async with cluster.http.post(f"{reranking_server}/v1/rerank", json=body) as direct:
            expected = await direct.json()
        answers = await asyncio.gather(*(cluster.post("/v1/rerank", body) for _ in range(9)))
        answers.append(await cluster.post("/v1/rerank", body))

    best = max(expected["results"], key=lambda each: each["relevance_score"])
    assert best["index"] == 1
    assert [each.json for each in answers] == [expected] * 10
    served = [each.headers["x-carpool-served"] for each in answers]
    assert (served.count("called"), served[-1]) == (1, "cached")
