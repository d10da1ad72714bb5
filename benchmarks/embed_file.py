"""`carpool embed` on a large file, against a provider that answers at once."""

import asyncio
import json
import time
from contextlib import suppress

import psutil
import pyarrow.parquet

from benchmarks.rig import simulated, text
from carpool.transport.reader import Reader
from carpool.workflows.simulator import vector_for
from tests.rigs.cluster import CARPOOL, Cluster

ROWS = 200_000
DIMENSIONS = 1536
TEXT_BYTES = 400


def _text(seed, number, changed):
    return text(f"{seed}-changed" if changed and not number % 100 else seed, number, TEXT_BYTES)


def _write(path, seed, rows, changed):
    with path.open("w") as file:
        for number in range(rows):
            print(json.dumps({"id": number, "text": _text(seed, number, changed)}), file=file)


def _check(path, seed, rows, changed):
    number = 0
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
        vectors = batch["embedding"].flatten().to_numpy().reshape(-1, DIMENSIONS)
        for row_id, vector in zip(batch["id"].to_pylist(), vectors, strict=True):
            assert row_id == number
            assert vector.tobytes() == vector_for(_text(seed, number, changed), DIMENSIONS)
            number += 1
    assert number == rows


async def _peaks(command, processes, folder):
    """The most memory that each process holds, and the largest work folder, in MiB."""
    peaks = [0] * (len(processes) + 1)
    while command.returncode is None:
        with suppress(psutil.Error, OSError):
            sizes = [each.memory_info().rss for each in processes]
            sizes.append(sum(path.stat().st_size for path in folder.glob("*.work/*")))
            peaks = list(map(max, peaks, sizes))
        await asyncio.sleep(0.1)
    return [round(peak / 2**20) for peak in peaks]


async def _topics_mb(cluster):
    """What the topics hold, counted from their records since the broker may be anywhere."""
    topics, size = cluster.topics, 0
    names = topics.requests, topics.results, topics.kept, topics.audit, topics.replies("default")
    async with Reader(cluster.connection) as reader:
        for topic in names:
            numbers = await reader.partitions(topic)
            starts = await reader.beginnings(topic, numbers)
            ends = await reader.ends(topic, numbers)
            async for run in reader.scan(topic, starts, ends, join=False):
                size += sum(len(each.key or b"") + len(each.value or b"") for each in run)
    return round(size / 2**20)


async def _embed(cluster, provider, case, seed, rows, changed=False):
    folder = cluster.folder
    source, out = folder / "texts.jsonl", folder / "vectors.parquet"
    await asyncio.to_thread(_write, source, seed, rows, changed)
    await provider.reset()
    began = time.perf_counter()
    command = await asyncio.create_subprocess_exec(
        *(*CARPOOL, "embed", source, "--model", "sim-embed", "--out", out, "--json"),
        env=cluster.env,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    processes = [psutil.Process(each.pid) for each in (command, cluster.workers[0].process)]
    peaks = asyncio.create_task(_peaks(command, processes, folder))
    _, errors = await command.communicate()
    took_s = time.perf_counter() - began
    assert command.returncode == 0, errors.decode()
    command_mb, worker_mb, work_mb = await peaks
    stats = await provider.stats()
    await asyncio.to_thread(_check, out, seed, rows, changed)
    figures = {
        "case": case,
        "rows": rows,
        "rows_per_s": round(rows / took_s),
        "billed_percent": round(100 * stats["inputs"] / rows, 2),
        "calls": stats["calls"],
        "command_peak_mb": command_mb,
        "worker_peak_mb": worker_mb,
        "out_mb": round(out.stat().st_size / 2**20),
        "work_folder_mb": work_mb,
        "store_mb": round(sum(path.stat().st_size for path in folder.glob("index/*")) / 2**20),
        "topics_mb": await _topics_mb(cluster),
    }
    out.unlink()
    return figures


async def run(kafka, folder, seed, scale=1):
    """Rates count the whole command, from its start to a finished file."""
    rows, figures = 100 * max(10, round(ROWS * scale / 100)), []
    cases = [
        ("a tenth", rows // 10, {}),
        ("defaults", rows, {}),
        ("embedding_ttl_s", rows, {"embedding_ttl_s": 86_400}),
    ]
    async with simulated(folder, dimensions=DIMENSIONS) as provider:
        for number, (case, count, route) in enumerate(cases):
            (own := folder / f"embed-{number}").mkdir()
            options = {"gateways": 0, "processes": True, "kafka_settings": {"partitions": 16}}
            async with Cluster(kafka, provider.url, own, route=route, **options) as cluster:
                figures.append(await _embed(cluster, provider, case, seed, count))
                if route:
                    await cluster.workers.pop().stop()
                    await cluster.add_worker()
                    await cluster.balanced(1)
                    case = "restarted, 1% changed"
                    figures.append(await _embed(cluster, provider, case, seed, count, True))
    return figures
