"""A chat provider that answers in prose, costs little, and notes when it sent each chunk.

python -m benchmarks.chat_provider PORT
"""

import asyncio
import os
import sys
import time
import zlib
from functools import cache

import orjson
import uvloop
from aiohttp import web

from carpool.workflows.simulator import tokens_in

from .prose import prose

CHUNKS_PER_S = 50
_ANSWER_TOKENS, _TOKEN_BYTES = 75, 4
_CORPUS_BYTES = 4_000_000


@cache
def _corpus():
    return prose("answers", _CORPUS_BYTES)


def answer_to(prompt, tokens=_ANSWER_TOKENS):
    size = tokens * _TOKEN_BYTES
    start = zlib.crc32(prompt.encode()) % (_CORPUS_BYTES - size)
    return _corpus()[start : start + size]


def _envelope(kind, model):
    id = f"chatcmpl-{os.urandom(12).hex()}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


class Provider:
    def __init__(self):
        self._sent = {}

    async def sent(self, request):
        """For each prompt streamed since the last time: `time.monotonic` at each of its tokens."""
        sent, self._sent = self._sent, {}
        return web.Response(body=orjson.dumps(sent), content_type="application/json")

    async def chat(self, request):
        body = orjson.loads(raw := await request.read())
        prompt = body["messages"][-1]["content"]
        tokens = body.get("max_completion_tokens") or _ANSWER_TOKENS
        text, asked = answer_to(prompt, tokens), tokens_in(raw.decode())
        usage = {
            "prompt_tokens": asked,
            "completion_tokens": tokens,
            "total_tokens": asked + tokens,
        }
        if body.get("stream"):
            return await self._stream(request, body, prompt, text, usage)
        message = {"role": "assistant", "content": text, "refusal": None}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        answer = _envelope("chat.completion", body["model"]) | {"choices": choices, "usage": usage}
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _stream(self, request, body, prompt, text, usage):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        envelope, began = _envelope("chat.completion.chunk", body["model"]), time.monotonic()
        times = self._sent[prompt] = []

        async def send(**fields):
            await response.write(b"data: %b\n\n" % orjson.dumps(envelope | fields))

        for at in range(0, len(text), _TOKEN_BYTES):
            await asyncio.sleep(began + len(times) / CHUNKS_PER_S - time.monotonic())
            delta = {"content": text[at : at + _TOKEN_BYTES]} | (
                {} if at else {"role": "assistant"}
            )
            times.append(time.monotonic())
            await send(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
        await send(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
        if (body.get("stream_options") or {}).get("include_usage"):
            await send(choices=[], usage=usage)
        await response.write_eof(b"data: [DONE]\n\n")
        return response


if __name__ == "__main__":
    _corpus()
    provider, app = Provider(), web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", provider.chat)
    app.router.add_get("/_sent", provider.sent)
    options = {"host": "127.0.0.1", "port": int(sys.argv[1]), "backlog": 1024, "access_log": None}
    web.run_app(app, **options, print=None, loop=uvloop.new_event_loop())
