"""Records a second that `carpool audit` scans, start-up included, and its memory at two sizes."""

import asyncio
import json
import random
import time
from contextlib import suppress

import psutil

from carpool.schemas.events import wire
from carpool.schemas.stored.audit import Attempt, AuditRecord, Outcome
from carpool.transport import topic_setup
from carpool.transport.outbox import Outbox
from carpool.transport.session import Session
from tests.rigs.cluster import CARPOOL, CHAT, Cluster

from . import rig

PARTITIONS = 16
SIZES = 500_000, 2_000_000
COMMANDS = {"totals": ("--summary", "--json"), "table": (), "one id": ("--id", f"{0:024x}")}


def record(number, chance):
    """Half are flights of one or three waiters, and half are cache hits."""
    partition, first = number % PARTITIONS, number // PARTITIONS * 3
    results = (
        ("cached",) if number % 4 > 1 else ("called", "joined", "joined")[: 1 + number % 4 * 2]
    )
    outcomes = [
        Outcome(
            caller="gateway-3f9c2a71d0be",
            id=f"{number * 3 + n:024x}",
            result=result,
            offset=first + n,
            key_name="default",
        )
        for n, result in enumerate(results)
    ]
    made = AuditRecord(
        v=1,
        kind="hits",
        at=time.time(),
        tenant="default",
        requests=outcomes,
        partition=partition,
        flight=f"w-{number}",
    )
    made.fingerprint, made.answer_hash = chance.randbytes(32).hex(), chance.randbytes(32).hex()
    made.url, made.model, made.route, made.http_status = CHAT, "sim-chat", "main", 200
    made.tokens_in, made.tokens_out, made.usd = 150, 40, 0.0001
    if results[0] == "called":
        made.kind, made.action, made.took_s, made.token_estimate = "flight", "cached", 0.8, 160
        made.joined = made.fan_out = len(outcomes)
        call = Attempt(
            id=f"w-a{number}",
            route="main",
            model="sim-chat",
            at=made.at,
            waited_s=0.002,
            took_s=0.8,
            status=200,
            result="answered",
        )
        call.tokens_in, call.tokens_out, call.usd = 150, 40, 0.0001
        made.attempts = [call]
    return made


async def _write(cluster, numbers, chance):
    """Returns how many requests the records hold."""
    requests = 0
    async with Session() as session:
        outbox = await session.open(Outbox(cluster.connection))
        for number in numbers:
            made = record(number, chance)
            requests += len(made.requests)
            key = made.fingerprint.encode()
            outbox.send(cluster.topics.audit, made.partition, key, wire.encode(made))
            if number % 20_000 == 0:
                await outbox.flush()
        await outbox.flush()
    return requests


async def _scan(cluster, flags):
    """The command's output, its time, and its peak memory."""
    began, peak_mb = time.perf_counter(), 0
    process = await asyncio.create_subprocess_exec(
        *CARPOOL, "audit", *flags, env=cluster.env, stdout=asyncio.subprocess.PIPE
    )
    ended = asyncio.create_task(process.communicate())
    while not ended.done():
        with suppress(psutil.NoSuchProcess):
            peak_mb = max(peak_mb, rig.rss_mb(process.pid))
        await asyncio.wait([ended], timeout=0.1)
    assert process.returncode == 0
    return ended.result()[0], time.perf_counter() - began, peak_mb


async def run(kafka, folder, seed, scale=1):
    rows, written, requests, chance = [], 0, 0, random.Random(seed)
    parts = {"workers": 0, "gateways": 0, "kafka_settings": {"partitions": PARTITIONS}}
    async with Cluster(kafka, "http://127.0.0.1", folder, routes={}, **parts) as cluster:
        await topic_setup.prepare(cluster.settings, cluster.connection)
        for size in (max(1, int(size * scale)) for size in SIZES):
            requests += await _write(cluster, range(written, size), chance)
            written = size
            for name, flags in COMMANDS.items():
                out, took_s, peak_mb = await _scan(cluster, flags)
                if name == "totals":
                    assert json.loads(out)["requests"] == requests
                figures = {"records/s": round(size / took_s), "peak MB": peak_mb}
                rows.append({"command": name, "records": size, "requests": requests} | figures)
    return rows
