"""200 identical requests at once, at a provider that takes 500 ms."""

import asyncio
import json
import time

import aiohttp

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, said

from . import peers, report, rig

_CALLERS = 200
_ROUNDS = 5


async def _burst(front, urls, prompt, spellings):
    """The 99th percentile of the callers' waits, each on a new connection."""
    asked = chat(prompt, model=front.chat_model)
    bodies = [json.dumps(asked, indent=number or None) for number in range(spellings)]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=front.all_headers) as session:

        async def ask(number):
            began = time.perf_counter()
            url, body = urls[number % len(urls)] + CHAT, bodies[number % spellings]
            async with session.post(url, data=body) as response:
                assert said(await response.json()) == answer_for(prompt)
            return (time.perf_counter() - began) * 1000

        return rig.percentile(await asyncio.gather(*map(ask, range(_CALLERS))), 0.99)


async def run(kafka, folder, seed, scale=1, *, fronts=peers.FRONTS):
    rows = []
    async with rig.simulated(folder, latency_s=0.5) as provider:
        for name in fronts:
            async with peers.front(name, provider.url, folder, replicas=2) as front:
                for workload, spellings in (("two replicas", 1), ("and 24 JSON spellings", 24)):
                    rounds = []
                    for number in range(1 + _ROUNDS):
                        await provider.reset()
                        prompt = rig.text(f"{seed} {workload}", number, 500)
                        p99_ms = await _burst(front, front.urls, prompt, spellings)
                        calls = (await provider.stats())["calls"]
                        rounds.append({"calls": calls, "p99 ms": round(p99_ms)})
                    figures = report.over_rounds(rounds[1:])  # The first only warms up.
                    rows.append({"workload": workload, "front": name} | figures)
    return sorted(rows, key=lambda row: row["workload"], reverse=True)
