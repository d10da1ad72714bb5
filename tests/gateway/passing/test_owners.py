"""On an account that tenants share, each can use what it has made, and nothing else."""

import asyncio
import base64
import io
import json
import time

import agents
import anthropic
import openai
import pytest
from aiohttp import web
from google.genai import errors as gemini_errors

from carpool.schemas.stored.owners import REMEMBERED_S, owner_key
from carpool.workflows.simulator import REASONER, answer_body, answer_for, error_for
from tests.gateway.conftest import ACME, BOLT
from tests.gateway.helpers import (
    FLASH,
    answer_with,
    anthropic_sdk,
    gemini_sdk,
    hold_after,
    openai_sdk,
)
from tests.gateway.passing.conftest import KEYS
from tests.gateway.passing.test_passing import SOUND, batch_file, start_batch
from tests.rigs.cluster import CHAT, chat, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

RESPONSES = "/v1/responses"
GENERATE = f"/v1beta/models/{FLASH}:generateContent"
CLAUDE = {"model": "claude-sonnet-5", "max_tokens": 9}


def responding(**fields):
    return {"model": "sim-chat", "input": "And then?"} | fields


def form(**fields):
    parts = [
        f'--cut\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'
        for name, value in fields.items()
    ]
    return "".join([*parts, "--cut--\r\n"]).encode()


async def upload(sdk):
    return await sdk.files.create(file=SOUND, purpose="user_data")


async def upload_to_gemini(sdk):
    return await sdk.files.upload(file=io.BytesIO(b"a"), config={"mime_type": "text/plain"})


async def uses_of_what_acme_makes(cluster):
    """The dialect, method, url and body of requests that each name one of acme's ids."""
    sdk, google = openai_sdk(cluster), gemini_sdk(cluster)
    response = await sdk.responses.create(model=REASONER, input="Think")
    thought, file = response.output[0].id, (await upload(sdk)).id
    talk, store = (await sdk.conversations.create()).id, (await sdk.vector_stores.create()).id
    lines = (await sdk.files.create(file=batch_file(chat("a")), purpose="batch")).id
    document = (await anthropic_sdk(cluster).files.upload(file=SOUND)).id
    video, cache = await upload_to_gemini(google), await google.caches.create(model=FLASH)
    interaction = (await google.interactions.create(model=FLASH, input="Hi")).id

    block = {"type": "document", "source": {"type": "file", "file_id": document}}
    message = CLAUDE | {"messages": [{"role": "user", "content": [block]}]}
    part = {"fileData": {"fileUri": video.uri}}
    embeds = [{"model": f"models/{FLASH}", "content": {"parts": [part, {"text": n}]}} for n in "ab"]
    by_dialect = {
        "openai": [
            ("GET", f"{RESPONSES}/{response.id}", None),
            ("POST", f"{RESPONSES}/{response.id}/cancel", None),
            ("POST", RESPONSES, responding(previous_response_id=response.id)),
            ("POST", RESPONSES, responding(previous_response_id=response.id, stream=True)),
            ("POST", RESPONSES, responding(input=[{"type": "reasoning", "id": thought}])),
            ("POST", RESPONSES, responding(conversation={"id": talk})),
            ("POST", RESPONSES, responding(tools=[{"type": "a", "vector_store_ids": [store]}])),
            ("POST", f"{RESPONSES}/input_tokens", responding(previous_response_id=response.id)),
            ("POST", CHAT, chat([{"type": "file", "file": {"file_id": file}}])),
            ("POST", "/v1/conversations", {"items": [{"type": "item_reference", "id": thought}]}),
            ("POST", "/v1/vector_stores", {"file_ids": [file]}),
            ("POST", "/v1/batches", {"input_file_id": lines}),
            ("POST", "/v1/images/edits", form(prompt="a", **{"images[][file_id]": file})),
            ("POST", "/v1/images/edits", form(prompt="a", mask=json.dumps({"file_id": file}))),
            ("POST", f"/v1/conversations?file_id={file}", {}),
            ("GET", f"/v1/files?after={file}", None),
            ("GET", f"/v1/files/{file}/content", None),
            ("DELETE", f"/v1/conversations/{talk}", None),
        ],
        "anthropic": [
            ("GET", f"/v1/files/{document}", None),
            ("POST", "/v1/messages", message),
            ("POST", "/v1/messages/batches", {"requests": [{"custom_id": "", "params": message}]}),
        ],
        "gemini": [
            ("GET", f"/v1beta/{video.name}", None),
            ("POST", GENERATE, {"contents": [{"parts": [part]}]}),
            ("POST", GENERATE, {"contents": [], "cached_content": cache.name}),
            ("POST", f"/v1beta/models/{FLASH}:batchEmbedContents", {"requests": embeds}),
            ("PATCH", f"/v1/{cache.name}", {"ttl": "1s"}),
            ("POST", "/v1/interactions", {"model": FLASH, "previous_interaction_id": interaction}),
            ("DELETE", f"/v1beta/interactions/{interaction}", None),
        ],
    }
    return [(dialect, *use) for dialect, uses in by_dialect.items() for use in uses]


