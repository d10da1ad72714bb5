"""The Python client, the commands and each kind of endpoint, against an instant provider."""

import asyncio
import json
import os
import statistics
import time
from collections import defaultdict
from unittest import mock

import aiohttp

from tests.rigs.cluster import Cluster, chat

from . import report, rig

_KEYS = {"BENCH_KEY_A": "key-of-tenant-a", "BENCH_KEY_B": "key-of-tenant-b"}


async def _rate(work, count, at_once):
    numbers = iter(range(count))

    async def loop():
        for number in numbers:
            await work(number)

    began = time.perf_counter()
    await asyncio.gather(*(loop() for _ in range(at_once)))
    return count / (time.perf_counter() - began)


async def _client_rows(client, seed, scale):
    rows = []
    for name, count, distinct, size, at_once in (
        ("unique, one at a time", 1000, 1000, 600, 1),
        ("unique", 20_000, 20_000, 600, 500),
        ("90% duplicates", 50_000, 5000, 600, 500),
        ("unique, 200 KB", 1000, 1000, 200_000, 64),
    ):
        count, distinct = int(count * scale), int(distinct * scale)
        bodies = [chat(rig.text(f"{seed} {name}", number, size)) for number in range(distinct)]
        rate = await _rate(lambda n, own=bodies: client.chat(own[n % len(own)]), count, at_once)
        rows.append({"client": f"chat: {name}", "at once": at_once, "per s": round(rate)})
    for size in (1, 16, 2048):
        count, at_once = max(1, int(20_480 * scale) // size), max(2, 256 // size)
        texts = [rig.text(f"{seed} {size}", number, 600) for number in range(count * size)]

        def embed(number, texts=texts, size=size):
            return client.embed("sim-embed", texts[number * size :][:size])

        rate = round(await _rate(embed, count, at_once) * size)
        rows.append(
            {"client": f"embed: inputs, {size} a request", "at once": at_once, "per s": rate}
        )
    return rows


async def _command_rows(cluster, seed, scale):
    count = int(20_000 * scale)
    lines = (
        {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions"}
        | {"body": chat(rig.text(f"{seed} batch", n, 600))}
        for n in range(count)
    )
    (cluster.folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    ask, rows = ("ask", "Why?", "--model", "sim-chat"), []
    for name, arguments, rounds in (
        ("--help", ["--help"], 9),
        ("ask, through Kafka", ask, 5),
        ("ask, through a gateway", [*ask, "--url", cluster.url], 5),
        (f"batch, {count:,} requests", ["batch", "in.jsonl", "--out", "out.jsonl"], 1),
    ):
        took = []
        for _ in range(rounds):
            began = time.perf_counter()
            ran = await cluster.cli(*arguments)
            took.append(round(time.perf_counter() - began, 2))
            assert ran.code == 0, ran.err
        rows.append({"command": name, "seconds": report.spread(took)})
    return rows


def _endpoint_cases(unique):
    """Each case's name, path, and the arguments of its request."""
    messages = chat(unique, model="claude-sonnet-5", max_tokens=100)
    version = {"anthropic-version": "2023-06-01"}
    ranking = {"model": "sim-rerank", "query": unique, "documents": [unique] * 20}
    sound = aiohttp.FormData({"model": "sim-whisper"})
    sound.add_field("file", unique.encode() * 500, filename="sound.wav")
    return [
        ("Anthropic message", "/v1/messages", {"json": messages, "headers": version}),
        (
            "Anthropic stream",
            "/v1/messages",
            {"json": messages | {"stream": True}, "headers": version},
        ),
        ("rerank, 20 documents", "/v1/rerank", {"json": ranking}),
        (
            "response, its ids kept",
            "/v1/responses",
            {"json": {"model": "sim-chat", "input": unique}},
        ),
        ("speech, 185 KB back", "/v1/audio/speech", {"json": {"model": "sim", "input": unique}}),
        ("transcription of 300 KB", "/v1/audio/transcriptions", {"data": sound}),
        ("read, its id checked", "/v1/conversations/{id}", {}),
    ]


async def _endpoint_rows(cluster, provider_url, seed, scale):
    """One unique request at a time, on an account that two tenants share."""
    key = {"authorization": f"Bearer {_KEYS['BENCH_KEY_A']}"}
    id = (await cluster.post("/v1/conversations", {}, key)).json["id"]
    took = defaultdict(list)
    for number in range(max(3, int(300 * scale))):
        for way, url in (("direct", provider_url), ("Carpool", cluster.url)):
            for name, path, request in _endpoint_cases(rig.text(f"{seed} endpoints", number, 600)):
                send = cluster.http.post if request else cluster.http.get
                request["headers"] = key | request.get("headers", {})
                began = time.perf_counter()
                async with send(url + path.format(id=id), **request) as response:
                    body = await response.read()
                took[name, way].append(1000 * (time.perf_counter() - began))
                assert response.status == 200, body
    return [
        {"call": name}
        | {
            f"{way} ms": round(statistics.median(took[name, way]), 2)
            for way in ("direct", "Carpool")
        }
        for name, _, _ in _endpoint_cases("")
    ]


async def run(kafka, folder, seed, scale=1):
    async with (
        rig.simulated(folder, dimensions=1536) as provider,
        Cluster(
            kafka, provider.url, folder, processes=True, kafka_settings={"partitions": 16}
        ) as own,
    ):
        rows = await _client_rows(await own.client(), seed, scale)
        rows += await _command_rows(own, seed, scale)
    (folder := folder / "endpoints").mkdir()
    with mock.patch.dict(os.environ, _KEYS):
        async with rig.simulated(folder) as provider:
            routes = {
                "main": {"base_url": f"{provider.url}/v1"},
                "claude": {"kind": "anthropic", "base_url": provider.url},
            }
            tenants = {name.lower(): {"api_key_env": name} for name in _KEYS}
            async with Cluster(
                kafka, provider.url, folder, processes=True, routes=routes, tenants=tenants
            ) as shared:
                return rows + await _endpoint_rows(shared, provider.url, seed, scale)
