"""Requests that look alike, but must not share a call or an account's stored state."""

from aiohttp import web

from tests.gateway.helpers import answer_with
from tests.rigs.cluster import CHAT, chat


async def test_exact_whitespace_gets_its_own_call(carpool, provider):
    cluster = await carpool(workloads={"code": {"whitespace": "exact"}})
    await cluster.post(CHAT, chat("def f(): \n"))
    exact = [
        await cluster.post(CHAT, chat("def f():"), {"x-carpool-workload": "code"}) for _ in "ab"
    ]

    assert [each.headers["x-carpool-served"] for each in exact] == ["called", "cached"]
    asked = [call.body["messages"][0]["content"] for call in provider.calls]
    assert asked == ["def f(): \n", "def f():"]


async def test_a_tool_added_by_an_item_is_neither_cached_nor_resent(carpool, provider):
    cluster = await carpool(route={"max_attempts": 2})
    item = {"type": "additional_tools", "role": "developer", "tools": [{"type": "mcp"}]}
    body = {
        "model": "sim-chat",
        "temperature": 0,
        "input": [item, {"role": "user", "content": "A"}],
    }
    served = [(await cluster.post("/v1/responses", body)).headers["x-carpool-served"] for _ in "ab"]
    assert served == ["called", "called"]

    answer_with(provider, lambda call: web.Response(status=500))
    assert (await cluster.post("/v1/responses", body)).status >= 500
    assert len(provider.calls) == 3


async def test_two_routes_with_one_key_are_one_account(carpool, provider, monkeypatch):
    for name in ("A", "B"):
        monkeypatch.setenv(f"TENANT_{name}", f"tenant-{name}-0123456789")
        monkeypatch.setenv(f"PROVIDER_{name}", "one-provider-key")
    cluster = await carpool(
        routes={
            n: {"base_url": f"{provider.url}/v1", "api_key_env": f"PROVIDER_{n}"} for n in "AB"
        },
        tenants={n: {"routes": [n], "api_key_env": f"TENANT_{n}"} for n in "AB"},
    )
    body = {"model": "sim-chat", "input": "And then?", "previous_response_id": "resp_of_a"}
    got = await cluster.post("/v1/responses", body, {"authorization": "Bearer tenant-B-0123456789"})
    await cluster.produce(
        {"id": "1", "caller": "c", "tenant": "B", "url": "/v1/responses", "body": body}
    )
    (reply,) = await cluster.replies(1, tenant="B")

    assert (got.status, reply["http_status"], len(provider.calls)) == (403, 403, 0)
