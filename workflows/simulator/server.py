"""The simulator's HTTP server: records each call, applies the hook and the quota, and answers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Self

import msgspec
import orjson
from aiohttp import web

from . import anthropic_dialect, gemini_dialect, openai_dialect
from .account import Account
from .batches import Batches, BatchRules
from .caches import PromptCache, Rules
from .call import Call, Dialect, route
from .encoding import json_response
from .gemini_dialect import gemini_error
from .media import serve_media
from .openai_dialect import openai_error
from .quota import Bucket, charge
from .replies import answer_body, error_for, read_call, send_frames, stream_frames
from .tiers import Flex, admit_to_flex, usd_for

Hook = Callable[[Call, web.BaseRequest], Awaitable[web.StreamResponse | None]]

_MAX_BODY_BYTES = 64 * 1024 * 1024
# A stampede connects all at once, and a dropped SYN would add a second to its latency.
_BACKLOG = 8192
_MODELS = (
    "sim-chat",
    "sim-embed",
    "gpt-5.4-mini",
    "gpt-image-1",
    "text-embedding-3-small",
    "text-embedding-ada-002",
    "gemini-3.5-flash",
    "gemini-embedding-001",
    "claude-sonnet-5",
)


@dataclass(slots=True)
class Stats:
    """Inputs and tokens are billed once the quota admits a call, even if its caller then leaves.

    A call that the hook answers counts by its status, and is not billed.
    """

    calls: int = 0
    ok: int = 0
    throttled: int = 0
    inputs: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    peak_concurrency: int = 0
    listings: int = 0
    cached_tokens: int = 0
    usd: float = 0  # By `tiers.PRICE`, whatever the model.


@dataclass(kw_only=True, eq=False)
class Simulator:
    """A provider on loopback. Every setting but `port` may be changed while it runs.

    `hook` sees each call once it is recorded, and answers it or returns None to let it go on.
    It is cancelled if the caller hangs up. Model listings are not calls and bypass it.
    """

    latency_s: float = 0
    calls_per_s: float | None = None  # One quota for all models and endpoints.
    burst: float | None = None  # By default, one second's calls.
    tokens_per_min: float | None = None
    rate_headers: bool = False
    retry_after_s: float | None = 1  # None leaves 429s without a hint.
    chunk_interval_s: float = 0
    dimensions: int = 8
    max_inputs: int = 2048
    models: list[str] = field(default_factory=lambda: list(_MODELS))  # Any name is answered.
    api_key: str | None = None
    record: bool = True
    stores: bool = False  # It keeps responses, and refuses a request that names one that it lacks.
    prompt_cache: Rules = "none"
    misses_every: int = 0  # No provider guarantees a hit.
    flex: Flex = "open"
    batch_rules: BatchRules | None = None  # Without them, a batch ends at once and runs nothing.
    port: int = 0
    hook: Hook | None = None

    def __post_init__(self) -> None:
        self.in_flight = 0
        self.account = Account()
        self._batches = Batches(self.account, self._bill)
        self._running: tuple[asyncio.Server, web.Server] | None = None
        self.reset()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def reset(self) -> None:
        """Forget the calls and statistics so far, empty the cache, and refill the quota."""
        self.calls: list[Call] = []
        self.stats = Stats()
        self._cache = PromptCache()
        self._requests, self._tokens = Bucket("requests"), Bucket("tokens")

    async def start(self) -> None:
        """Listen; after `stop`, on the same port again."""
        if self._running:
            return
        loop = asyncio.get_running_loop()
        server = web.Server(
            self.handle,
            request_factory=partial(web.BaseRequest, loop=loop, client_max_size=_MAX_BODY_BYTES),
            handler_cancellation=True,
            access_log=None,
        )
        listener = await loop.create_server(server, "127.0.0.1", self.port, backlog=_BACKLOG)
        self.port = listener.sockets[0].getsockname()[1]
        self._running = listener, server

    async def stop(self) -> None:
        """Stop as an outage would: open calls are cut, and new connections are refused."""
        if not self._running:
            return
        (listener, server), self._running = self._running, None
        listener.close()
        await asyncio.sleep(0)  # Connections just accepted are not yet in the list.
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)  # Their handlers are cancelled on the next turn of the loop.
        await server.shutdown(1)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def wait_for_calls(self, count: int, timeout_s: float = 10) -> None:
        """Return once `count` calls in all have arrived, or raise TimeoutError."""
        async with asyncio.timeout(timeout_s):
            while self.stats.calls < count:
                await asyncio.sleep(0.002)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one request, from the server or from a test that has no sockets."""
        if request.path.startswith("/_"):
            return await self._control(request)
        dialect, endpoint, model = route(request.path)
        # Some paths are in every dialect, and then only the headers tell them apart.
        if dialect == "openai" and endpoint in ("", "models"):
            if "anthropic-version" in request.headers:
                dialect = "anthropic"
            elif "x-goog-api-key" in request.headers or "key" in request.query:
                dialect = "gemini"
        if endpoint == "models":
            return self._list_models(request, dialect)
        raw = await request.read()

        stats = self.stats
        stats.calls += 1
        call = Call(
            number=stats.calls,
            path=request.path,
            query=request.query,
            headers=request.headers,
            raw=raw,
            dialect=dialect,
            endpoint=endpoint,
            model=model,
            method=request.method,
        )
        if self.record:
            self.calls.append(call)
        self.in_flight += 1
        stats.peak_concurrency = max(stats.peak_concurrency, self.in_flight)
        try:
            invalid = self._read(call, request)
            response = await self.hook(call, request) if self.hook else None
            if response is None:
                response = self._check_key(request, dialect)
            if response is None and not endpoint and self.batch_rules:
                now = asyncio.get_running_loop().time()
                response = self._batches.serve(call, self.batch_rules, self.dimensions, now)
            if response is None and not endpoint:
                response = self.account.serve(call)
            if response is None and not endpoint:
                response = serve_media(call)
            if response is None:
                response = await self._answer(call, request) if invalid is None else invalid
            if request.transport and not request.transport.is_closing():
                call.status = response.status
                stats.ok += response.status == 200
                stats.throttled += response.status == 429
            return response
        except (asyncio.CancelledError, ConnectionError):
            call.hung_up = self._running is not None
            raise
        finally:
            self.in_flight -= 1
            call.ended_at = time.time()

    def _read(self, call: Call, request: web.BaseRequest) -> web.Response | None:
        """Fill in the call from its body, or return the error that it deserves."""
        unversioned = call.dialect == "azure" and "api-version" not in call.query
        if unversioned and not call.path.startswith("/openai/v1/"):
            return error_for(call, 404, "Resource not found: no api-version.")
        if not call.endpoint or request.method != "POST":
            return error_for(call, 404, f"Unknown request URL: {request.method} {call.path}.")
        try:
            call.body = orjson.loads(call.raw)
            read_call(call, self.dimensions, self.max_inputs)
            if any(type(width) is not int or width < 1 for width, _ in set(call.shapes)):
                raise ValueError("The number of dimensions must be a positive integer.")
        except ValueError as error:
            return error_for(call, 400, str(error))
        # The readers trust the shape of the body, which is faster than validating it first.
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            return error_for(call, 400, f"Invalid request: {error!r}")
        return None

    def _check_key(self, request: web.BaseRequest, dialect: Dialect) -> web.Response | None:
        if self.api_key is None:
            return None
        headers = request.headers
        if dialect == "gemini":
            key = headers.get("x-goog-api-key") or request.query.get("key")
        else:
            key = headers.get("Authorization", "").removeprefix("Bearer ")
            key = headers.get("api-key", key) if dialect == "azure" else key
            key = headers.get("x-api-key", key) if dialect == "anthropic" else key
        if key == self.api_key:
            return None
        if dialect == "anthropic":
            return anthropic_dialect.anthropic_error(401, "invalid x-api-key")
        if dialect.startswith("gemini"):
            wrapped = dialect != "gemini"
            return gemini_error(
                400, "API key not valid.", reason="API_KEY_INVALID", wrapped=wrapped
            )
        # The key is quoted so that a test can see whether it leaks to a caller.
        return openai_error(401, f"Incorrect API key provided: {key}.", code="invalid_api_key")

    async def _answer(self, call: Call, request: web.BaseRequest) -> web.StreamResponse:
        if (refused := admit_to_flex(call, self.flex)) is not None:
            return refused
        buckets: list[Bucket] = []
        if rate := self.calls_per_s:
            buckets.append(self._requests.refill(rate, max(1, self.burst or rate)))
        if rate := self.tokens_per_min:
            buckets.append(self._tokens.refill(rate / 60, rate))
        throttled = charge(call, buckets, self.retry_after_s)
        headers = {"x-request-id": f"req_{call.id}"}
        if self.rate_headers and not call.dialect.startswith("gemini"):
            for bucket in buckets:
                headers |= bucket.headers()
        if throttled is not None:
            throttled.headers.update(headers)
            return throttled

        if self.stores and call.endpoint == "responses":
            try:
                self.account.keep_response(call)
            except KeyError as error:
                return error_for(call, 404, f"Item with id {error} not found.")
        now = asyncio.get_running_loop().time
        try:
            misses = bool(self.misses_every) and call.number % self.misses_every == 0
            prefixes = self._cache.read(call, self.prompt_cache, now(), misses=misses)
        except ValueError as error:
            return error_for(call, 400, str(error))
        self._bill(call)
        if self.latency_s:
            await asyncio.sleep(self.latency_s)
        self._cache.store(prefixes, self.prompt_cache, now())
        if call.stream:
            frames = stream_frames(call)
            return await send_frames(call, request, frames, self.chunk_interval_s, headers)
        return json_response(answer_body(call), headers)

    def _bill(self, call: Call) -> None:
        self.stats.inputs += len(call.inputs)
        self.stats.prompt_tokens += call.prompt_tokens
        self.stats.completion_tokens += call.completion_tokens
        self.stats.cached_tokens += call.cached_tokens
        self.stats.usd += usd_for(call)

    def _list_models(self, request: web.BaseRequest, dialect: Dialect) -> web.Response:
        self.stats.listings += 1
        if (refused := self._check_key(request, dialect)) is not None:
            return refused
        if dialect == "gemini":
            try:
                return json_response(gemini_dialect.listing(self.models, request.query))
            except ValueError:
                return gemini_error(400, "Invalid pageSize or pageToken.")
        if dialect == "anthropic":
            return json_response(anthropic_dialect.listing(self.models, request.query))
        prefix = "models/" if dialect == "gemini-openai" else ""
        return json_response(openai_dialect.listing([prefix + name for name in self.models]))

    async def _control(self, request: web.BaseRequest) -> web.Response:
        match request.method, request.path:
            case "GET", "/_stats":
                pass
            case "POST", "/_reset":
                self.reset()
            case "POST", "/_set":
                try:
                    given = msgspec.json.decode(await request.read(), type=dict[str, Any])
                    checked = {k: msgspec.convert(v, _SETTINGS[k]) for k, v in given.items()}
                except (KeyError, msgspec.MsgspecError) as error:
                    return openai_error(400, f"Unknown or invalid setting: {error}")
                vars(self).update(checked)
            case _:
                return openai_error(404, "Try GET /_stats, POST /_reset or POST /_set.")
        return json_response(self.stats)


_SETTINGS: dict[str, Any] = {
    setting.name: setting.type
    for setting in fields(Simulator)
    if setting.name not in ("port", "hook")
}
