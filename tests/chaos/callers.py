"""Callers over HTTP. Like an SDK, each asks again if a gateway is gone or says 503."""

import asyncio
import base64
import json
import time
from contextlib import asynccontextmanager
from itertools import count
from types import MappingProxyType

import aiohttp
from aiohttp import web

from tests.chaos.evidence import exchanges
from tests.chaos.stage import SECRET, TENANTS, key_of
from tests.rigs.cluster import CHAT, Response, chat, said
from tests.rigs.scenes import RESPONSES, streamed_text

# No timeout: a request that a gateway holds for ever must count as lost, not be sent again.
_PATIENT = aiohttp.ClientTimeout(total=None)
_LAST_VERSION = 3


class Callers:
    """Each kind is a method that makes one request and tells the checker what came."""

    WEIGHTS = MappingProxyType(
        dict.fromkeys(("plain", "sampled", "stream", "embedding", "keyed", "acting"), 10)
        | {"job": 10, "webhook": 10, "stored": 3, "large": 0.2}
    )
    BURSTS = MappingProxyType({})  # The kinds that come several at once.

    def __init__(self, cluster, checker, random):
        self._cluster, self._checker, self._random = cluster, checker, random
        self._serials = count()
        self.tasks = set()
        self.retries = 0

    async def run(self, per_s, kinds, pace=lambda: 1):
        """For ever. Requests keep coming whether or not earlier ones have been answered."""
        weights = [self.WEIGHTS[kind] for kind in kinds]
        while True:
            (kind,) = self._random.choices(kinds, weights)
            self.begin(kind)
            await asyncio.sleep(1 / per_s / pace())

    def begin(self, kind):
        for _ in range(self.BURSTS.get(kind, 1)):
            name = f"{kind}-{next(self._serials)}"
            self._checker.sent(kind, [name])
            task = asyncio.create_task(self._ask(kind, name))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _ask(self, kind, name):
        exchanges.set([])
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

    def _own(self, prompt, tenant):
        self._checker.asked(tenant, prompt)
        return prompt

    def _each_alone(self, name, tenant, prompt):
        """For a sampled request, each try of which is a new one."""
        return lambda tries: self._checker.asked(tenant, prompt, alone=f"{name} {tries}")

    async def _send(self, tenant, path, body, headers=None, each_try=None, form=None):
        """`form` makes a multipart body, in place of `body`."""
        method = "POST" if body or form else "GET"
        headers = {"authorization": f"Bearer {key_of(tenant)}"} | (headers or {})
        if body and not path.startswith("/webhooks/") and "prefer" not in headers:
            headers.setdefault("x-carpool-timeout-s", "3600")
        for tries in count():
            if gateways := self._cluster.gateways:
                url = self._random.choice(gateways).url + path
                if each_try:
                    each_try(tries)
                try:
                    async with self._cluster.http.request(
                        method,
                        url,
                        json=body,
                        data=form and form(),
                        headers=headers,
                        timeout=_PATIENT,
                    ) as sent:
                        response = Response(sent.status, sent.headers, await _read(sent))
                except (aiohttp.ClientError, ConnectionError):
                    response = None
                asked = {"method": method, "url": url, "headers": headers, "body": body}
                got = response and [response.status, dict(response.headers), response.body]
                exchanges.get().append({"at": time.time(), "asked": asked, "got": got})
                if response and response.status < 300:
                    return response
                # A poll that runs out of time says nothing about its job.
                if response and response.status != 503 and (body or response.status != 504):
                    raise Failed(_code_of(response))
            self.retries += 1
            await asyncio.sleep(self._random.uniform(0.5, 1.5))

    async def _plain(self, name, tenant, prompt=None, **fields):
        prompt = prompt or self._popular("plain", tenant)
        response = await self._send(tenant, CHAT, chat(prompt, **fields))
        self._checker.answered(name, tenant, prompt, said(response.json))

    async def _large(self, name, tenant):
        """It is over a record's size however it is compressed."""
        prompt = f"{name} {base64.b64encode(self._random.randbytes(1_100_000)).decode()}"
        await self._plain(name, tenant, self._own(prompt, tenant))

    async def _sampled(self, name, tenant):
        prompt = self._popular("sampled")
        each_try = self._each_alone(name, tenant, prompt)
        response = await self._send(tenant, CHAT, chat(prompt, temperature=1), each_try=each_try)
        self._checker.answered(name, tenant, prompt, said(response.json), alone=name)

    async def _stream(self, name, tenant, alone=False):
        prompt = self._popular("sampled stream") if alone else self._popular("stream", tenant)
        asked = chat(prompt, stream=True, temperature=int(alone))
        each_try = alone and self._each_alone(name, tenant, prompt)
        body = (await self._send(tenant, CHAT, asked, each_try=each_try)).body
        last, text = body.strip().rpartition(b"data: ")[2], streamed_text(body)
        if last == b"[DONE]" and b'"error"' not in body:
            return self._checker.answered(name, tenant, prompt, text, alone=name if alone else "")
        self._checker.broke_off(name, prompt, text)
        code = json.loads(last)["error"]["code"]
        raise Failed("stream_broken" if code == "unavailable" else code)

    async def _embedding(self, name, tenant):
        texts = [self._popular("text", tenant), f"{name} a", self._popular("text", tenant)]
        self._checker.asked(tenant, texts[1])
        # With a key, the inputs are gathered by a worker, and otherwise by the gateway.
        headers = {"idempotency-key": name} if self._random.random() < 0.5 else {}
        await self._embed(name, tenant, texts, headers)

    async def _embed(self, name, tenant, texts, headers=None, model="sim-embed"):
        body = {"model": model, "input": texts, "encoding_format": "base64"}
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
            await self._try(name, asker, id, url, body)
        self._checker.waiting.discard(name)

    async def _try(self, name, asker, id, url, body=None):
        """The response, unless the tenant was forbidden that id."""
        await asyncio.sleep(self._random.uniform(0, 1))  # So that faults fall between the tries.
        try:
            response = await self._send(asker, url, body)
        except Failed as failed:
            if str(failed) != "forbidden":
                raise
            response = None
        self._checker.tried(name, asker, id, allowed=response is not None)
        return response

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


def _code_of(response):
    """A provider's own failure comes as it was sent, with no code."""
    error = response.json["error"]
    code = error.get("code") or error.get("details", {}).get("error_code")
    return code or ("provider_error" if response.status >= 500 else f"status {response.status}")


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
        exchanges.set([{"callback": request.path, "got": reply}])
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
