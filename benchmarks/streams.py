"""Identical streams on two gateways, cache off: calls, and the wait for the first chunk."""

import asyncio
import json
import statistics
import time
from pathlib import Path

from benchmarks.report import over_rounds
from benchmarks.rig import percentile, simulated, text
from tests.rigs.cluster import CHAT, Cluster, chat

_ROUNDS = 5
_LATENCY_S = 0.3
_CHUNK_INTERVAL_S = 0.3


async def run(kafka: str, folder: Path, seed: int, scale: float = 1) -> list[dict]:
    count = max(8, round(200 * scale))
    late = count // 4
    async with (
        simulated(folder, latency_s=_LATENCY_S, chunk_interval_s=_CHUNK_INTERVAL_S) as provider,
        Cluster(
            kafka, provider.url, folder, gateways=2, processes=True, sharing={"cache_ttl_s": 0}
        ) as cluster,
    ):

        async def read(url, body, delay_s=0):
            """Milliseconds to the first chunk, and the whole stream."""
            await asyncio.sleep(delay_s)
            began = time.perf_counter()
            async with cluster.http.post(url + CHAT, data=body) as response:
                response.raise_for_status()
                first = await response.content.readany()
                return (time.perf_counter() - began) * 1000, first + await response.content.read()

        async def measure(name, urls, early, late=0):
            rounds = []
            delays = [0] * early + [_LATENCY_S + 1.5 * _CHUNK_INTERVAL_S] * late
            for number in range(1 + _ROUNDS):
                body = json.dumps(chat(text(seed, f"{name} {number}", 200), stream=True))
                await provider.reset()
                reads = (read(urls[n % len(urls)], body, each) for n, each in enumerate(delays))
                times, streams = zip(*await asyncio.gather(*reads), strict=True)
                assert all(stream.endswith(b"data: [DONE]\n\n") for stream in streams)
                waits, late_waits = times[:early], times[early:]
                rounds.append(
                    {
                        "calls": (await provider.stats())["calls"],
                        "distinct contents": len(set(streams)),
                        "first chunk p50 ms": round(statistics.median(waits), 1),
                        "first chunk p99 ms": round(percentile(waits, 0.99), 1)
                        if early > 1
                        else None,
                        "late joiners p50 ms": round(statistics.median(late_waits), 1)
                        if late
                        else None,
                    }
                )
            # The first round opens the connections.
            return {"way": name, "streams": early + late} | over_rounds(rounds[1:])

        gateways = [gateway.url for gateway in cluster.gateways]
        return [
            await measure("direct", [provider.url], 1),
            await measure("Carpool, alone", gateways, 1),
            await measure("Carpool, shared", gateways, count - late, late),
        ]
