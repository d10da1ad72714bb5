"""What a part shows to callers who have no key."""

import asyncio
import json
from urllib.parse import urlsplit

import pytest

from tests.rigs.cluster import CHAT, chat
from tests.rigs.webhooks import SECRET, deliver, hook

FROM_PROXIES = [
    {"Forwarded": "for=203.0.113.7"},
    {"X-Forwarded-For": "203.0.113.7"},
    {"x-forwarded-proto": "https"},
    {"X-Real-IP": "203.0.113.7"},
    {"CF-Connecting-IP": "203.0.113.7"},
    {"Via": "1.1 Caddy"},
    {"Via": "1.1 carpool-0a1b, 1.1 squid"},
]
KEYED = {"tenants": {"default": {"api_key_env": "TENANT_KEY"}}}


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, value in {
        "TENANT_KEY": "tenant",
        "ADMIN_KEY": "admin",
        "HOOK_SECRET": SECRET,
    }.items():
        monkeypatch.setenv(name, value)


async def metrics_status(cluster, part, key):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    async with cluster.http.get(f"{part.url}/metrics", headers=headers) as response:
        assert ("carpool_ready" in await response.text()) == (response.status == 200)
        return response.status


@pytest.mark.parametrize("admin", [{"admin_key_env": "ADMIN_KEY"}, {}], ids=["admin", "no admin"])
async def test_with_tenant_keys_metrics_want_the_admin_key(carpool, admin):
    cluster = await carpool(gateway=admin, **KEYED)
    for part in (*cluster.gateways, *cluster.workers):
        statuses = [await metrics_status(cluster, part, key) for key in ("", "tenant", "admin")]
        assert statuses == [401, 401, 200 if admin else 401]
    assert (await cluster.get("/readyz")).status == 200
    proxied = FROM_PROXIES[0] | {"authorization": "Bearer tenant"}
    assert (await cluster.post(CHAT, chat("Hello"), proxied)).status == 200


async def test_without_keys_only_webhooks_and_probes_may_come_through_a_proxy(carpool, provider):
    cluster = await carpool(webhooks={"w": hook()})
    for headers in FROM_PROXIES:
        refused = await cluster.post(CHAT, chat("Hello"), headers)
        assert (refused.status, b"proxy" in refused.body) == (403, True), headers
        for path in ("/", "/dashboard/state", "/metrics", "/v1/models"):
            assert (await cluster.get(path, headers)).status == 403, (path, headers)
        for path in ("/healthz", "/readyz"):
            assert (await cluster.get(path, headers)).status == 200

    # All that a bare proxy_pass of nginx sends.
    url, body = urlsplit(cluster.url), json.dumps(chat("Hello"))
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"Host: {url.netloc}\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST {CHAT} HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
    assert (await reader.readline()).split()[1] == b"403"
    writer.close()

    assert provider.stats.calls == 0
    assert (await deliver(cluster, "w", "d", {"text": "Hi"}, headers=FROM_PROXIES[1])).status == 202
    assert (await cluster.get("/metrics")).status == 200


@pytest.mark.parametrize("name", ["0a1b2c3d4e5f", "replay-0a1b2c3d"])
async def test_carpools_own_calls_are_not_taken_for_a_proxys(carpool, name):
    cluster = await carpool()
    assert (await cluster.post(CHAT, chat("Hello"), {"Via": f"1.1 carpool-{name}"})).status == 200
