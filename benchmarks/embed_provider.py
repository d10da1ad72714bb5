"""An embeddings provider that costs next to nothing, so that its callers' own work shows.

python -m benchmarks.embed_provider PORT
"""

import asyncio
import base64
import hashlib
import sys
import time

import numpy as np
import orjson
import uvloop
from aiohttp import web

from carpool.workflows.simulator import tokens_in, vector_for

DIMENSIONS = 1536
# Three floats are 16 whole characters of base64, so a text's own can go before a stock ending.
_OWN = 3
_ENDINGS = [vector_for(str(number), DIMENSIONS - _OWN) for number in range(256)]
_ENCODED_ENDINGS = list(map(base64.b64encode, _ENDINGS))
_BURST_S = 1


def _parts(text):
    digest = bytearray(hashlib.sha256(text.encode()).digest()[: 4 * _OWN + 1])
    digest[3 : 4 * _OWN : 4] = b"\x3c" * _OWN  # Keeps each float finite.
    return bytes(digest[:-1]), digest[-1]


def vector_of(text):
    own, ending = _parts(text)
    return own + _ENDINGS[ending]


def _as_base64(text):
    own, ending = _parts(text)
    return b'"%b%b"' % (base64.b64encode(own), _ENCODED_ENDINGS[ending])


def _as_floats(text):
    floats = np.frombuffer(vector_of(text), "<f4").astype(float)
    return orjson.dumps(floats, option=orjson.OPT_SERIALIZE_NUMPY)


class Provider:
    def __init__(self):
        self._start(tpm=0)

    def _start(self, tpm):
        self._tpm, self._paid_until = tpm, 0.0
        self._stats = {"texts": 0, "calls": 0, "refused": 0, "first_call_at": None}

    async def reset(self, request):
        """Under a quota, a call also takes 150 ms and 1 ms for each text."""
        self._start(**await request.json())
        return web.json_response({})

    async def stats(self, request):
        return web.json_response(self._stats)

    async def embed(self, request):
        body, stats, now = orjson.loads(await request.read()), self._stats, time.time()
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        tokens = sum(map(tokens_in, texts))
        stats["first_call_at"] = stats["first_call_at"] or now
        if self._tpm:
            if (wait_s := self._paid_until - now - _BURST_S) > 0:
                stats["refused"] += 1
                error = {"message": "Rate limit reached on tokens per min", "type": "tokens"}
                headers = {"retry-after-ms": str(round(wait_s * 1000) + 1)}
                return web.json_response({"error": error}, status=429, headers=headers)
            self._paid_until = max(now, self._paid_until) + 60 * tokens / self._tpm
            await asyncio.sleep(0.15 + len(texts) / 1000)
        stats["calls"] += 1
        stats["texts"] += len(texts)
        spell = _as_base64 if body.get("encoding_format") == "base64" else _as_floats
        row = b'{"object":"embedding","index":%d,"embedding":%b}'
        rows = b",".join([row % (index, spell(text)) for index, text in enumerate(texts)])
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        rest = orjson.dumps({"object": "list", "model": body["model"], "usage": usage})
        answer = b'{"data":[%b],%b' % (rows, rest[1:])
        return web.Response(body=answer, content_type="application/json")


if __name__ == "__main__":
    provider, app = Provider(), web.Application(client_max_size=2**26)
    app.router.add_post("/v1/embeddings", provider.embed)
    app.router.add_post("/_reset", provider.reset)
    app.router.add_get("/_stats", provider.stats)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, loop=loop)
