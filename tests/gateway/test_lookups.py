"""Reranks, moderations, token counts and legacy completions share calls like any other request."""

import asyncio

import pytest
from aiohttp import web

from carpool.workflows.simulator import answer_for, score_for
from tests.gateway.conftest import ACME
from tests.gateway.helpers import FLASH, answer_with, gemini_sdk, hold, openai_sdk, waiters
from tests.rigs.cluster import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


def ranking(query, documents=("one", "two", "three")):
    return {"model": "sim-rerank", "query": query, "documents": list(documents)}


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
async def test_200_identical_reranks_make_one_call(cluster, sim, prompt, path):
    release, body = hold(sim), ranking(prompt)
    asked = asyncio.gather(*(cluster.post(path, body, ACME, gateway=n) for n in range(200)))
    await eventually(lambda: waiters(cluster) == 200)
    release.set()
    (answer,) = {each.body: each for each in await asked}.values()

    scores = {each["index"]: each["relevance_score"] for each in answer.json["results"]}
    assert scores == {n: score_for(prompt, each) for n, each in enumerate(body["documents"])}
    assert (await cluster.post(path, body, ACME)).headers["x-carpool-served"] == "cached"
    assert [call.path for call in sim.calls] == [path]


async def test_the_order_and_spacing_of_what_is_ranked_count(cluster, sim, prompt):
    for body in (ranking(prompt, "ab"), ranking(prompt, "ba"), ranking(f"{prompt} ", "ab")):
        assert (await cluster.post("/v1/rerank", body, ACME)).status == 200
    assert len(sim.calls) == 3


async def test_a_rerank_with_no_results_is_not_cached(cluster, sim, prompt):
    answer_with(sim, lambda call: web.json_response({"results": []}))
    for _ in "ab":
        assert (await cluster.post("/v1/rerank", ranking(prompt), ACME)).json == {"results": []}
    assert len(sim.calls) == 2


async def test_a_moderation_needs_no_model(cluster, sim, prompt):
    create = openai_sdk(cluster).moderations.create
    answers = [await create(input=f"{prompt} attack") for _ in "ab"]

    assert [each.results[0].flagged for each in answers] == [True, True]
    assert [call.body for call in sim.calls] == [{"input": f"{prompt} attack"}]


async def test_token_counts_are_shared(cluster, sim, prompt):
    openai, google = openai_sdk(cluster).responses.input_tokens, gemini_sdk(cluster).models
    counts = [(await openai.count(model="sim-chat", input=prompt)).input_tokens for _ in "ab"]
    counts += [(await google.count_tokens(model=FLASH, contents=prompt)).total_tokens for _ in "ab"]

    assert counts == [sim.calls[0].prompt_tokens] * 4
    assert [call.endpoint for call in sim.calls] == ["responses/input_tokens", "countTokens"]


async def test_legacy_completions_follow_the_rules_of_chat(cluster, sim, prompt):
    create = openai_sdk(cluster).completions.create

    async def text(asked, **options):
        if options.get("stream"):
            chunks = await create(model="sim-chat", prompt=asked, **options)
            return "".join([chunk.choices[0].text async for chunk in chunks])
        return (await create(model="sim-chat", prompt=asked, **options)).choices[0].text

    for options in ({}, {"stream": True}):
        texts = [await text(prompt, temperature=0, **options) for _ in "ab"]
        assert texts == [answer_for(prompt)] * 2
    assert len(sim.calls) == 2
    assert await text(prompt) != await text(prompt)
    # The model goes on from the last character, so a trailing space makes another request.
    assert await text(f"{prompt} ", temperature=0) == answer_for(f"{prompt} ")