async def by_gateway(cluster, tenant, use):
    dialect, method, url, body = use
    headers = {
        "openai": {"authorization": f"Bearer {KEYS[tenant]}"},
        "anthropic": {"x-api-key": KEYS[tenant], "anthropic-version": "2023-06-01"},
        "gemini": {"x-goog-api-key": KEYS[tenant]},
    }[dialect]
    if isinstance(body, bytes):
        headers["content-type"] = "multipart/form-data; boundary=cut"
    return (await cluster.post(url, body, headers, gateway=1, method=method)).status


async def by_kafka(cluster, tenant, uses, **options):
    """The status of the final reply to each."""
    events, caller = [], f"{tenant} {time.monotonic()}"
    for number, (dialect, method, url, body) in enumerate(uses):
        event = {"id": number, "caller": caller, "tenant": tenant, "url": url, "body": body}
        event |= dict.fromkeys(options, f"{caller} {number}")
        if isinstance(body, bytes):
            event["content_type"] = "multipart/form-data; boundary=cut"
            event["body"] = {"base64": base64.b64encode(body).decode()}
        events.append(event | {"method": method, "dialect": dialect})
    await cluster.produce(*events)

    async def statuses():
        own = [each for each in await cluster.replies(tenant=tenant) if each["caller"] == caller]
        final = {each["id"]: each["http_status"] for each in own if each["status"] != "part"}
        return len(final) == len(uses) and list(final.values())

    return await eventually(statuses)


async def test_only_its_maker_can_use_an_id_wherever_a_request_names_it(cluster, sim):
    uses = await uses_of_what_acme_makes(cluster)
    sim.reset()

    assert {await by_gateway(cluster, "bolt", use) for use in uses} == {403}
    assert set(await by_kafka(cluster, "bolt", uses)) == {403}
    assert set(await by_kafka(cluster, "bolt", uses, idempotency_key=True)) == {403}
    assert not sim.calls

    assert [use for use in uses if await by_gateway(cluster, "acme", use) != 200] == []
    assert set(await by_kafka(cluster, "acme", await uses_of_what_acme_makes(cluster))) == {200}


async def test_another_tenants_id_cannot_be_told_from_an_unknown_one(cluster, sim):
    file = await upload(openai_sdk(cluster))
    got = [await cluster.get(f"/v1/files/{id}", BOLT) for id in (file.id, "file-unknown")]

    assert got[0].json == got[1].json
    assert len(sim.calls) == 1


async def test_an_id_in_a_stream_can_be_used_before_the_stream_ends(cluster, sim):
    hold_after(sim, count=1)
    events = await openai_sdk(cluster).responses.create(model="sim-chat", input="a", stream=True)
    id = (await anext(events)).response.id
    answer_with(sim, lambda call: web.json_response({"id": id}))

    # Each goes to a partition of its own, so both workers are asked.
    asks = [(key, n) for key in (ACME, BOLT) for n in range(8)]
    got = await asyncio.gather(*(cluster.get(f"{RESPONSES}/{id}", *each) for each in asks))
    assert [each.status for each in got] == [200] * 8 + [403] * 8
    await events.close()


