"""64 SDK clients embed 2,000 texts, each sent by two of them, at 20 calls/s and 200 ms a call."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress

import openai

from carpool.workflows.simulator import floats_for

from . import peers, rig

_CLIENTS = 64
_CALLS_PER_S = 20
_DIMENSIONS = 1536


def shares(seed, count):
    """Each client's texts, in an order of its own."""
    chance, own = random.Random(seed), [[] for _ in range(_CLIENTS)]
    for number in range(count):
        text = rig.text(seed, number, chance.randint(200, 1500))
        first = number % _CLIENTS
        for client in (first, (first + chance.randrange(1, _CLIENTS)) % _CLIENTS):
            own[client].append(text)
    for texts in own:
        chance.shuffle(texts)
    return own


async def _ingest(client, model, texts, size, got):
    """Send one request after another. Returns how often the SDK gave up and was asked again."""
    failures = 0
    for at in range(0, len(texts), size):
        batch = texts[at : at + size]
        while True:
            with suppress(openai.APIError):
                answer = await client.embeddings.create(model=model, input=batch)
                got += zip(batch, (row.embedding for row in answer.data), strict=True)
                break
            failures += 1
    return failures


async def _measure(front, own, size):
    got = []
    async with AsyncExitStack() as stack:
        options = {"base_url": f"{front.urls[0]}/v1", "api_key": "none"}
        clients = [
            await stack.enter_async_context(
                openai.AsyncOpenAI(**options, default_headers=front.headers)
            )
            for _ in own
        ]
        began = time.perf_counter()
        failures = await asyncio.gather(
            *(
                _ingest(client, front.embed_model, texts, size, got)
                for client, texts in zip(clients, own, strict=True)
            )
        )
        seconds = time.perf_counter() - began
    wrong = sum(vector != floats_for(text, _DIMENSIONS) for text, vector in got)
    return {"seconds": round(seconds, 1), "SDK failures": sum(failures), "wrong": wrong}


async def run(kafka, folder, seed, scale=1, *, fronts=peers.FRONTS):
    rows, quota = [], {"latency_s": 0.2, "calls_per_s": _CALLS_PER_S, "dimensions": _DIMENSIONS}
    async with rig.simulated(folder, **quota) as provider:
        for name in fronts:
            async with peers.front(name, provider.url, folder, rpm=60 * _CALLS_PER_S) as front:
                await _measure(front, [["warm-up"]], 1)
                for size in (1, 16):
                    await provider.reset()
                    figures = await _measure(
                        front, shares(f"{seed}-{size}", int(2000 * scale)), size
                    )
                    stats = await provider.stats()
                    workload = "1 text a request" if size == 1 else f"{size} texts a request"
                    counted = {"texts billed": stats["inputs"], "429s": stats["throttled"]}
                    rows.append({"workload": workload, "front": name} | figures | counted)
    return sorted(rows, key=lambda row: row["workload"])
