"""HTTP requests a second and added latency, with wrk against an instant provider."""

import asyncio
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from tests.rigs.cluster import CHAT

from . import peers, rig

_ROUNDS = 3


class Load(NamedTuple):
    name: str
    duplicates: float
    size: int = 600
    keys: str = "uniform"
    connections: int = 64


LOADS = [
    Load("unique", 0),
    Load("90% duplicates", 0.9),
    Load("90% duplicates, Zipf, 200 B", 0.9, 200, "zipf"),
    Load("one hot key", 1),
    Load("unique, 20 KB", 0, 20_000),
    Load("90% duplicates, 200 KB", 0.9, 200_000),
    Load("unique, one connection", 0, connections=1),
]


async def wrk(front, load, name, seconds):
    headers = {"Authorization": "Bearer none"} | front.headers
    process = await asyncio.create_subprocess_exec(
        *(peers.program("wrk"), "-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout=30s"),
        *(f"--header={header}: {value}" for header, value in headers.items()),
        *("-s", Path(__file__).with_name("load.lua"), front.urls[0] + CHAT, "--", name),
        *(str(load.duplicates), str(load.size - 100), load.keys),
        stdout=asyncio.subprocess.PIPE,
    )
    return json.loads((await process.communicate())[0].splitlines()[-1])


async def _round(front, broker, load, name, seconds):
    before = rig.cpu_s(*front.pids), rig.cpu_s(broker)
    result = await wrk(front, load, name, seconds)
    await asyncio.sleep(0.5)  # What was in flight ends, and is charged to this round.
    count = max(1, result["count"])
    return {
        "per s": round((result["count"] - result["errors"]) / result["seconds"]),
        "errors": result["errors"],
        "p50 ms": round(result["p50"], 2),
        "p99 ms": round(result["p99"], 1),
        "CPU ms each": round((rig.cpu_s(*front.pids) - before[0]) / count * 1000, 3),
        "broker CPU ms each": round((rig.cpu_s(broker) - before[1]) / count * 1000, 3),
        "MB": rig.rss_mb(*front.pids),
        "broker MB": rig.rss_mb(broker),
    }


async def run(kafka, folder, seed, scale=1, names=peers.FRONTS, loads=LOADS):
    rows, broker, seconds = [], rig.listener_of(kafka), max(1, round(4 * scale))
    async with rig.simulated(folder) as provider:
        for name in names:
            async with peers.front(name, kafka, provider.url, folder) as front:
                # Node and Java compile what is hot only after a while.
                await wrk(front, loads[0], f"{seed}-warm", 4 * seconds)
                for index, load in enumerate(loads):
                    rounds = [
                        await _round(front, broker, load, f"{seed}{index}{number}", seconds)
                        for number in range(_ROUNDS)
                    ]
                    row = {each: statistics.median(r[each] for r in rounds) for each in rounds[0]}
                    row["errors"] = sum(each["errors"] for each in rounds)
                    if name != "Carpool":
                        row["broker CPU ms each"] = row["broker MB"] = None
                    rows.append({"workload": load.name, "front": name} | row)
    order = [load.name for load in loads]
    return sorted(rows, key=lambda row: order.index(row["workload"]))
