"""A 2xx answer reaches its caller as it came, and is cached only if it is known to be complete."""

import json

import pytest
import pytest_asyncio
from aiohttp import web

from carpool.client import ProviderError
from carpool.workflows.simulator import Simulator, send_frames
from tests.gateway.helpers import FLASH, answer_with
from tests.rigs.cluster import CHAT, Cluster, chat

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "sk-of-the-route"
RESPONSES, GEMINI = "/v1/responses", f"/v1beta/models/{FLASH}:generateContent"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
NULLABLE = {"properties": {"n": {"type": "string", "nullable": True}}}
EITHER = {"oneOf": [{"type": "number"}, {"type": "integer"}]}
JSON_MODE = {"response_format": {"type": "json_object"}}
STRICT_TEXT = {"text": {"format": {"type": "json_schema", "strict": True, "schema": COUNT}}}
PARTS = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "{}"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(kafka, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUTE_KEY", KEY)
        async with Simulator(models=[]) as provider:
            at = {"base_url": f"{provider.url}/v1", "api_key_env": "ROUTE_KEY"}
            routes = {
                "gemini": {"kind": "gemini", "base_url": provider.url, "models": ["gemini-*"]},
                "passing": at | {"models": ["passing"], "on_violation": "pass"},
                "main": at | {"ignore_fields": ["x_trace"]},
            }
            folder = tmp_path_factory.mktemp("carpool")
            async with Cluster(kafka, provider.url, folder, routes=routes) as cluster:
                yield cluster, provider


@pytest.fixture
def world(shared):
    shared[1].reset()
    return shared


def answering(provider, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    answer_with(provider, lambda _: web.Response(body=data, content_type="application/json"))
    return data


def streaming(provider, frames):
    provider.hook = lambda call, request: send_frames(call, request, frames, 0.05)
    return b"".join(frames)


def frames_of(*events):
    return [f"data: {json.dumps(event)}\n\n".encode() for event in events]


def asking(url, prompt, fields):
    if url == GEMINI:
        config = {"temperature": 0} | fields.get("generationConfig", {})
        return fields | {"contents": [{"parts": [{"text": prompt}]}], "generationConfig": config}
    if url == RESPONSES:
        return {"model": "sim-chat", "temperature": 0, "input": prompt} | fields
    return chat(prompt) | fields


def choice(content="Yes.", finish="stop", **message):
    return {"choices": [{"message": {"content": content} | message, "finish_reason": finish}]}


def candidate(*parts):
    return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}


def output(kind):
    return {"status": "completed", "output": [{"type": kind}]}


def failure(code, message="No."):
    return {"status": "failed", "error": {"code": code, "message": message}, "output": []}


def schema(wanted, *, strict):
    described = {"schema": wanted, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def gemini_schema(wanted):
    config = {"responseMimeType": "application/json", "responseJsonSchema": wanted}
    return {"generationConfig": config}


def tool(*, strict):
    function = {"name": "f", "parameters": COUNT, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


WRONG_CALL = choice(
    None, "tool_calls", tool_calls=[{"function": {"name": "f", "arguments": '{"n": "3"}'}}]
)
COMPUTER = {"tools": [{"computerUse": {}}, {"functionDeclarations": [{"name": "f"}]}]}
CACHED = {
    "plain": (CHAT, {}, choice()),
    "known option": (CHAT, {"top_k": 1}, choice()),
    "ignored option": (CHAT, {"x_trace": 1}, choice()),
    "nullable": (CHAT, schema(NULLABLE, strict=True), choice('{"n": null}')),
    "loose schema, kept": (CHAT, schema(COUNT, strict=False), choice('{"n": 1}')),
    "parts": (CHAT, JSON_MODE, choice(PARTS)),
    "oneOf": (GEMINI, gemini_schema(EITHER), candidate({"text": "3"})),
    "half an emoji": (CHAT, {}, choice("half \udcad")),
    "NaN": (CHAT, {}, choice() | {"score": float("nan")}),
    "byte order mark": (CHAT, {}, json.dumps(choice()).encode("utf-8-sig")),
    "large half": (CHAT, {}, choice("\udcad" + "x" * 2**20)),
}
UNCACHED = {
    "no resources": (CHAT, {}, choice(finish="insufficient_system_resource")),
    "abort": (CHAT, {}, choice(finish="abort")),
    "model_length": (CHAT, {}, choice(finish="model_length")),
    "no reason": (CHAT, {}, choice(finish=None)),
    "empty": (CHAT, JSON_MODE, choice("")),
    "one empty choice": (CHAT, {}, {"choices": [*choice()["choices"], {"index": 1}]}),
    "no parts": (GEMINI, {}, candidate()),
    "only thought": (GEMINI, {}, candidate({"text": "Hm.", "thought": True})),
    "permanent failure": (RESPONSES, {}, failure("bio_policy")),
    "loose tool": (CHAT, tool(strict=False), WRONG_CALL),
    "loose schema": (CHAT, schema(COUNT, strict=False), choice("Not JSON")),
    "approval": (RESPONSES, STRICT_TEXT, output("mcp_approval_request")),
    "shell": (RESPONSES, STRICT_TEXT, output("shell_call")),
    "computer": (GEMINI, COMPUTER, candidate({"functionCall": {"name": "click_at"}})),
    "unenforced": (GEMINI, gemini_schema({"maxLength": 1}), candidate({"text": '"long"'})),
    "unknown part": (CHAT, JSON_MODE, choice([{"type": "flux"}, {"text": "Hi"}])),
    "route passes": (CHAT, JSON_MODE | {"model": "passing"}, choice("Not JSON")),
    "compound": (CHAT, {"model": "groq/compound-mini"}, choice()),
    "web plugin": (CHAT, {"plugins": [{"id": "web"}]}, choice()),
    "data_sources": (CHAT, {"data_sources": [{"type": "azure_search"}]}, choice()),
    "unknown option": (CHAT, {"enable_lookup": True}, choice()),
    "cites sources": (CHAT, {}, choice() | {"citations": ["https://example.com"]}),
}


@pytest.mark.parametrize("name", CACHED | UNCACHED)
async def test_it_is_passed_on_once_and_cached_only_if_known_to_be_safe(world, name):
    cluster, provider = world
    url, fields, answer = (CACHED | UNCACHED)[name]
    sent = answering(provider, answer)
    for calls in (1, 1 if name in CACHED else 2):
        response = await cluster.post(url, asking(url, name, fields))
        assert (response.status, response.body, provider.stats.calls) == (200, sent, calls)


@pytest.mark.parametrize(
    ("url", "fields", "answer"),
    [
        (CHAT, JSON_MODE, choice("Not JSON")),
        (CHAT, schema(NULLABLE, strict=True), choice('{"n": 1}')),
        (CHAT, tool(strict=True), WRONG_CALL),
        (GEMINI, gemini_schema(EITHER), candidate({"text": "[]"})),
    ],
)
async def test_a_promise_is_still_enforced(world, url, fields, answer):
    cluster, provider = world
    answering(provider, answer)
    response = await cluster.post(url, asking(url, "Promised", fields))
    assert (response.status, provider.stats.calls) == (502, 2)


@pytest.mark.parametrize("answer", [choice(finish="abort"), choice(""), b'"Hi"', failure("x")])
async def test_plain_text_fails_unless_the_answer_is_complete(world, answer):
    cluster, provider = world
    answering(provider, answer)
    response = await cluster.post("/model", {"model": "sim-chat", "prompt": "Q"})
    assert (response.status, provider.stats.calls) == (502, 1)


async def test_plain_text_replaces_half_an_emoji(world):
    cluster, provider = world
    answering(provider, choice("half \udcad"))
    response = await cluster.post("/model", {"model": "sim-chat", "prompt": "Q"})
    assert response.body.decode() == "half \ufffd"


async def test_a_failure_with_http_200_frees_its_idempotency_key(world):
    cluster, provider = world
    answering(provider, failure("bio_policy"))
    for calls in (1, 2):
        response = await cluster.post(
            RESPONSES, asking(RESPONSES, "Keyed", {}), {"idempotency-key": "failed"}
        )
        assert (response.status, response.json) == (200, failure("bio_policy"))
        assert provider.stats.calls == calls


async def test_a_failure_with_http_200_does_not_show_the_key(world):
    cluster, provider = world
    answering(provider, failure("bio_policy", message=KEY))
    response = await cluster.post(RESPONSES, asking(RESPONSES, "Key", {}))
    assert response.json == failure("bio_policy", message="[redacted]")


@pytest.mark.parametrize("code", ["bio_policy", "server_error"])
async def test_a_stream_that_fails_ends_in_the_providers_own_event(world, code):
    cluster, provider = world
    events = [
        {"type": "response.created"},
        {"type": "error", "code": code, "message": "No."},
        {"type": "response.failed", "response": failure(code)},
    ]
    sent = streaming(provider, frames_of(*events))
    for calls in (1, 2):
        response = await cluster.post(RESPONSES, asking(RESPONSES, code, {"stream": True}))
        assert (response.status, response.body, provider.stats.calls) == (200, sent, calls)


def split_emoji():
    deltas = [{"delta": {"content": piece}} for piece in ('"\ud83d', '\ude00"')]
    return [{"choices": [each]} for each in (*deltas, {"delta": {}, "finish_reason": "stop"})]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_an_emoji_may_be_split_over_two_events(world, newline):
    cluster, provider = world
    first, *rest = (frame.replace(b"\n", newline) for frame in frames_of(*split_emoji()))
    sent = streaming(provider, ["\ufeff".encode() + first, *rest])
    for _ in range(2):
        response = await cluster.post(CHAT, chat(repr(newline), stream=True, **JSON_MODE))
        assert (response.body, provider.stats.calls) == (sent, 1)


async def test_the_python_client_reads_what_the_sdks_read(world):
    cluster, provider = world
    client = await cluster.client()
    answering(provider, json.dumps(choice("half \udcad")).encode("utf-8-sig"))
    assert (await client.chat(chat("Whole"))).body == choice("half \udcad")

    streaming(provider, frames_of(*split_emoji()))
    events = client.stream(CHAT, chat("In pieces", stream=True))
    assert [event async for event in events] == split_emoji()

    streaming(provider, frames_of({"error": {"code": "bio_policy", "message": "No."}}))
    with pytest.raises(ProviderError, match="No"):
        await anext(client.stream(CHAT, chat("Refused", stream=True)))


@pytest.mark.parametrize("sent", ['{"detail": "%s"}', '{"error": "%s \\udcad"}', '["%s"]'])
async def test_an_error_in_place_of_whole_embeddings_does_not_show_the_key(world, sent):
    cluster, provider = world
    answering(provider, (sent % KEY).encode())
    response = await cluster.post("/v1/embeddings", {"model": "sim-embed", "input": "a", "flux": 1})
    assert response.body.decode() == sent % "[redacted]"


async def test_an_event_that_is_not_json_does_not_show_the_key(world):
    cluster, provider = world
    sent = streaming(provider, [f"data: Bad key {KEY}\n\n".encode(), *frames_of(*split_emoji())])
    response = await cluster.post(CHAT, chat("Plain event", stream=True))
    assert response.body == sent.replace(KEY.encode(), b"[redacted]")
