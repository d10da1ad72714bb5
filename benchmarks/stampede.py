"""200 identical requests at once, at a provider that takes 500 ms."""

import asyncio
import json
import statistics
import time

import aiohttp

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, said

from . import peers, rig

_CALLERS = 200
_ROUNDS = 5


async def _burst(front, urls, prompt, spellings):
    """The 99th percentile of the callers' waits, each on a new connection."""
    headers = {"Authorization": "Bearer none", "Content-Type": "application/json"} | front.headers
    bodies = [json.dumps(chat(prompt), indent=number or None) for number in range(spellings)]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:

        async def ask(number):
            began = time.perf_counter()
            url, body = urls[number % len(urls)] + CHAT, bodies[number % spellings]
            async with session.post(url, data=body) as response:
                assert said(await response.json()) == answer_for(prompt)
            return (time.perf_counter() - began) * 1000

        return rig.percentile(await asyncio.gather(*map(ask, range(_CALLERS))), 0.99)


async def run(kafka, folder, seed, scale=1, names=peers.FRONTS):
    rows = []
    async with rig.simulated(folder, latency_s=0.5) as provider:
        for name in names:
            async with peers.front(name, kafka, provider.url, folder, replicas=2) as front:
                for workload, spellings in (("two replicas", 1), ("and 24 JSON spellings", 24)):
                    waits, calls = [], []
                    for number in range(1 + _ROUNDS):
                        await provider.reset()
                        prompt = rig.text(f"{seed} {workload}", number, 500)
                        waits.append(await _burst(front, front.urls, prompt, spellings))
                        calls.append((await provider.stats())["calls"])
                    # The first round only warms up.
                    figures = {
                        "calls": max(calls[1:]),
                        "p99 ms": round(statistics.median(waits[1:])),
                    }
                    rows.append({"workload": workload, "front": name} | figures)
    return sorted(rows, key=lambda row: row["workload"], reverse=True)
