"""A run with every kind of request and ending, and a note of what each caller got."""

import asyncio
import json
from contextlib import suppress
from typing import NamedTuple

import httpx
from aiohttp import web

from carpool.schemas.events import wire
from carpool.workflows.simulator import (
    answer_body,
    drop_connection,
    error_for,
    send_frames,
    stream_frames,
)
from tests.rigs.cluster import CHAT, Cluster, chat, eventually

EMBED = "/v1/embeddings"
GEMINI = "/v1beta/models/gemini-2.5-flash"
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
MARKUP = "[red]<b>\x1b[31m\u202ecaller"
SECRETS = {
    "TEST_PROVIDER_KEY": "provider-key-5551",
    "TEST_ACME_KEY": "acme-key-5552",
    "TEST_GLOBEX_KEY": "globex-key-5553",
    "TEST_HOOK_TOKEN": "hook-token-5554",
}
# Every prompt and input has this word in it, and so has every text answer.
SECRET_WORD = "xyzzy"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def ask(prompt, **fields):
    return chat(f"{SECRET_WORD} {prompt}", **fields)


def embed(*names, **fields):
    return {"model": "sim-embed", "input": [f"{SECRET_WORD} {n}" for n in names], **fields}


def gemini(prompt):
    contents = [{"role": "user", "parts": [{"text": f"{SECRET_WORD} {prompt}"}]}]
    return {"contents": contents, "generationConfig": {"temperature": 0}}


def key_of(tenant):
    return {"authorization": f"Bearer {SECRETS[f'TEST_{tenant.upper()}_KEY']}"}


def lines(ran):
    return [json.loads(line) for line in ran.out.split("\n") if line]


class Received(NamedTuple):
    """What one caller got."""

    id: str
    status: int
    body: bytes
    request: tuple = ()  # Path, body and headers.


