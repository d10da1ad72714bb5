"""The two ends of a webhook: senders that sign deliveries, and a receiver of callbacks."""

import asyncio
import hmac
import json
import time
from base64 import b64encode
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web
from standardwebhooks import Webhook

from tests.rigs.cluster import chat, eventually, said

SECRET = "whsec_" + b64encode(b"what the sender signs with").decode()
CALLBACK_SECRET = "whsec_" + b64encode(b"what Carpool signs with").decode()
ENVIRONMENT = {"HOOK_SECRET": SECRET, "CALLBACK_SECRET": CALLBACK_SECRET}


def hook(**settings):
    """A webhook's settings. The prompt is the payload's `text`."""
    usual = {"scheme": "standard", "secret_env": "HOOK_SECRET", "body": chat("{{ payload.text }}")}
    signing = {"callback_secret_env": "CALLBACK_SECRET"} if "callback_url" in settings else {}
    return usual | signing | settings


def signed(scheme, body, id="d1", at=None, secret=SECRET):
    """The headers that this kind of sender would send."""
    at = int(time.time() if at is None else at)

    def mac(before=""):
        return hmac.digest(secret.encode(), before.encode() + body, "sha256")

    match scheme:
        case "standard":
            proof = Webhook(secret).sign(id, datetime.fromtimestamp(at, UTC), body)
            return {"webhook-id": id, "webhook-timestamp": str(at), "webhook-signature": proof}
        case "github":
            return {"x-github-delivery": id, "x-hub-signature-256": f"sha256={mac().hex()}"}
        case "gitlab":
            return {"idempotency-key": id, "x-gitlab-token": secret}
        case "stripe":
            return {"stripe-signature": f"t={at},v1={mac(f'{at}.').hex()}"}
        case "shopify":
            return {"x-shopify-webhook-id": id, "x-shopify-hmac-sha256": b64encode(mac()).decode()}
        case "hmac":
            return {"x-time": str(at), "x-proof": mac(f"{at}.").hex()}
        case "token":
            return {"idempotency-key": id, "authorization": f"Bearer {secret}"}


# What the two configurable schemes must be told to match `signed`.
SCHEMES = {
    **{name: {"scheme": name} for name in ("standard", "github", "gitlab", "stripe", "shopify")},
    "hmac": {"scheme": "hmac", "header": "X-Proof", "timestamp_header": "X-Time"},
    "token": {"scheme": "token", "header": "Authorization", "prefix": "Bearer "},
}


async def deliver(cluster, name, id, payload, gateway=0, headers=None):
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    headers = signed(cluster.settings.webhooks[name].scheme, body, id) | (headers or {})
    return await cluster.post(f"/webhooks/{name}", body, headers, gateway)


def prebuilt(name, scheme, id, payload):
    """A whole HTTP request, for `burst`."""
    body = json.dumps(payload).encode()
    headers = {"host": "localhost", "content-type": "application/json", "content-length": len(body)}
    lines = [f"{key}: {value}" for key, value in (headers | signed(scheme, body, id)).items()]
    return "\r\n".join([f"POST /webhooks/{name} HTTP/1.1", *lines, "", ""]).encode() + body


class Ack(NamedTuple):
    status: int  # 0 if the connection was lost.
    took_s: float


async def burst(urls, requests, connections=32, acks=None):
    """Send prebuilt requests in order, spread over the gateways, with next to no work here.

    Returns each request's Ack by its index. `acks` shows them as they come.
    """
    acks = {} if acks is None else acks
    pending = enumerate(requests)

    async def connection(url):
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        try:
            for index, request in pending:
                began = time.perf_counter()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                size = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
                await reader.readexactly(int(size))
                acks[index] = Ack(status=int(head[9:12]), took_s=time.perf_counter() - began)
        except (ConnectionError, asyncio.IncompleteReadError):
            acks[index] = Ack(status=0, took_s=0)
        finally:
            writer.close()

    await asyncio.gather(*(connection(urlsplit(urls[n % len(urls)])) for n in range(connections)))
    return acks


class Try(NamedTuple):
    """One callback that came, and the status that it was given."""

    path: str
    id: str
    reply: dict
    status: int

    @property
    def said(self):
        return said(self.reply["body"])


class Receiver:
    """Takes only what the `standardwebhooks` library verifies. `/hang` never answers, `/moved`
    redirects, and other paths answer with `status`."""

    def __init__(self):
        self.status = 204
        self.tries = []
        self.hanging = 0

    async def __aenter__(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        reply = Webhook(CALLBACK_SECRET).verify(await request.content.read(), dict(request.headers))
        if request.path == "/hang":
            self.hanging += 1
            await asyncio.Future()
        status = 307 if request.path == "/moved" else self.status
        message_id = request.headers["webhook-id"]
        self.tries.append(Try(path=request.path, id=message_id, reply=reply, status=status))
        return web.Response(status=status, headers={"location": f"{self.url}/elsewhere"})

    def taken(self, webhook=None):
        taken = [each for each in self.tries if each.status < 300]
        return [each for each in taken if webhook in (None, each.reply["source"]["webhook"])]

    async def has(self, count, webhook=None):
        await eventually(lambda: len(self.taken(webhook)) >= count)
        return self.taken(webhook)


async def outcomes(cluster, webhook, at_least):
    """How the audit says that a webhook's deliveries ended, as (id, result)."""

    async def enough():
        records = await cluster.events(cluster.topics.audit)
        own = [each for r in records for each in r["requests"] if each[0] == f"webhook:{webhook}"]
        return len(own) >= at_least and [(each[1], each[2]) for each in own]

    return await eventually(enough)
