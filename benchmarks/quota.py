"""600 distinct prompts at once through two workers, at a provider that allows 20 calls a second."""

import asyncio
import json
import time
from itertools import count, islice

from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, Cluster, chat, said

from . import rig

_PROMPTS = 600
_CALLS_PER_S = 20
_LIMITS = {"rpm set": {"rpm": 60 * _CALLS_PER_S}, "nothing set": {}}


async def _prompts(cluster, seed, size, on_one_worker):
    prompts = (rig.text(seed, number, 100) for number in count())
    if on_one_worker:
        planner, options = Planner(cluster.settings.policy()), wire.write_options({"url": CHAT})
        held = (await cluster.reports())[0].partitions
        prompts = (
            prompt
            for prompt in prompts
            if planner.plan(options, json.dumps(chat(prompt)).encode()).partition in held
        )
    return list(islice(prompts, size))


async def _measure(cluster, provider, prompts):
    async def is_answered(prompt):
        response = await cluster.post(CHAT, chat(prompt))
        return response.status == 200 and said(response.json) == answer_for(prompt)

    await provider.reset()
    began = time.perf_counter()
    answered = sum(await asyncio.gather(*map(is_answered, prompts)))
    took_s, stats = time.perf_counter() - began, await provider.stats()
    # The provider's allowance begins full, with one second's calls.
    allowed = _CALLS_PER_S * (took_s + 1)
    return {
        "failures": len(prompts) - answered,
        "429s %": round(100 * stats["throttled"] / stats["calls"], 1),
        "quota used %": round(100 * stats["ok"] / allowed, 1),
        "seconds": round(took_s, 1),
    }


async def run(kafka, folder, seed, scale=1):
    rows = []
    async with rig.simulated(folder, latency_s=0.2, calls_per_s=_CALLS_PER_S) as provider:
        for limits, route in _LIMITS.items():
            for load in ("spread", "on one worker"):
                options = {"workers": 2, "processes": True, "route": route}
                async with Cluster(kafka, provider.url, folder, **options) as cluster:
                    size = max(1, round(_PROMPTS * scale))
                    prompts = await _prompts(cluster, seed, size, load != "spread")
                    figures = await _measure(cluster, provider, prompts)
                rows.append({"limits": limits, "load": load} | figures)
    return rows
