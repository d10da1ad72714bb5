"""Running the demo: each burst goes straight to the provider, and then through Carpool."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from ...client.history import Filter
from ...schemas.dialects import DIALECTS
from ...schemas.errors import Refusal
from ...schemas.settings.environment import Secret, SetupError
from ...schemas.settings.routes import Route
from ...schemas.stored.tally import Tally
from ...transport.connection import Connection
from ..history.audit import Audit
from ..running.config import validated
from ..running.parts import serving
from ..running.upstreams import upstream_route
from ..simulator import PRICE, Call, Hook, Simulator
from ..text import printable
from .bursts import RETRIES, Burst, Callers, read_answer
from .pipeline import PIPELINES, run_pipeline

Figures = dict[str, float]

_CALLS_PER_S = 50
_LATENCY_S = 0.3
_PRICES = {"*": PRICE}
_AUDIT_S = 10  # It is written at each checkpoint, a moment after the answers.
_RELAYED = {
    *("authorization", "content-type", "retry-after"),
    *(name for each in DIALECTS.values() for name in (*each.key_headers, *each.own_headers)),
}


class Result(NamedTuple):
    """One burst's figures, without and with Carpool."""

    burst: Burst
    direct: Figures
    shared: Figures


class Comparison(NamedTuple):
    results: list[Result]
    url: str  # The gateway's.
    callers: Callers  # They call that gateway.
    totals: Tally  # From its audit.
    pipeline: dict[str, int]  # Its figures. A real provider is not sent one.

    def check(self) -> None:
        """Raises SetupError if any caller got another's answer."""
        if any(result.shared.get("wrong") for result in self.results) or self.pipeline.get("wrong"):
            raise SetupError("Some callers got a wrong answer. This is a bug in Carpool.")


@asynccontextmanager
async def comparing(
    bursts: list[Burst],
    *,
    upstream: str | None = None,
    port: int = 0,
    on_progress: Callable[[str], None] = lambda _: None,
) -> AsyncGenerator[Comparison]:
    """Enter once every burst has gone both ways. The temporary Carpool runs until the exit.

    Without `upstream`, the provider is simulated. `on_progress` gets a sentence for each stage.
    """
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        provider = await stack.enter_async_context(Simulator(record=False))
        if upstream:
            route = _in_front_of(upstream, provider, http)
            on_progress(f"The provider is real: {upstream}. Calls are counted on their way to it.")
            on_progress("Carpool runs with the workload ci, which shares at any temperature.")
        else:
            provider.calls_per_s, provider.latency_s = _CALLS_PER_S, _LATENCY_S
            provider.prompt_cache = "automatic"
            route = Route(base_url=f"{provider.url}/v1", economy=["flex"])
            on_progress(
                f"The provider is simulated: it admits {_CALLS_PER_S} calls a second, and each "
                f"takes {_LATENCY_S} s.\nCarpool is not told of that limit."
            )
        on_progress(f"Callers retry up to {RETRIES} times on 429, as SDKs do.")
        on_progress("\nCalling the provider directly...")
        key = Secret(route.api_key_env, "--upstream").read() if route.api_key_env else ""
        direct = [await _measure(each, Callers(http, route, key), provider) for each in bursts]

        on_progress("Starting Apache Kafka and Carpool in a temporary folder...")
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="carpool-demo-")))
        values = {"routes": {"demo": route}, "kafka": {"partitions": 4}, "grace_s": 1}
        own = {"workload": "ci"} if upstream else {"prices": _PRICES, "pipelines": PIPELINES}
        settings = validated(values | own)
        # Not on Kafka's usual port, where the user's own programs would find it.
        parts = await stack.enter_async_context(serving(settings, folder, port=port, kafka_port=0))
        base_url = f"{parts.url}/v1" if route.dialect == "openai" else parts.url
        callers = Callers(http, Route(kind=route.kind, base_url=base_url), is_carpool=True)
        shared = [await _measure(each, callers, provider) for each in bursts]

        totals = await _totals(parts.connection, sum(len(each.texts) for each in bursts))
        size = len(bursts[0].texts)
        pipeline = {} if upstream else await run_pipeline(parts.connection, provider, size)

        results = list(map(Result, bursts, direct, shared))
        yield Comparison(
            results=results, url=parts.url, callers=callers, totals=totals, pipeline=pipeline
        )


async def _totals(connection: Connection, requests: int) -> Tally:
    totals = Tally()
    with suppress(TimeoutError):
        async with asyncio.timeout(_AUDIT_S):
            while totals.requests.total() < requests:
                await asyncio.sleep(0.1)
                await (audit := Audit(connection, Filter())).summarise()
                totals = audit.totals
    return totals


async def _measure(burst: Burst, callers: Callers, provider: Simulator) -> Figures:
    provider.reset()
    outcome = await callers.send(burst)
    if not outcome.answers:
        why = outcome.errors[0].replace(callers.key, "[key]") if callers.key else outcome.errors[0]
        raise SetupError(f"No request for {burst.model} was answered: {printable(why[:400])}")
    stats = provider.stats
    tokens = stats.prompt_tokens + stats.completion_tokens
    figures: Figures = {
        "calls": stats.calls,
        "throttled": stats.throttled,
        "tokens": tokens,
        "tokens_per_answer": round(tokens / len(outcome.answers), 1),
        "answered": len(outcome.answers),
        "failed": len(outcome.errors),
        "seconds": round(outcome.took_s, 1),
    }
    if provider.hook:  # Only the simulator's answers and prices are known in advance.
        return figures
    usd_per_1000 = round(1000 * stats.usd / len(outcome.answers), 3)
    return figures | {"wrong": outcome.wrong(provider.dimensions), "usd_per_1000": usd_per_1000}


def _in_front_of(upstream: str, meter: Simulator, http: aiohttp.ClientSession) -> Route:
    """Make the simulator pass calls on to a real provider, so that both are counted alike."""
    route = validated({"routes": upstream_route(upstream)}).routes["main"]
    address = urlsplit(route.base_url)
    meter.hook = _relay(f"{address.scheme}://{address.netloc}", meter, http)
    # The meter's list of models is not the provider's.
    return route.model_copy(update={"base_url": meter.url + address.path, "check_models": False})


def _relay(origin: str, meter: Simulator, http: aiohttp.ClientSession) -> Hook:
    def relayed(headers: Any) -> dict[str, str]:
        return {name: headers[name] for name in _RELAYED if name in headers}

    async def relay(call: Call, request: web.BaseRequest) -> web.Response:
        try:
            async with http.post(
                origin + call.path,
                data=call.raw,
                headers=relayed(call.headers),
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return web.Response(status=502, text=f"{origin} cannot be reached: {error}")
        kind = "embeddings" if call.path.endswith("/embeddings") else "chat/completions"
        with suppress(ValueError, TypeError, LookupError, Refusal):  # An error bills nothing.
            url = call.path if call.dialect in ("gemini", "anthropic") else f"/v1/{kind}"
            meter.stats.prompt_tokens += read_answer(url, body)[1]
        return web.Response(status=response.status, body=body, headers=relayed(response.headers))

    return relay
