"""Deliveries acknowledged by one gateway while the provider is down, and processed after it."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

from carpool.transport.reader import Reader
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import Cluster, chat, said
from tests.rigs.webhooks import ENVIRONMENT, burst, hook, prebuilt

from .rig import cpu_s, free_port, percentile, server, text

DELIVERIES = 30_000
CONNECTIONS = 64
_HOOK = hook(
    scheme="github",
    filter="payload.action in ['opened', 'edited']",
    body=chat("{{ payload.issue.body }}"),
    entity="{{ payload.issue.id }}",
    version="{{ payload.issue.updated_at }}",
)


async def run(kafka: str, folder: Path, seed: int, scale: float = 1) -> list[dict]:
    os.environ.update(ENVIRONMENT)
    count = max(100, int(DELIVERIES * scale))
    # Chatty entities, and then the worst case, in which nothing can be merged.
    return [await _outage(kafka, folder, seed, count, each) for each in (count // 30, count)]


def _event(seed, number, entities):
    """About 1 KB."""
    issue = {
        "id": number % entities,
        "title": text(seed, -number, 40),
        "body": text(seed, number, 600),
        "updated_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_800_000_000 + number)),
        "labels": [{"id": n, "name": f"label {n}", "color": "d73a4a"} for n in range(3)],
    }
    return {"action": "edited", "issue": issue, "repository": {"id": 1, "full_name": "acme/shop"}}


async def _outage(kafka, folder, seed, count, entities):
    events = [_event(seed, number, entities) for number in range(count)]
    requests = [prebuilt("w", "github", str(n), event) for n, event in enumerate(events)]
    latest = {str(each["issue"]["id"]): answer_for(each["issue"]["body"]) for each in events}
    port, folder = free_port(), folder / f"webhooks-{entities}"
    folder.mkdir(parents=True, exist_ok=True)
    options = {"processes": True, "webhooks": {"w": _HOOK}}
    async with Cluster(kafka, f"http://127.0.0.1:{port}", folder, **options) as cluster:
        pids = cluster.gateways[0].process.pid, cluster.workers[0].process.pid
        before, began = [cpu_s(pid) for pid in pids], time.perf_counter()
        acks = await burst([cluster.url], requests, CONNECTIONS)
        took_s = time.perf_counter() - began
        gateway_s, worker_s = (cpu_s(pid) - used for pid, used in zip(pids, before, strict=True))
        assert [each.status for each in acks.values()] == [202] * count

        provider = sys.executable, "-m", "carpool.cli.simulator", "--port", port
        async with server(folder / "provider.log", port, *provider):
            began = time.perf_counter()
            results = await _until_answered(cluster, dict(latest))
            drained_s = time.perf_counter() - began
        assert await cluster.records(cluster.topics.dead_letters) == []

    waits_ms = [1000 * each.took_s for each in acks.values()]
    return {
        "deliveries": count,
        "entities": entities,
        "acknowledged/s": round(count / took_s),
        "p50 ms": round(percentile(waits_ms, 0.5), 1),
        "p99 ms": round(percentile(waits_ms, 0.99), 1),
        "gateway CPU µs each": round(1e6 * gateway_s / count),
        "worker CPU µs each": round(1e6 * worker_s / count),
        "results": results,
        "all processed after s": round(drained_s, 1),
    }


async def _until_answered(cluster, awaited):
    """Read results until each entity has the answer to its latest event. Returns how many."""
    topic, results = cluster.topics.replies("default"), 0
    async with asyncio.timeout(600), Reader(cluster.connection, following=True) as reader:
        starts = {(topic, number): 0 for number in await reader.partitions(topic)}
        async for _, records in reader.follow(starts):
            for reply in (json.loads(record.value) for record in records):
                assert reply["status"] == "ok", reply
                results += 1
                if awaited.get(entity := reply["source"]["entity"]) == said(reply["body"]):
                    del awaited[entity]
            if not awaited:
                return results