async def test_an_id_that_an_answer_only_echoes_is_not_the_callers(cluster, sim):
    victim = (await openai_sdk(cluster).responses.create(model="sim-chat", input="Secret")).id
    echo = {"id": victim, "type": "message", "role": "user", "content": "a"}
    body = responding(input=[echo], metadata={"id": victim, "file_id": victim})
    own = (await cluster.post(RESPONSES, body, BOLT)).json["id"]
    answer_with(sim, lambda call: web.json_response({"data": [echo], "output": [echo]}))

    assert (await cluster.get(f"{RESPONSES}/{own}/input_items", BOLT)).status == 200
    assert (await cluster.post(f"{RESPONSES}/compact", body, BOLT)).status == 200
    assert (await cluster.get(f"{RESPONSES}/{victim}", BOLT)).status == 403


@pytest.mark.parametrize("underscore", ["_", "\\u005f"])
async def test_an_id_that_a_server_lets_its_caller_choose_is_not_the_callers(
    cluster, sim, underscore
):
    victim = (await openai_sdk(cluster).responses.create(model="sim-chat", input="Secret")).id
    answer_with(sim, lambda call: web.json_response(answer_body(call) | {"id": call.body["rid"]}))
    body = json.dumps(chat("a", store=True, rid=victim))
    body = body.replace(victim, victim.replace("_", underscore))

    assert (await cluster.post(CHAT, body.encode(), BOLT)).json["id"] == victim
    sim.reset()
    assert (await cluster.get(f"{RESPONSES}/{victim}", BOLT)).status == 403


async def test_a_batch_cannot_carry_another_tenants_id(cluster, sim):
    victim = (await upload(openai_sdk(cluster))).id
    sdk = openai_sdk(cluster, key=KEYS["bolt"])
    lines = batch_file(chat("a"), chat([{"type": "file", "file": {"file_id": victim}}]))
    unread = await sdk.files.create(file=lines, purpose="user_data")
    sim.reset()

    with pytest.raises(openai.PermissionDeniedError, match="file_id"):
        await sdk.files.create(file=lines, purpose="batch")
    with pytest.raises(openai.PermissionDeniedError, match="whose requests can be checked"):
        await start_batch(sdk, unread)
    assert not sim.calls


async def test_lists_show_only_a_tenants_own_through_pages_of_anothers(cluster, sim):
    def sdks(key):
        return (
            openai_sdk(cluster, key=key),
            anthropic_sdk(cluster, key=key),
            gemini_sdk(cluster, key),
        )

    async def make(open_ai, claude, google):
        ids = (await upload(open_ai)).id, (await claude.files.upload(file=SOUND)).id
        return *ids, (await upload_to_gemini(google)).name

    own, others = sdks(KEYS["thrifty"]), sdks(KEYS["bolt"])
    made = [await make(*(own if mark == "+" else others)) for mark in "---+++---+---"]
    newest_first = [ids for ids, mark in zip(made, "---+++---+---", strict=True) if mark == "+"][
        ::-1
    ]
    open_ai, claude, google = own

    listed = (
        [file.id async for file in open_ai.files.list(limit=2)],
        [file.id async for file in claude.files.list(limit=2)],
        [file.name async for file in await google.files.list(config={"page_size": 2})],
    )
    assert list(zip(*listed, strict=True)) == newest_first
    page = await cluster.get("/v1/files?limit=2", {"authorization": f"Bearer {KEYS['narrow']}"})
    assert page.json["data"] == [] and "file-" not in page.body.decode()


async def test_a_list_that_cannot_be_read_is_withheld(cluster, sim):
    answer_with(sim, lambda call: web.Response(text='callback({"data": [{"id": "file-1"}]})'))
    got = await cluster.get("/v1/files", BOLT)

    assert (got.status, got.json["error"]["code"]) == (502, "bad_answer")


async def test_a_request_goes_to_the_route_that_holds_its_id(cluster, sim):
    sdk = openai_sdk(cluster)
    on_azure = await sdk.responses.create(model="my-deployment", input="a")
    got = await sdk.responses.with_raw_response.retrieve(on_azure.id)

    assert got.headers["x-carpool-route"] == "azure"
    assert sim.calls[-1].path == f"/openai/responses/{on_azure.id}"
    with pytest.raises(openai.BadRequestError, match="route azure, which does not serve its model"):
        await sdk.responses.create(**responding(previous_response_id=on_azure.id))


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_reasons_calls_a_tool_and_takes_a_second_turn(cluster, sim, streamed):
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        return "Sunny"

    async def run(given, **options):
        config = agents.RunConfig(tracing_disabled=True)
        if not streamed:
            return await agents.Runner.run(agent, given, run_config=config, **options)
        result = agents.Runner.run_streamed(agent, given, run_config=config, **options)
        assert [event async for event in result.stream_events()]
        return result

    model = agents.OpenAIResponsesModel(REASONER, openai_sdk(cluster))
    agent = agents.Agent(name="Forecaster", model=model, tools=[weather])
    first = await run("Rome?")
    second = await run([*first.to_input_list(), {"role": "user", "content": "And Paris?"}])
    third = await run("And Oslo?", previous_response_id=second.last_response_id)

    assert [item.get("type") for item in sim.calls[1].body["input"]] == [
        *(None, "reasoning", "function_call", "function_call_output")
    ]
    assert second.final_output.startswith(answer_for("And Paris?"))
    assert (len(cities), bool(third.final_output)) == (2, True)


