"""HTTP requests a second and added latency, with wrk against an instant provider."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import product

from . import peers, report, rig
from .wrk import Load, wrk

_ROUNDS = 3
LOADS = [
    Load("unique", 0),
    Load("90% duplicates", 0.9),
    Load("90% duplicates, Zipf, 200 B", 0.9, 200, "zipf"),
    Load("one hot key", 1),
    Load("unique, 20 KB", 0, 20_000),
    Load("90% duplicates, 200 KB", 0.9, 200_000),
    Load("unique, one connection", 0, connections=1),
]


async def _round(front, load, name, seconds):
    before = rig.cpu_s(*front.pids), rig.cpu_s(*front.broker)
    result = await wrk(front, load, name, seconds)
    await asyncio.sleep(0.5)  # What was in flight ends, and is charged to this round.
    count = max(1, result["count"])
    broker_ms = (rig.cpu_s(*front.broker) - before[1]) / count * 1000
    return {
        "per s": round((result["count"] - result["errors"]) / result["seconds"]),
        "errors": result["errors"],
        "p50 ms": round(result["p50"], 2),
        "p99 ms": round(result["p99"], 1),
        "CPU ms each": round((rig.cpu_s(*front.pids) - before[0]) / count * 1000, 3),
        "broker CPU ms each": round(broker_ms, 3) if front.broker else None,
        "MB": rig.rss_mb(*front.pids),
        "broker MB": rig.rss_mb(*front.broker) or None,
    }


async def run(kafka, folder, seed, scale=1, *, fronts=peers.FRONTS, loads=LOADS):
    """The fronts take turns within each round, since the machine's speed drifts."""
    rounds, seconds = defaultdict(list), max(1, round(4 * scale))
    async with rig.simulated(folder) as provider, AsyncExitStack() as stack:
        started = {}
        for name in fronts:
            started[name] = await stack.enter_async_context(peers.front(name, provider.url, folder))
            # Node and Java compile what is hot only after a while.
            await wrk(started[name], loads[0], f"{seed}-warm", 4 * seconds)
        for index, load in enumerate(loads):
            for number, (name, front) in product(range(_ROUNDS), started.items()):
                figures = await _round(front, load, f"{seed}{index}{number}", seconds)
                rounds[load.name, name].append(figures)
    return [
        {"workload": workload, "front": name} | report.over_rounds(figures)
        for (workload, name), figures in rounds.items()
    ]
