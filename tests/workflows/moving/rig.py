"""Two deployments with the same tenants, and the steps of a move between them."""

import asyncio
import json
import signal

from tests.rigs.cluster import Cluster, eventually
from tests.rigs.webhooks import signed


def target(kafka, provider, tmp_path, partitions, name="new", **values):
    (folder := tmp_path / name).mkdir()
    values |= {"workers": 0, "gateways": 0, "processes": True}
    return Cluster(kafka, provider.url, folder, kafka_settings={"partitions": partitions}, **values)


async def deliver(cluster, number, text=None, id=None):
    body = json.dumps({"text": text or f"Hook {number}", "ticket": number}).encode()
    headers = signed("standard", body, id=id or f"delivery-{number}")
    assert (await cluster.post("/webhooks/desk", body, headers)).status == 202


async def stop_with_calls_running(up, provider, release):
    """They end after the last checkpoint, so their tickets have yet to read their replies."""
    await eventually(lambda: provider.in_flight == 4)
    up.signal(signal.SIGTERM)
    await asyncio.sleep(3)
    release.set()
    assert await up.process.wait() == 0


async def serve(cluster, workers=1):
    await asyncio.gather(*(cluster.add_worker() for _ in range(workers)))
    await cluster.add_gateway()
    await cluster.balanced(workers)
