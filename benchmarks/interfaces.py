"""The rates of the Python client and the commands, against an instant provider."""

import asyncio
import csv
import json
import time

from carpool.workflows.ingest.job import Job
from tests.rigs.cluster import CHAT, Cluster, chat

from . import report, rig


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


async def _command_rows(cluster, provider_url, seed, scale):
    count = int(20_000 * scale)
    lines = (
        {"custom_id": str(n), "method": "POST", "url": CHAT}
        | {"body": chat(rig.text(f"{seed} batch", n, 600))}
        for n in range(count)
    )
    (cluster.folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    texts = [rig.text(f"{seed} map", n, 600) for n in range(count)]
    (cluster.folder / "in.csv").write_text("\n".join(["text", *texts]))
    mapping = "map", "in.csv", "--model", "sim-chat", "--prompt", "{{ text }}", "--out", "out.csv"
    mapping += "--temperature", "0"  # As the batch and the direct calls have.
    ask, rows = ("ask", "Why?", "--model", "sim-chat"), []
    for name, arguments, rounds in (
        ("--help", ["--help"], 9),
        ("ask, through Kafka", ask, 5),
        ("ask, through a gateway", [*ask, "--url", cluster.url], 5),
        (f"batch, {count:,} requests", ["batch", "in.jsonl", "--out", "out.jsonl"], 1),
        (f"map, {count:,} rows", mapping, 1),
    ):
        took = []
        for _ in range(rounds):
            began = time.perf_counter()
            ran = await cluster.cli(*arguments)
            took.append(round(time.perf_counter() - began, 2))
            assert ran.code == 0, ran.err
        rows.append({"command": name, "seconds": report.spread(took)})
    with (cluster.folder / "out.csv").open() as mapped:
        assert sum(bool(row["answer"]) for row in csv.DictReader(mapped)) == count
    assert len((cluster.folder / "out.jsonl").read_text().splitlines()) == count

    async def direct(number):
        async with cluster.http.post(provider_url + CHAT, json=chat(texts[number])) as response:
            assert (await response.json())["choices"]

    seconds = round(count / await _rate(direct, count, at_once=Job.in_flight), 2)
    return [*rows, {"command": f"none: {count:,} direct calls", "seconds": seconds}]


async def run(kafka, folder, seed, scale=1):
    async with (
        rig.simulated(folder, dimensions=1536) as provider,
        Cluster(
            kafka, provider.url, folder, processes=True, kafka_settings={"partitions": 16}
        ) as own,
    ):
        rows = await _client_rows(await own.client(), seed, scale)
        return rows + await _command_rows(own, provider.url, seed, scale)
