"""Keys, allow-lists, and what must not pass between callers, tenants and providers."""

import openai
import pytest
from google.genai.errors import APIError as GeminiError

from carpool.workflows.simulator import error_for
from tests.gateway.conftest import ACME, BOLT, KEYS
from tests.gateway.helpers import FLASH, answer_with, gemini_sdk, openai_sdk
from tests.rigs.cluster import CHAT, chat

pytestmark = pytest.mark.asyncio(loop_scope="module")

GENERATE = f"/v1beta/models/{FLASH}:generateContent"


@pytest.mark.parametrize("key", ["wrong", KEYS["acme"][:-1], KEYS["provider"]])
async def test_a_wrong_key_is_refused_in_the_callers_dialect(cluster, sim, key):
    with pytest.raises(openai.AuthenticationError):
        await openai_sdk(cluster, key=key).chat.completions.create(**chat("a"))
    with pytest.raises(GeminiError, match="401 UNAUTHENTICATED"):
        await gemini_sdk(cluster, key).models.generate_content(model=FLASH, contents="a")
    assert not sim.calls


@pytest.mark.parametrize("path", [CHAT, "/model", "/v1/models", "/api/client/balance", "/other"])
async def test_nothing_is_served_without_a_key(cluster, path):
    assert (await cluster.get(path)).status == (await cluster.post(path, {})).status == 401


async def test_a_callers_key_reaches_no_provider_and_no_topic(cluster, sim, prompt):
    key = KEYS["acme_ci"]
    ways = {"authorization": f"bearer {key}", "api-key": key, "x-goog-api-key": key}
    for name, value in ways.items():
        got = await cluster.post(f"{CHAT}?key={key}", chat(prompt + name), {name: value})
        assert got.status == 200

    assert {call.headers["authorization"] for call in sim.calls} == {f"Bearer {KEYS['provider']}"}
    assert not any(key in str((call.headers, call.query, call.raw)) for call in sim.calls)
    events = await cluster.events(cluster.topics.requests)
    assert events[-1]["key_name"] == "ci"
    assert not any(each in str(events) for each in KEYS.values())


@pytest.mark.parametrize("stream", [False, True])
async def test_a_providers_word_on_our_key_reaches_no_caller(cluster, sim, prompt, stream):
    answer_with(sim, lambda call: error_for(call, 401, "Incorrect key: prov****6789"))
    got = await cluster.post(CHAT, chat(prompt, stream=stream), ACME)

    assert (got.status, got.json["error"]["code"]) == (502, "provider_auth")
    assert got.headers["x-should-retry"] == "false"
    assert "6789" not in got.body.decode()


async def test_a_tenant_keeps_to_its_models(cluster, sim, prompt):
    create = openai_sdk(cluster, key=KEYS["bolt"]).chat.completions.create
    with pytest.raises(openai.PermissionDeniedError, match="gpt-4o-mini"):
        await create(**chat(prompt, model="gpt-4o-mini"))
    # The deployment in the path is what would be called, whatever the body says.
    azure = await cluster.post(
        "/openai/deployments/my-deployment/chat/completions", chat("a"), BOLT
    )
    twice = b'{"model":"gpt-4o-mini","messages":[],"model":"sim-chat"}'

    assert azure.status == 403
    assert (await cluster.post(CHAT, twice, BOLT)).status == 200
    assert [b"gpt-4o-mini" in call.raw for call in sim.calls] == [False]


async def test_no_header_or_body_chooses_the_tenant(cluster):
    assert (await cluster.post(CHAT, chat("a"), BOLT | {"x-carpool-tenant": "acme"})).status == 400
    smuggled = b'{"model":"sim-chat","messages":[]},"tenant":"acme","body":{"model":"gpt-4o-mini"}'
    assert (await cluster.post(CHAT, smuggled, BOLT)).status == 400


def responding(**fields):
    return "/v1/responses", {"model": "sim-chat", "input": "a"} | fields


def with_part(part):
    return GENERATE, {"contents": [{"parts": [part]}]}


STATEFUL = [
    responding(previous_response_id="resp_1"),
    responding(conversation={"id": "conv_1"}),
    responding(input=[{"id": "msg_1"}]),
    responding(input=[{"type": "item_reference", "id": "msg_1", "content": "a"}]),
    responding(input=[{"type": "reasoning", "id": "rs_1", "summary": []}]),
    responding(input=[{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]),
    responding(tools=[{"type": "file_search", "vector_store_ids": ["vs_1"]}]),
    responding(tools=[{"type": "code_interpreter", "container": "cntr_1"}]),
    responding(prompt_cache_options={"comparison_response_id": "resp_1"}),
    (CHAT, chat([{"type": "file", "file": {"file_id": "f"}}])),
    (CHAT, chat("a", model=FLASH, extra_body={"google": {"cached_content": "cachedContents/1"}})),
    (GENERATE, {"contents": [], "cachedContent": "cachedContents/1"}),
    (GENERATE, {"contents": [], "cachedContent": "", "cached_content": "cachedContents/1"}),
    (GENERATE, {"contents": [], "tools": [{"file_search": {}}]}),
    with_part({"fileData": {"fileUri": "files/1"}}),
    with_part({"file_data": {"file_uri": "files/1"}}),
]


@pytest.mark.parametrize(("path", "body"), STATEFUL)
async def test_state_that_the_tenant_did_not_make_is_refused(cluster, sim, path, body):
    got = await cluster.post(path, body, ACME)

    assert got.status == 403
    assert "allow_state" in got.json["error"]["message"]
    assert not sim.calls


async def test_what_only_looks_like_state_is_served(cluster, prompt):
    schema = {"type": "object", "properties": {"file_id": {"type": "string"}}}
    history = [
        {"role": "assistant", "id": "msg_1", "content": "previous_response_id"},
        {"type": "reasoning", "id": "rs_1", "encrypted_content": "abc"},
        {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "read", "arguments": "{}"},
    ]
    tools = [{"type": "function", "name": "read", "parameters": schema}]
    path, body = responding(input=history, tools=tools, previous_response_id=None)

    assert (await cluster.post(path, body, ACME)).status == 200
