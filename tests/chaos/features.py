"""Callers of the discounts, a pool, a tenant's own limit, columns and paths that pass through."""

import base64
import time
from types import MappingProxyType

import aiohttp

from carpool.workflows.simulator.media import speech_for
from tests.chaos.callers import Callers
from tests.chaos.routes import BATCHED, CACHING, FLEX, LIMITED, POOLED, PREFIX_TOKENS
from tests.chaos.stage import TENANTS
from tests.rigs.cluster import CHAT, chat, said
from tests.rigs.documents import document, request_for

_ECONOMY = {"x-carpool-tier": "economy"}
_COLUMN_INPUTS = 100


class FeatureCallers(Callers):
    WEIGHTS = Callers.WEIGHTS | {
        "sampled_stream": 10,
        "prefix": 1,
        "flex": 4,
        "batch": 1,
        "batch_embedding": 0.5,
        "pooled": 10,
        "limited": 0.1,
        "column": 1,
        "speech": 2,
        "file": 1,
    }
    BURSTS = MappingProxyType({"prefix": 6, "batch": 3, "limited": 16})

    async def _sampled_stream(self, name, tenant):
        await self._stream(name, tenant, alone=True)

    async def _prefix(self, name, tenant):
        """A question of its own about a document that both tenants are asking about just now."""
        moment = int(time.monotonic() / 3)
        api, question = CACHING[moment % len(CACHING)], f"{name} about {moment}"
        path, body = request_for(api, document(str(moment), PREFIX_TOKENS), question)
        # With a later deadline it could be held for minutes.
        headers = {"anthropic-version": "2023-06-01", "x-carpool-timeout-s": "800"}
        each_try = self._each_alone(name, tenant, question)
        answer = (await self._send(tenant, path, body, headers, each_try=each_try)).json
        text = answer["content"][0]["text"] if api.kind == "anthropic" else said(answer)
        self._checker.answered(name, tenant, question, text, alone=name)

    async def _economy(self, name, tenant, model):
        """Some have an ordinary duplicate, which cannot wait."""
        prompt = self._popular(f"economy {model}", tenant)
        headers = _ECONOMY if self._random.random() < 0.9 else {}
        response = await self._send(tenant, CHAT, chat(prompt, model=model), headers)
        self._checker.answered(name, tenant, prompt, said(response.json))

    async def _flex(self, name, tenant):
        if self._random.random() < 0.8:
            return await self._economy(name, tenant, FLEX)
        await self._plain(name, tenant, self._own(name, tenant), model=FLEX)  # At the full price.

    async def _batch(self, name, tenant):
        await self._economy(name, tenant, BATCHED)

    async def _batch_embedding(self, name, tenant):
        texts = [self._own(f"economy {name} {number}", tenant) for number in range(3)]
        await self._embed(name, tenant, texts, _ECONOMY, model=BATCHED)

    async def _column(self, name, tenant):
        """Half of the inputs are being asked for by other columns, and some twice in this one."""
        moment, shared = int(time.monotonic() / 10), _COLUMN_INPUTS // 2
        texts = [f"column {moment} {n}" for n in self._random.choices(range(shared), k=shared)]
        texts += [f"{name} {number}" for number in range(shared)]
        self._random.shuffle(texts)
        await self._embed(name, tenant, [self._own(text, tenant) for text in texts])

    async def _pooled(self, name, tenant):
        prompt = self._popular("pooled", tenant)
        response = await self._send(tenant, CHAT, chat(prompt, model=POOLED))
        self._checker.answered(name, tenant, prompt, text := said(response.json))
        if response.headers["x-carpool-served"] != "cached":
            self._checker.routed(name, text, response.headers["x-carpool-route"])

    async def _limited(self, name, _):
        await self._plain(name, LIMITED, self._own(name, LIMITED))

    async def _speech(self, name, tenant):
        """One answer in twenty is over a megabyte."""
        text = name + " and so on" * (400 if self._random.random() < 0.05 else 1)
        response = await self._send(tenant, "/v1/audio/speech", {"model": "sim", "input": text})
        self._checker.got_bytes(name, response.body, speech_for(text))

    async def _file(self, name, tenant):
        """An upload, which the other tenant may not read, and its maker reads back."""
        content = base64.b64encode(self._random.randbytes(self._random.choice([100, 50_000])))

        def form():
            made = aiohttp.FormData({"purpose": "user_data"})
            made.add_field("file", content, filename=name)
            return made

        id = (await self._send(tenant, "/v1/files", None, form=form)).json["id"]
        self._checker.made(tenant, id)
        (other,) = set(TENANTS) - {tenant}
        await self._try(name, other, id, f"/v1/files/{id}/content?by={other}")
        if read := await self._try(name, tenant, id, f"/v1/files/{id}/content?by={tenant}"):
            self._checker.got_bytes(name, read.body, content)
        self._checker.waiting.discard(name)
