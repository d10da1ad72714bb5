"""Which requests share a call, as callers on two gateways see it."""

import asyncio
import json

import openai
import pytest

from carpool.workflows.simulator import answer_for
from tests.gateway.conftest import ACME, BOLT
from tests.gateway.helpers import FLASH, gemini_sdk, hold, openai_sdk, waiters
from tests.rigs.cluster import CHAT, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def together(cluster, sim, *requests):
    """The results of requests that were all in flight at once."""
    release, all_of = hold(sim), asyncio.gather(*requests)
    await eventually(lambda: all_of.done() or waiters(cluster) == len(requests))
    release.set()
    return await all_of


async def post_together(cluster, sim, *bodies):
    posts = (cluster.post(CHAT, body, ACME, n) for n, body in enumerate(bodies))
    return await together(cluster, sim, *posts)


async def test_different_prompts_get_their_own_answers(cluster, sim):
    generate, respond = gemini_sdk(cluster).models.generate_content, openai_sdk(cluster).responses
    asked = [generate(model=FLASH, contents=text, config={"temperature": 0}) for text in "AB"]
    asked += [respond.create(model="sim-chat", input=text, temperature=0) for text in "AB"]
    a, b, c, d = await together(cluster, sim, *asked)

    assert [a.text, b.text, c.output_text, d.output_text] == [answer_for(x) for x in "ABAB"]
    assert len(sim.calls) == 4


async def test_an_unknown_field_keeps_requests_apart(cluster, sim, prompt):
    await post_together(cluster, sim, chat(prompt, num_ctx=2048), chat(prompt, num_ctx=8192))
    assert sorted(call.body["num_ctx"] for call in sim.calls) == [2048, 8192]


async def test_the_order_of_fields_does_not(cluster, sim, prompt):
    got = await post_together(cluster, sim, chat(prompt), dict(reversed(chat(prompt).items())))

    assert len(sim.calls) == 1
    assert got[0].body == got[1].body
    assert {each.headers["x-carpool-served"] for each in got} == {"called", "joined"}
    assert {each.headers["x-carpool-route"] for each in got} == {"main"}
    assert len({each.headers["x-request-id"] for each in got}) == 2


async def test_the_order_of_a_schemas_properties_does(cluster, sim, prompt):
    def asking(names):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        return chat(prompt, response_format=wanted)

    orders = [["reason", "answer"], ["answer", "reason"]]
    got = await post_together(cluster, sim, *map(asking, orders))

    assert len(sim.calls) == 2
    assert [list(json.loads(said(each.json))) for each in got] == orders


async def test_tenants_never_share(cluster, sim, prompt):
    posts = (cluster.post(CHAT, chat(prompt), key) for key in (ACME, BOLT))
    acme, bolt = await together(cluster, sim, *posts)
    again = await cluster.post(CHAT, chat(prompt), BOLT)

    assert len(sim.calls) == 2
    assert acme.headers["x-carpool-served"] == bolt.headers["x-carpool-served"] == "called"
    assert acme.headers["x-carpool-fingerprint"] != bolt.headers["x-carpool-fingerprint"]
    assert again.body == bolt.body != acme.body


@pytest.mark.parametrize("sampling", [{"temperature": 1}, {}])
async def test_sampled_requests_get_a_draw_each(cluster, sim, prompt, sampling):
    body = {"model": "sim-chat", "messages": chat(prompt)["messages"], **sampling}
    got = await post_together(cluster, sim, body, body, body)

    assert len({said(each.json) for each in got}) == len(sim.calls) == 3
    assert {each.headers["x-carpool-unshared"] for each in got} == {"sampled"}


@pytest.mark.parametrize(
    "header",
    [
        {"x-carpool-share": "never"},
        {"x-carpool-schema-version": "2"},
        {"x-carpool-retrieval-snapshot": "monday"},
        {"x-carpool-files": "a, b"},
        {"x-carpool-cache-ttl-s": "0"},
        {"openai-beta": "new=1"},
    ],
    ids=lambda header: next(iter(header)),
)
async def test_headers_that_ask_for_another_call(cluster, sim, prompt, header):
    got = [await cluster.post(CHAT, chat(prompt), ACME | more) for more in ({}, header, {})]
    assert [each.headers["x-carpool-served"] for each in got] == ["called", "called", "cached"]


async def test_no_cache_replaces_the_answer_on_every_gateway(cluster, sim, prompt):
    async def served_by(gateway, **headers):
        return (await cluster.post(CHAT, chat(prompt), ACME | headers, gateway)).body

    old = await served_by(0)
    new = await served_by(1, **{"cache-control": "no-cache"})

    async def replaced():
        return await served_by(0) == new

    await eventually(replaced)
    assert old != new == await served_by(1)
    assert len(sim.calls) == 2


@pytest.mark.parametrize(
    "hurry", [{"x-carpool-timeout-s": "0.2"}, {"x-stainless-read-timeout": "0.2"}], ids=str
)
async def test_each_caller_has_its_own_deadline(cluster, sim, prompt, hurry):
    release, body = hold(sim), chat(prompt, stream=False)
    patient = asyncio.create_task(cluster.post(CHAT, body, ACME))
    await sim.wait_for_calls(1)
    hasty = await cluster.post(CHAT, body, ACME | hurry, gateway=1)
    release.set()

    assert (hasty.status, hasty.json["error"]["code"]) == (504, "expired")
    assert said((await patient).json) == answer_for(prompt)
    assert len(sim.calls) == 1


async def test_an_sdk_that_timed_out_finds_its_call_still_running(cluster, sim, prompt):
    release, sdk = hold(sim), openai_sdk(cluster, max_retries=0)
    with pytest.raises((openai.APITimeoutError, openai.InternalServerError)):
        await sdk.chat.completions.create(**chat(prompt), timeout=1)
    await eventually(lambda: not waiters(cluster))
    retry = asyncio.create_task(sdk.chat.completions.create(**chat(prompt)))
    await eventually(lambda: waiters(cluster))
    release.set()

    assert (await retry).choices[0].message.content == answer_for(prompt)
    assert len(sim.calls) == 1