class MixedRun:
    """`play` sends the requests, and leaves each response in `got` under a name."""

    def __init__(self, kafka, provider, folder):
        self.provider, self.folder, self.got = provider, folder, {}
        self._held, self._tried = asyncio.Event(), set()
        provider.hook = self._misbehave
        keyed = {"api_key_env": "TEST_PROVIDER_KEY"}
        hook = {"scheme": "token", "header": "x-token", "secret_env": "TEST_HOOK_TOKEN"}
        self.cluster = Cluster(
            kafka,
            provider.url,
            folder,
            routes={
                "main": {"base_url": f"{provider.url}/v1", "models": ["sim-*"], **keyed},
                "google": {"kind": "gemini", "base_url": provider.url, **keyed},
            },
            tenants={t: {"api_key_env": f"TEST_{t.upper()}_KEY"} for t in ("acme", "globex")},
            prices={"*": {"input": 100, "output": 300}},
            webhooks={"notes": hook | {"tenant": "acme", "body": ask("{{ payload.text }}")}},
        )

    async def _misbehave(self, call, request):
        """The provider's hook. A prompt's last words choose what goes wrong."""
        word = call.prompt.removeprefix(f"{SECRET_WORD} ")
        first = word not in self._tried
        self._tried.add(word)
        if word in ("held", "job"):
            await self._held.wait()
        elif word == "refused" or f"{SECRET_WORD} bad" in call.inputs:
            return error_for(call, 400, f"No {SECRET_WORD}")
        elif word == "throttled" and first:
            return error_for(call, 429, retry_after_s=0.05)
        elif word == "violates" and first:
            call.text = "Not JSON"
        elif word == "always violates":
            call.text = json.dumps({"a": {SECRET_WORD: [SECRET_WORD]}, SECRET_WORD: 1})
        elif word == "broken":
            await send_frames(call, request, stream_frames(call)[:2])
            await self._stream_began.wait()
            return drop_connection(request)
        elif word == "large":
            call.text = "é" * 700_000
        elif word == "laid out":
            self.provider.stats.prompt_tokens += call.prompt_tokens
            self.provider.stats.completion_tokens += call.completion_tokens
            return web.json_response(text=json.dumps(answer_body(call), indent=2) + "\n")
        return None

    async def post(self, name, path, body, headers=None, tenant="acme", method="POST"):
        headers = headers or {}
        response = await self.cluster.post(path, body, key_of(tenant) | headers, method=method)
        request = path, body, headers
        self.got[name] = Received(
            id=response.headers["x-request-id"],
            status=response.status,
            body=response.body,
            request=request,
        )
        return response

    async def play(self):
        await self._share()
        await self._fail()
        await self._embed()
        await self._without_gateway()
        for parts in (self.cluster.gateways, self.cluster.workers):
            await parts.pop().stop()

    async def _share(self):
        post, worker = self.post, self.cluster.workers[0].parts.worker
        job = await post("job", CHAT, ask("job"), {"prefer": "respond-async"})
        waiting = [asyncio.create_task(post(f"held {n}", CHAT, ask("held"))) for n in range(3)]
        # The three, and the job with its child.
        await eventually(
            lambda: sum(len(p.flights.waiting) for p in worker.partitions.values()) == 5
        )
        await post("expired", CHAT, ask("held"), {"x-carpool-timeout-s": "0.3"})
        await post("pending", job.json["url"], None, method="GET")
        self._held.set()
        await asyncio.gather(*waiting)
        await post("repeat", CHAT, ask("held"))
        await post("other tenant", CHAT, ask("held"), tenant="globex")
        self.more_ids = []
        while (await post("polled", job.json["url"], None, method="GET")).status == 202:
            self.more_ids.append(self.got["polled"].id)
        for n in range(3):
            await post(f"sampled {n}", CHAT, ask("sampled", temperature=1))
        for name in ("stream", "stream again"):
            await post(
                name, CHAT, ask("stream", stream=True, stream_options={"include_usage": True})
            )
        for name in ("keyed", "keyed again"):
            await post(name, CHAT, ask("keyed", temperature=1), {"idempotency-key": "once"})
        for name in ("large", "laid out", "throttled"):
            await post(name, CHAT, ask(name))
        await post("traced", CHAT, ask("traced"), {"traceparent": TRACE})
        await post("gemini", f"{GEMINI}:generateContent", gemini("whole"))
        await post("gemini events", f"{GEMINI}:streamGenerateContent?alt=sse", gemini("stream"))
        await post("gemini array", f"{GEMINI}:streamGenerateContent", gemini("stream"))
        for name in ("question", "question again"):
            await post(name, "/model", {"model": "sim-chat", "prompt": SECRET_WORD, "temp": 0})
        acting = {"model": "sim-chat", "input": SECRET_WORD, "background": True}
        await post("acts", "/v1/responses", acting)

    async def _fail(self):
        form = {
            "type": "json_schema",
            "json_schema": {"name": "a", "strict": True, "schema": SCHEMA},
        }
        for name in ("violates", "always violates"):
            await self.post(name, CHAT, ask(name, response_format=form))
        await self.post("refused", CHAT, ask("refused"))
        await self.post("invalid", CHAT, {"messages": SECRET_WORD})
        await self.post("invalid gemini", f"{GEMINI}:generateContent", f"{{{SECRET_WORD}")
        self._stream_began, body = asyncio.Event(), b""
        # Unlike aiohttp, httpx hands over all that it has read before it raises.
        url, stream = self.cluster.url + CHAT, ask("broken", stream=True)
        async with (
            httpx.AsyncClient(headers=key_of("acme"), timeout=None, trust_env=False) as client,
            client.stream("POST", url, json=stream) as response,
        ):
            with suppress(httpx.RemoteProtocolError):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if body.count(b"data:") == 2:
                        self._stream_began.set()
        self.got["broken"] = Received(
            id=response.headers["x-request-id"], status=response.status_code, body=body
        )

    async def _embed(self):
        await self.post("one input", EMBED, embed("a"))
        await self.post("inputs", EMBED, embed("b", "a", "c"))
        await self.post("base64", EMBED, embed("c", "b", encoding_format="base64"))
        await self.post("keyed inputs", EMBED, embed("d", "a"), {"idempotency-key": "inputs"})
        await self.post("bad input", EMBED, embed("a", "bad"))
        text = {"content": {"parts": [{"text": SECRET_WORD}]}}
        await self.post("gemini input", "/v1beta/models/gemini-embedding-001:embedContent", text)

    async def _without_gateway(self):
        events = {
            "plain": {"url": CHAT, "body": ask("plain"), "caller": MARKUP},
            "plain repeat": {"url": CHAT, "body": ask("held")},
            "plain inputs": {"url": EMBED, "body": embed("e", "a")},
            "plain input": {"url": EMBED, "body": embed("b", encoding_format="base64")},
        }
        own = {"v": 1, "caller": "producer", "tenant": "acme"}
        await self.cluster.produce(*(own | {"id": name} | more for name, more in events.items()))
        for _ in range(2):
            response = await self.cluster.post(
                "/webhooks/notes", {"text": "hook"}, {"x-token": SECRETS["TEST_HOOK_TOKEN"]}
            )
            assert response.status == 202

        async def all_answered():
            for record in await self.cluster.records(self.cluster.topics.replies("acme")):
                reply = wire.read_reply(record.value)
                name = "webhook" if reply.source else reply.id
                if name == "webhook" or name in events:
                    self.got[name] = Received(
                        id=reply.id, status=reply.http_status, body=reply.content
                    )
            return self.got.keys() >= {"webhook", *events}

        await eventually(all_answered)

        async def redelivery_audited():
            return '"duplicate"' in json.dumps(await self.cluster.events(self.cluster.topics.audit))

        await eventually(redelivery_audited)

    async def ends(self):
        """How much each topic that callers or caches read has in it."""
        topics = self.cluster.topics
        names = topics.requests, topics.results, topics.kept, topics.dead_letters
        names += topics.replies("acme"), topics.replies("globex")
        return [len(await self.cluster.records(name)) for name in names]
