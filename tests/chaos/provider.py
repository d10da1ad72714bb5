"""The simulated provider, with moods. It tells the checker of every call."""

import asyncio
import re

import orjson
from aiohttp import web

from carpool.workflows.simulator import (
    Simulator,
    answer_body,
    drop_connection,
    error_for,
    send_frames,
    stream_frames,
)
from tests.chaos.checker import signed

MOODS = ("hangs", "drips", "resets", "garbles", "fails")
READ_TIMEOUT_S = 10
_STORED = re.compile(r"conv_[0-9a-f]{24}")


def _asker(call):
    return call.body and call.body.get("user")


class Provider:
    def __init__(self, checker, random):
        self._checker, self._random = checker, random
        self.simulator = Simulator(hook=self._hook, record=False, chunk_interval_s=0.05)
        self.mood = None
        self.slowest_s = 2
        self._down = False

    async def stop(self):
        self._down = True
        await self.simulator.stop()

    async def start(self):
        self._down = False
        await self.simulator.start()

    async def _hook(self, call, request):
        if named := _STORED.search(call.path + call.raw.decode(errors="replace")):
            self._checker.reached(id=named[0], tenant=call.query.get("by") or _asker(call))
        if not call.endpoint:
            return None  # The account answers.
        acts = call.endpoint == "responses"
        mood = self.mood if self._random.random() < 0.5 else None
        if acts and mood in ("garbles", "fails"):
            mood = None  # A caller who is told of a plain failure may rightly ask again.
        spoilt = mood not in (None, "drips")
        prompts = call.inputs or [call.prompt]
        self._checker.called(call.number, prompts, acts=acts, spoilt=spoilt)
        call.text = signed(call.prompt, call.number)
        # Some calls outlast a checkpoint, and so have their waiters in the table.
        try:
            await asyncio.sleep(self.slowest_s * self._random.random() ** 4)
        except asyncio.CancelledError:
            if self._down and not spoilt:
                self._checker.spoilt(prompts)
            raise
        return await getattr(self, f"_{mood}")(call, request) if mood else None

    async def _hangs(self, call, request):
        await asyncio.sleep(10 * READ_TIMEOUT_S)
        return drop_connection(request)

    async def _drips(self, call, request):
        data = b"".join(stream_frames(call)) if call.stream else orjson.dumps(answer_body(call))
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if call.stream else "application/json"
        await response.prepare(request)
        step = len(data) // 13 + 1
        for at in range(0, len(data), step):
            await response.write(data[at : at + step])
            await asyncio.sleep(0.2)
        return response

    async def _resets(self, call, request):
        if call.stream:
            await send_frames(call, request, stream_frames(call)[:2])
            await asyncio.sleep(self._random.choice([0, 0.2]))  # Callers may have seen them.
        return drop_connection(request)

    async def _garbles(self, call, request):
        half = orjson.dumps(answer_body(call))[:100]
        body = self._random.choice([half, b"<html>Bad gateway</html>", b"\xff\x00" * 50, b""])
        return web.Response(body=body, content_type="application/json")

    async def _fails(self, call, request):
        return error_for(call, self._random.choice([500, 503]))
