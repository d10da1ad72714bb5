"""Callers over HTTP. Like an SDK, each asks again if a gateway is gone or says 503."""

import asyncio
import base64
import json
import time
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
from aiohttp import web

from tests.chaos.stage import SECRET, TENANTS, key_of
from tests.rigs.cluster import CHAT, Response, chat, said
from tests.rigs.scenes import RESPONSES, streamed_text

KINDS = (
    *("plain", "large", "sampled", "stream", "embedding", "keyed", "acting", "job", "webhook"),
    "stored",
)
_WEIGHTS = (10, 0.2, 10, 10, 10, 10, 10, 10, 10, 3)
# No timeout: a request that a gateway holds for ever must count as lost, not be sent again.
_PATIENT = aiohttp.ClientTimeout(total=None)
_LAST_VERSION = 3


class Callers:
    """Each of `KINDS` is a method that makes one request and tells the checker what came."""

    def __init__(self, cluster, checker, random):
        self._cluster, self._checker, self._random = cluster, checker, random
        self._serials = count()
        self.tasks = set()
        self.retries = 0

    async def run(self, per_s):
        """For ever. Requests keep coming whether or not earlier ones have been answered."""
        while True:
            (kind,) = self._random.choices(KINDS, _WEIGHTS)
            self.begin(kind)
            await asyncio.sleep(1 / per_s)

    def begin(self, kind):
        name = f"{kind}-{next(self._serials)}"
        self._checker.sent(kind, [name])
        task = asyncio.create_task(self._ask(kind, name))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _ask(self, kind, name):
        try:
            await getattr(self, f"_{kind}")(name, self._random.choice(TENANTS))
        except Failed as failed:
            self._checker.failed(name, str(failed))
        except (ValueError, LookupError, TypeError) as error:
            self._checker.wrong(name, f"the answer cannot be read: {error!r}")

    def _popular(self, kind, tenant=None):
        """One of a few prompts that both tenants are asking just now."""
        prompt = f"{kind} {int(time.monotonic() / 3)} {self._random.randrange(4)}"
        if tenant:
            self._checker.asked(tenant, prompt)
        return prompt

    async def _send(self, tenant, path, body, headers=None, each_try=None):
        headers = {"authorization": f"Bearer {key_of(tenant)}"} | (headers or {})
        if body and not path.startswith("/webhooks/") and "prefer" not in headers:
            headers["x-carpool-timeout-s"] = "3600"
        for tries in count():
            if gateways := self._cluster.gateways:
                url = self._random.choice(gateways).url + path
                if each_try:
                    each_try(tries)
                try:
                    async with self._cluster.http.request(
                        "POST" if body else "GET", url, json=body, headers=headers, timeout=_PATIENT
                    ) as sent:
                        response = Response(sent.status, sent.headers, await _read(sent))
                except (aiohttp.ClientError, ConnectionError):
                    response = None
                if response and response.status < 300:
                    return response
                # A poll that runs out of time says nothing about its job.
                if response and response.status != 503 and (body or response.status != 504):
                    raise Failed(response.json["error"]["code"])
            self.retries += 1
            await asyncio.sleep(self._random.uniform(0.5, 1.5))

    async def _plain(self, name, tenant, prompt=None):
        prompt = prompt or self._popular("plain", tenant)
        response = await self._send(tenant, CHAT, chat(prompt))
        self._checker.answered(name, tenant, prompt, said(response.json))

    async def _large(self, name, tenant):
        prompt = f"{name} {'in pieces ' * 120_000}."
        self._checker.asked(tenant, prompt)
        await self._plain(name, tenant, prompt)

    async def _sampled(self, name, tenant):
        prompt = self._popular("sampled")

        def each_try(tries):
            self._checker.asked(tenant, prompt, alone=f"{name} {tries}")

        response = await self._send(tenant, CHAT, chat(prompt, temperature=1), each_try=each_try)
        self._checker.answered(name, tenant, prompt, said(response.json), alone=name)

    async def _stream(self, name, tenant):
        prompt = self._popular("stream", tenant)
        body = (await self._send(tenant, CHAT, chat(prompt, stream=True))).body
        last, text = body.strip().rpartition(b"data: ")[2], streamed_text(body)
        if last == b"[DONE]" and b'"error"' not in body:
            return self._checker.answered(name, tenant, prompt, text)
        self._checker.broke_off(name, prompt, text)
        code = json.loads(last)["error"]["code"]
        raise Failed("stream_broken" if code == "unavailable" else code)

    async def _embedding(self, name, tenant):
        texts = [self._popular("text", tenant), f"{name} a", self._popular("text", tenant)]
        self._checker.asked(tenant, texts[1])
        body = {"model": "sim-embed", "input": texts, "encoding_format": "base64"}
        # With a key, the inputs are gathered by a worker, and otherwise by the gateway.
        headers = {"idempotency-key": name} if self._random.random() < 0.5 else {}
        rows = (await self._send(tenant, "/v1/embeddings", body, headers)).json["data"]
        vectors = [base64.b64decode(row["embedding"]) for row in rows]
        self._checker.embedded(name, tenant, texts, vectors)

    async def _keyed(self, name, tenant):
        """Both tenants use the same keys, and each is used again a little later."""
        key = self._popular("keyed")
        self._checker.asked(tenant, key, alone=key)
        headers = {"idempotency-key": key}
        for wait_s in (self._random.uniform(0, 2), 0):
            response = await self._send(tenant, CHAT, chat(key, temperature=1), headers)
            self._checker.answered(name, tenant, key, said(response.json), alone=key, key=key)
            if wait_s:
                self._checker.waiting.add(name)
                await asyncio.sleep(wait_s)

    async def _acting(self, name, tenant):
        self._checker.asked(tenant, name)
        body = {"model": "sim-chat", "input": name, "background": True}
        response = await self._send(tenant, RESPONSES, body, {"idempotency-key": name})
        text = response.json["output"][0]["content"][0]["text"]
        self._checker.answered(name, tenant, name, text)

    async def _stored(self, name, tenant):
        """One tenant makes a conversation, and both try it, in a path and in a body."""
        id = (await self._send(tenant, "/v1/conversations", {"metadata": {}})).json["id"]
        self._checker.made(tenant, id)
        (other,) = set(TENANTS) - {tenant}
        turn = {"model": "sim-chat", "input": name, "conversation": id, "user": other}
        path = f"/v1/conversations/{id}?by="
        for asker, url, body in (
            (other, path + other, None),
            (tenant, path + tenant, None),
            (other, RESPONSES, turn),
            (other, path + other, {"metadata": {}}),
        ):
            await asyncio.sleep(self._random.uniform(0, 1))  # So that faults fall between them.
            try:
                await self._send(asker, url, body)
                self._checker.tried(name, asker, id, allowed=True)
            except Failed as failed:
                if str(failed) != "forbidden":
                    raise
                self._checker.tried(name, asker, id, allowed=False)
        self._checker.waiting.discard(name)

    async def _job(self, name, tenant):
        self._checker.asked(tenant, name)
        headers = {"prefer": "respond-async", "idempotency-key": name}
        response = await self._send(tenant, CHAT, chat(name, temperature=1), headers)
        while response.status == 202:
            await asyncio.sleep(1)
            response = await self._send(tenant, response.json["url"], None)
        self._checker.answered(name, tenant, name, said(response.json))

    async def _webhook(self, name, tenant):
        """A burst for one entity, with a redelivery. Its last event must be called back."""
        for version in (*range(1, _LAST_VERSION + 1), 2):
            prompt = f"{name} v{version}"
            self._checker.asked(tenant, prompt)
            payload = {"entity": name, "version": version, "prompt": prompt}
            await self._send(tenant, f"/webhooks/{tenant}", payload, {"x-token": SECRET})


async def _read(response):
    """A stream that fails has an error event, and then no proper end."""
    body = b""
    try:
        async for chunk in response.content.iter_any():
            body += chunk
    except aiohttp.ClientPayloadError:
        if b'data: {"error"' not in body:
            raise
    return body


class Failed(Exception):
    """A final error, by its code."""


@asynccontextmanager
async def receiver(checker):
    """The address of a server that takes the webhooks' results."""

    async def receive(request):
        reply, tenant = await request.json(), request.path.strip("/")
        entity, version = reply["source"]["entity"], int(reply["source"]["version"])
        name = entity if version == _LAST_VERSION else f"{entity} v{version}"
        if reply["source"]["webhook"] != tenant:
            checker.crossed(name, f"the callback went to {tenant}")
        elif reply["status"] == "ok":
            checker.answered(name, tenant, f"{entity} v{version}", said(reply["body"]))
        else:
            checker.failed(name, reply["error"]["code"])
        return web.Response()

    runner = web.ServerRunner(web.Server(receive, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
