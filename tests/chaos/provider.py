"""The simulated provider, with moods. It tells the checker of every call."""

import asyncio
import re
from itertools import count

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
from carpool.workflows.simulator.batches import BatchRules
from tests.chaos.checker import signed
from tests.chaos.evidence import exchanges
from tests.chaos.routes import (
    CACHING,
    LIMITED_CALLS,
    MODELS,
    PREFIX_TOKENS,
    READ_TIMEOUT_S,
    route_of,
)
from tests.rigs.documents import document

MOODS = ("hangs", "drips", "resets", "garbles", "fails")
_STORED = re.compile(rb"conv_[0-9a-f]{24}|file-[0-9a-f]{24}(?=/content\?by=)")
_CACHE_RULES = {api.model: api.rules for api in CACHING}
# Workers that are joining, leaving or thawing may each believe that the whole limit is theirs.
_MOST_LIMITED_CALLS = 4 * LIMITED_CALLS


def _asker(call):
    return call.body and call.body.get("user")


class _Simulator(Simulator):
    """A batch's rows pass no hook, so they are met when they are billed."""

    on_bill = None

    def _bill(self, call):
        self.on_bill(call)
        super()._bill(call)


class Provider:
    def __init__(self, checker, random):
        self._checker, self._random = checker, random
        self.simulator = _Simulator(
            hook=self._hook, record=False, chunk_interval_s=0.05, batch_rules=BatchRules(takes_s=3)
        )
        self.simulator.models += MODELS
        self.simulator.on_bill = self._billed
        self._numbers, self._limited_calls = count(1), 0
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
        exchanges.set([{"call": request.path_qs, "headers": dict(call.headers), "body": call.raw}])
        if named := _STORED.search(request.path_qs.encode() + call.raw):
            self._checker.reached(id=named[0].decode(), tenant=call.query.get("by") or _asker(call))
        if not call.endpoint:
            return await self._pass_to_account(call, request)
        is_limited = call.prompt.startswith("limited-")
        self._limited_calls += is_limited
        try:
            self._inspect(call)
            response = await self._answer(call, request)
        finally:
            self._limited_calls -= is_limited
        # Nothing is awaited between here and the simulator's reading it.
        self.simulator.prompt_cache = _CACHE_RULES.get(call.model, "none")
        return response

    async def _pass_to_account(self, call, request):
        """It may act, and its answer be lost on the way."""
        if "conversations" not in call.path:
            await asyncio.sleep(self._delay_s() / 4)
            if self.mood == "resets" and self._random.random() < 0.5:
                drop_connection(request)

    def _inspect(self, call):
        """Carpool may add a marker or a tier to a call, and must keep to a tenant's limit."""
        checker = self._checker
        if call.prompt.startswith("prefix-"):
            if document(call.prompt.rpartition(" ")[2], PREFIX_TOKENS).encode() not in call.raw:
                checker.wrong(call.prompt, "reached the provider without its own document")
            marker = re.search(rb"cache_control|prompt_cache_breakpoint", call.raw)
            checker.features["marked"] += bool(marker)
        elif call.prompt.startswith("pooled"):
            checker.features[f"pooled on {route_of(call)}"] += 1
        elif call.prompt.startswith("limited-") and self._limited_calls > _MOST_LIMITED_CALLS:
            checker.wrong(call.prompt, f"is one of {self._limited_calls} calls at once")

    def _billed(self, call):
        prompt = (call.inputs or [call.prompt])[0]
        if call.tier == "batch":
            self._sign(call, acts=False, spoilt=False)
        if call.tier:
            self._checker.features[f"by {call.tier}"] += 1
            if not prompt.startswith("economy"):
                self._checker.wrong(prompt, f"went by {call.tier}, and had not asked to")
        if call.cached_tokens:
            self._checker.features["prefix cached"] += 1

    def _sign(self, call, *, acts, spoilt):
        number, prompts = next(self._numbers), call.inputs or [call.prompt]
        self._checker.called(number, prompts, acts=acts, spoilt=spoilt, route=route_of(call))
        call.text = signed(call.prompt, number)
        return prompts

    def _delay_s(self):
        """Some calls outlast a checkpoint, and so have their waiters in the table."""
        return self.slowest_s * self._random.random() ** 4

    async def _answer(self, call, request):
        acts = call.endpoint == "responses"
        mood = self.mood if self._random.random() < 0.5 else None
        if acts and mood in ("garbles", "fails"):
            mood = None  # A caller who is told of a plain failure may rightly ask again.
        spoilt = mood not in (None, "drips")
        prompts = self._sign(call, acts=acts, spoilt=spoilt)
        try:
            await asyncio.sleep(self._delay_s())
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