async def test_a_public_file_is_no_state_but_a_tunnel_and_data_sources_are(cluster, sim):
    google, sdk = gemini_sdk(cluster), openai_sdk(cluster)
    public = {"file_data": {"file_uri": "https://example.org/files/a.pdf", "mime_type": "a/b"}}
    await google.models.generate_content(model=FLASH, contents=[{"parts": [public]}])
    assert len(sim.calls) == 1

    tunnel = {"type": "mcp", "server_label": "inside", "tunnel_id": "tunnel_1"}
    with pytest.raises(openai.PermissionDeniedError, match="tunnel_id"):
        await sdk.responses.create(**responding(tools=[tunnel]))
    with pytest.raises(openai.PermissionDeniedError, match="data_sources"):
        await sdk.chat.completions.create(**chat("a"), extra_body={"data_sources": [{"type": "a"}]})
    server = {"type": "url", "name": "inside", "url": "https://a.b.tunnel.anthropic.com/mcp"}
    with pytest.raises(anthropic.PermissionDeniedError, match="MCP tunnel"):
        await anthropic_sdk(cluster).beta.messages.create(
            **CLAUDE, messages=[], mcp_servers=[server]
        )
    with pytest.raises(gemini_errors.ClientError, match="chosen name"):
        await google.files.upload(file=io.BytesIO(b"a"), config={"mime_type": "a/b", "name": "x"})
    assert len(sim.calls) == 1


async def test_records_have_a_version_hold_no_id_and_expire(cluster, sim):
    sdk = openai_sdk(cluster)
    response, file = await sdk.responses.create(model="sim-chat", input="b"), await upload(sdk)
    records = {each.key: each.value for each in await cluster.records(cluster.topics.owners)}

    assert json.loads(records[owner_key("acme", file.id)]).keys() == {"v", "route", "identity"}
    assert response.id not in str(records)
    for worker in cluster.workers:
        while worker.parts.worker._owner_log.expire(time.time() + REMEMBERED_S + 1):
            await worker.parts.worker._outbox.flush()
    assert (await cluster.get(f"{RESPONSES}/{response.id}", ACME)).status == 403
    assert (await cluster.get(f"/v1/files/{file.id}", ACME)).status == 200


async def test_ids_outlast_every_worker_and_follow_a_fallback(cluster, sim):
    file = await upload(openai_sdk(cluster))
    routes = cluster.values["routes"]
    spare = {"base_url": f"{sim.url}/openai/v1", "api_key_env": "TEST_KEY_provider"}
    main = routes["main"] | {"fallback": [{"route": "spare", "model": "sim-spare"}]}
    others = {name: route for name, route in routes.items() if name != "main"}
    cluster.configure(routes=others | {"renamed": main, "spare": spare})
    while cluster.workers:
        await cluster.workers.pop().stop()
    await cluster.add_worker()
    await cluster.balanced(1)

    assert (await cluster.get(f"/v1/files/{file.id}", ACME)).status == 200
    assert (await cluster.get(f"/v1/files/{file.id}", BOLT)).status == 403

    def fails_at_first(call):
        is_spare = call.path.startswith("/openai/")
        return web.json_response(answer_body(call)) if is_spare else error_for(call, 503)

    answer_with(sim, fails_at_first)
    first = await cluster.post(RESPONSES, responding(), ACME)
    sim.reset()
    await cluster.post(RESPONSES, responding(previous_response_id=first.json["id"]), ACME)
    assert [(call.path, call.model) for call in sim.calls] == [
        ("/openai/v1/responses", "sim-spare")
    ]
