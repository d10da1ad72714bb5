"""One worker with many waiters, keys or inputs; and `carpool up` starting and idle."""

import asyncio
import signal
import time

import aiohttp
import psutil

from carpool.workflows.simulator import answer_for, floats_for
from tests.rigs.cluster import CARPOOL, Cluster, chat, eventually, said

from . import rig

_SETTINGS = {"processes": True, "gateways": 0, "kafka_settings": {"partitions": 16}}


async def _ask_all(client, prompts):
    replies = await asyncio.gather(*(client.chat(chat(prompt)) for prompt in prompts))
    assert [said(reply.body) for reply in replies] == [answer_for(prompt) for prompt in prompts]


async def _crowd(cluster, provider, seed, scale):
    calls, peak = int(5000 * scale), {"waiters": 0, "MB": 0}
    await provider.reset(latency_s=20)
    prompts = [rig.text(seed, number, 600) for number in range(calls)] * 20
    asking = asyncio.create_task(_ask_all(await cluster.client(), prompts))
    while not asking.done():
        waiters = sum(report.waiters for report in await cluster.reports())
        now = {"waiters": waiters, "MB": rig.rss_mb(cluster.workers[0].process.pid)}
        peak = {name: max(peak[name], now[name]) for name in peak}
        await asyncio.sleep(0.2)
    await asking
    return peak | {"calls at once": (await provider.stats())["peak_concurrency"]}


async def _growth(cluster, provider, seed, scale):
    client, pid, rows = await cluster.client(), cluster.workers[0].process.pid, []

    async def waiters(name, count):
        await _ask_all(client, [name] * count)

    async def keys(name, count):
        await _ask_all(client, [f"{name} {number}" for number in range(count)])

    async def inputs(name, count):
        texts = [f"{name} {number}" for number in range(count)]
        assert (await client.embed("sim-embed", texts))[-1] == floats_for(texts[-1], 8)

    for work, few, latency_s in ((waiters, 1000, 1), (keys, 3000, 0), (inputs, 2000, 0)):
        await provider.reset(latency_s=latency_s)
        took, used, few = [], [], int(few * scale)
        for number, count in enumerate((few, few, 10 * few)):  # The first only warms up.
            began = time.perf_counter(), rig.cpu_s(pid)
            await work(f"{seed} {work.__name__} {number}", count)
            took.append(time.perf_counter() - began[0])
            await asyncio.sleep(0.5)
            used.append(rig.cpu_s(pid) - began[1])
        ratios = {"time": took[2] / took[1], "worker CPU": used[2] / used[1]}
        grown = {f"times the {name}": round(ratio, 1) for name, ratio in ratios.items()}
        rows.append({"ten times the": work.__name__, "from": few} | grown)
    return rows


async def _up(provider, folder, scale):
    rows = []
    for name in ("new data folder", "warm"):
        port, began = rig.free_port(), time.perf_counter()
        flags = "--upstream", provider.url, "--port", port, "--data-dir", folder / "up"
        async with (
            rig.server(folder / "up.log", port, *CARPOOL, "up", *flags) as up,
            aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
        ):

            async def ready():
                async with session.get("/readyz") as response:
                    return response.ok

            await eventually(ready)
            row = {"carpool up": name, "ready s": round(time.perf_counter() - began, 1)}
            await asyncio.sleep(10 * scale)
            own, *broker = rig.family(up.pid)
            for each in (own, *broker):
                each.cpu_percent()
            await asyncio.sleep(20 * scale)
            for part, processes in (("own", [own]), ("broker", broker)):
                row[f"idle {part} CPU %"] = round(
                    sum(map(psutil.Process.cpu_percent, processes)), 1
                )
                row[f"{part} MB"] = sum(each.memory_info().rss for each in processes) >> 20
            rows.append(row)
            up.send_signal(signal.SIGINT)
            await up.wait()
    return rows


async def run(kafka, folder, seed, scale=1):
    async with rig.simulated(folder) as provider:
        async with Cluster(kafka, provider.url, folder, **_SETTINGS) as cluster:
            rows = [await _crowd(cluster, provider, seed, scale)]
        async with Cluster(kafka, provider.url, folder, **_SETTINGS) as cluster:
            rows += await _growth(cluster, provider, seed, scale)
        return rows + await _up(provider, folder, scale)
