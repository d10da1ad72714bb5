"""A topic of texts into a topic of vectors, beside Bento; and a long backlog in flat memory.

python -m benchmarks.pipelines [--events N] [--dimensions N]
python -m benchmarks.pipelines --events 0 --backlog 1000000
"""

import argparse
import asyncio
import json
import logging
import random
import signal
import tempfile
import time
from pathlib import Path

import uvloop

from carpool.schemas.dialects.embedding import pack
from carpool.transport.broker import Broker
from carpool.transport.reader import Reader
from carpool.transport.topic_admin import create_topic
from carpool.workflows.simulator import vector_for
from tests.rigs.cluster import Cluster
from tests.rigs.pipelines import EMBEDDING, Piped

from . import report
from .installs import bento
from .rig import cpu_s, free_port, rss_mb, server, simulated, text

_CALLS_PER_S, _PARTITIONS, _WORKERS = 20, 4, 2


async def _filled(cluster, name, texts):
    piped = await Piped(cluster, name, _PARTITIONS).create()
    async with cluster.connection.admin() as admin:
        await create_topic(cluster.connection, admin, piped.sink, _PARTITIONS, {})
    for number, each in enumerate(texts):
        piped.send(f"doc-{number}", {"id": number, "text": each})
        if number % 10_000 == 0:
            await piped.flush()
    await piped.flush()
    return piped


async def _drain(piped, count, provider, pids):
    """The seconds from the first call to the last record, and the memory at each tenth."""
    memory, began = {}, None
    async with Reader(piped.cluster.connection) as reader:
        while (done := sum((await reader.ends(piped.sink, range(_PARTITIONS))).values())) < count:
            if began is None and (await provider.stats())["calls"]:
                began = time.monotonic()
            if began:
                tenth = 10 * done // count
                memory[tenth] = max(memory.get(tenth, 0), rss_mb(*pids))
            await asyncio.sleep(0.1)
    return round(time.monotonic() - (began or time.monotonic()), 1), list(memory.values())


async def _check_some(piped, dimensions):
    async with Reader(piped.cluster.connection) as reader:
        async for run in reader.scan(piped.sink, {0: 0}, {0: 100}):
            for row in (json.loads(each.value) for each in run):
                assert pack(row["embedding"]) == vector_for(row["text"], dimensions)


async def _row(front, piped, count, provider, pids, dimensions):
    seconds, _ = await _drain(piped, count, provider, pids)
    stats, cpu = await provider.stats(), round(cpu_s(*pids), 1)
    await _check_some(piped, dimensions)
    figures = {"seconds": seconds, "CPU s": cpu, "texts billed": stats["inputs"]}
    return {"front": front, "events": count} | figures | {"calls": stats["calls"]}


def _cluster(kafka, provider, folder):
    folder.mkdir()
    options = {"workers": 0, "gateways": 0, "processes": True}
    return Cluster(kafka, provider.url, folder, route={"rpm": 60 * _CALLS_PER_S}, **options)


async def beside_bento(kafka, folder, seed, count, dimensions):
    texts = [text(seed, number // 2, 300) for number in range(count)]
    random.Random(seed).shuffle(texts)
    async with (
        simulated(folder, calls_per_s=_CALLS_PER_S, dimensions=dimensions) as provider,
        _cluster(kafka, provider, folder / "beside") as cluster,
    ):
        piped = await _filled(cluster, "carpool", texts)
        # Bento uses every core, and a worker one.
        workers = await asyncio.gather(*(cluster.add_worker() for _ in range(_WORKERS)))
        await cluster.balanced(_WORKERS)
        piped.configure(**EMBEDDING)
        for worker in workers:
            worker.signal(signal.SIGHUP)
        pids = [worker.process.pid for worker in workers]
        rows = [await _row("Carpool", piped, count, provider, pids, dimensions)]
        await asyncio.gather(*(worker.kill() for worker in workers))
        if program := bento():
            await provider.reset()
            piped, port = await _filled(cluster, "bento", texts), free_port()
            env = {"KAFKA": kafka, "SOURCE": piped.source, "SINK": piped.sink}
            env |= {"PROVIDER": provider.url, "PORT": str(port)}
            command = program, "-c", Path(__file__).with_name("bento") / "pipeline.yaml"
            async with server(folder / "bento.log", port, *command, env=env) as peer:
                rows.append(await _row("Bento", piped, count, provider, [peer.pid], dimensions))
    bars = [f"{len(set(texts)):,} texts billed"]
    bars += [f"half of {each['front']}'s time" for each in rows[1:]]
    return [each | {"bar": ", ".join(bars) if each is rows[0] else ""} for each in rows]


async def backlog(kafka, folder, seed, count):
    async with (
        simulated(folder, calls_per_s=_CALLS_PER_S) as provider,
        _cluster(kafka, provider, folder / "backlog") as cluster,
    ):
        texts = (f"{seed} text {number // 2}" for number in range(count))
        piped = (await _filled(cluster, "backlog", texts)).configure(**EMBEDDING)
        worker = await cluster.add_worker()
        seconds, memory = await _drain(piped, count, provider, [worker.process.pid])
        billed, bar = (await provider.stats())["inputs"], cluster.settings.worker.memory_mb
    figures = {"seconds": seconds, "texts billed": billed}
    figures |= {"MB at each tenth": " ".join(map(str, memory)), "bar": f"flat, under {bar} MB"}
    return [{"backlog": count} | figures]


async def run(kafka, folder, seed, scale, events=50_000, waiting=0, dimensions=1536):
    rows = []
    if events:
        rows += await beside_bento(kafka, folder, seed, round(events * scale), dimensions)
    if waiting:
        rows += await backlog(kafka, folder, seed, round(waiting * scale))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=50_000, help="0 leaves that part out.")
    parser.add_argument("--backlog", type=int, default=0, help="Also drain this many records.")
    parser.add_argument("--dimensions", type=int, default=1536)
    given = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as at, Broker(Path(at, "kafka"), auth=False) as broker:
        sizes = given.events, given.backlog, given.dimensions
        print(report.tables(uvloop.run(run(broker.address, Path(at), 1, 1, *sizes))))
