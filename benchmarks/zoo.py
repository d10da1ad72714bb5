"""Providers with every kind of limit, each on a route of its own, beside a direct client.

They mostly wait, so they run side by side, through one cluster of one worker and one of two.
"""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
from aiohttp import web

from tests.rigs.cluster import CHAT, Cluster
from tests.rigs.zoo import Bucket, Slots
from tests.rigs.zoo_loads import (
    LEARNING_S,
    embed_rounds,
    growing,
    keep_busy,
    question,
    scenarios,
    told_the_limit,
    work_in,
)

from . import rig

_MEASURED_S = 120
_SIZES = (1, 4, 16, 256, 2048)
_EMBEDDING_S = 6  # For each size, but at least one round.
_BASE_S, _INPUT_S = 0.2, 0.01
_BACKLOG = 2000
# The providers share their process with the callers, so they see a call up to this late.
_JITTER_S = 0.02
# Beside all the others it sees calls later still, and refuses even the direct client's.
_ALONE = "no burst"


def _path(body):
    return "/v1/embeddings" if "input" in body else CHAT


class Zoo:
    """One HTTP server, with each provider under a path of its own."""

    def __init__(self, http):
        self.port, self._http, self._providers = rig.free_port(), http, []

    def add(self, provider):
        """Returns its address."""
        self._providers.append(provider)
        return f"http://127.0.0.1:{self.port}/{len(self._providers) - 1}"

    def directly(self, provider):
        """A front that sends each request to this provider, once."""
        address = self.add(provider)

        async def send(body):
            async with self._http.post(address + _path(body), json=body) as response:
                await response.read()
                return response.status == 200

        return send

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/{number}/{path:.*}", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port, backlog=4096).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        provider, body = self._providers[int(request.match_info["number"])], await request.json()
        work = work_in(body)
        status, after_s, headers = provider.call(asyncio.get_running_loop().time(), work)
        await asyncio.sleep(after_s)
        if status != 200:
            answer = {"error": {"message": "No."}}
        elif "input" in body:
            answer = {"data": [{"index": n, "embedding": [0.5] * 8} for n in range(work.inputs)]}
        else:
            choice = {"message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
            usage = {"prompt_tokens": work.prompt_tokens, "completion_tokens": 10}
            answer = {"choices": [choice], "usage": usage}
        return web.json_response(answer, status=status, headers=headers)


class Carpool:
    """A cluster. Its routes are added first, and each serves a model that no other does."""

    def __init__(self, zoo, workers):
        self.name = "1 worker" if workers == 1 else f"{workers} workers"
        self._zoo, self._workers, self._routes = zoo, workers, {}

    def through(self, *providers, **settings):
        """A front for these providers. Several form a pool."""
        model = f"model-{len(self._routes)}"
        for provider in providers:
            route = {"base_url": f"{self._zoo.add(provider)}/v1", "models": [model]} | settings
            pool = {"pool": model} if len(providers) > 1 else {}
            self._routes[f"route-{len(self._routes)}"] = route | pool

        async def ask(body, headers=None):
            response = await self._cluster.post(_path(body), body | {"model": model}, headers)
            return response.status == 200

        return ask

    def cluster(self, kafka, folder):
        (folder := folder / str(self._workers)).mkdir()
        options = {"workers": self._workers, "processes": True, "routes": self._routes}
        self._cluster = Cluster(kafka, "", folder, **options)
        return self._cluster


async def _row(labels, figures):
    return labels | await figures()


def _limits(zoo, carpools, seed, spans, *, alone):
    for name, scenario in scenarios(jitter_s=_JITTER_S).items():
        if (name == _ALONE) != alone:
            continue
        make = partial(scenario.provider, seed=seed)
        provider = make()
        fronts = [("direct", "told", told_the_limit(zoo.directly(provider), provider), provider)]
        for told, limits in {"nothing set": {}, "set": scenario.limits}.items():
            for carpool in carpools if limits or told == "nothing set" else ():
                provider = make()
                fronts.append((carpool.name, told, carpool.through(provider, **limits), provider))
        for front, told, ask, provider in fronts:
            measure = partial(keep_busy, ask, provider, callers=scenario.callers, **spans)
            yield partial(_row, {"provider": name, "front": front, "limit": told}, measure)


def _pools(carpools, seed, spans):
    async def measure(ask, providers):
        figures = await keep_busy(ask, providers[0], callers=40, **spans)
        start, end = providers[0].span(spans["learning_s"], spans["length_s"])
        # The second is first called a little later, so its own clock is behind by that much.
        lags = [(each, each.began - providers[0].began) for each in providers if each.began]
        served = sum(each.served(start - lag_s, end - lag_s) for each, lag_s in lags)
        return {"calls a second": round(served / (end - start), 2), "failures": figures["failures"]}

    for carpool in carpools:
        for size in (1, 2):
            providers = [Bucket(per_s=3, burst=3, seed=seed) for _ in range(size)]
            labels = {"pooled routes": size, "front": carpool.name}
            yield partial(_row, labels, partial(measure, carpool.through(*providers), providers))


def _embeddings(zoo, carpools, size, scale):
    rounds = max(1, round(scale * _EMBEDDING_S / (_BASE_S + size * _INPUT_S)))

    async def measure(fronts):
        loads = (embed_rounds(ask, clients=8, size=size, rounds=rounds) for ask in fronts)
        direct_s, *others_s = await asyncio.gather(*loads)
        return {"direct s": round(direct_s, 1)} | {
            f"{carpool.name} / direct": round(took_s / direct_s, 2)
            for carpool, took_s in zip(carpools, others_s, strict=True)
        }

    for parallel in (8, None):
        make = partial(growing, parallel, base_s=_BASE_S, input_s=_INPUT_S)
        fronts = [zoo.directly(make()), *(carpool.through(make()) for carpool in carpools)]
        labels = {"inputs a request": size, "calls in parallel": parallel or "any"}
        yield partial(_row, labels, partial(measure, fronts))


def _urgent(carpool, scale):
    provider = Slots(slots=4, queues=True, latency_s=(0.16, 0.16))
    ask, size = carpool.through(provider), max(20, round(_BACKLOG * scale))

    async def measure():
        backlog = [asyncio.create_task(ask(question())) for _ in range(size)]
        await asyncio.sleep(5)  # Until all of them have arrived.
        began = time.perf_counter()
        assert await ask(question(), {"x-carpool-priority": "9"})
        took_s, behind = time.perf_counter() - began, sum(not each.done() for each in backlog)
        for task in backlog:
            task.cancel()
        await asyncio.wait(backlog)
        return {"urgent request s": round(took_s, 2), "requests passed": behind}

    return partial(_row, {"backlog": size, "front": carpool.name}, measure)


async def run(kafka, folder, seed, scale=1):
    spans = {"learning_s": LEARNING_S * scale, "length_s": _MEASURED_S * scale}
    async with AsyncExitStack() as stack:
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        zoo = Zoo(await stack.enter_async_context(http))
        carpools = [Carpool(zoo, workers) for workers in (1, 2)]
        # The measurements of one stage run together. The later ones keep the processors busy.
        stages = [
            [*_limits(zoo, carpools, seed, spans, alone=True)],
            [*_limits(zoo, carpools, seed, spans, alone=False), *_pools(carpools, seed, spans)],
            *([each] for size in _SIZES for each in _embeddings(zoo, carpools, size, scale)),
            *([_urgent(carpool, scale)] for carpool in carpools),
        ]
        await stack.enter_async_context(zoo.serving())
        for carpool in carpools:
            await stack.enter_async_context(carpool.cluster(kafka, folder))
        rows = []
        for stage in stages:
            rows += await asyncio.gather(*map(_staggered, stage, range(len(stage))))
    return rows


async def _staggered(measure, number):
    """Or all the first bursts would arrive together, and be timed by the processor."""
    await asyncio.sleep(0.1 * number)
    return await measure()
