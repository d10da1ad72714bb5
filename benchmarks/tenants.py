"""`carpool up` with more and more tenants, each time on a new data folder with its own broker."""

import asyncio
import time

import aiohttp
import tomli_w

from tests.rigs.cluster import CARPOOL, CHAT, chat

from . import rig

_COUNTS = (40, 400, 1000)
_READY_BAR_S = 30
_IDLE_S, _REQUESTS = 10, 1000


def _settings(folder, provider, count):
    tenants = {}
    for number in range(count):
        (key := folder / f"{number}.key").write_text(f"key-{number}")
        tenants[f"t{number}"] = {"api_key_file": str(key), "rpm": 600_000, "budget_usd": 100}
    routes = {"main": {"base_url": f"{provider.url}/v1"}}
    values = {"routes": routes, "tenants": tenants, "prices": {"*": {"input": 1}}}
    (config := folder / "carpool.toml").write_text(tomli_w.dumps(values))
    return config


async def _until_ready(session, url):
    while True:
        async with session.get(f"{url}/readyz") as response:
            if response.ok:
                return
        await asyncio.sleep(0.1)


async def _ask(session, url, tenants):
    """A new question as each of these tenants, eight at a time."""
    pending = iter(enumerate(tenants))

    async def caller():
        for number, tenant in pending:
            body, key = chat(f"{time.time()} {number}"), {"api-key": f"key-{tenant}"}
            async with session.post(url + CHAT, json=body, headers=key) as response:
                assert response.status == 200, await response.text()

    await asyncio.gather(*(caller() for _ in range(8)))


async def _measure(folder, provider, count, scale):
    folder.mkdir()
    port, config = rig.free_port(), _settings(folder, provider, count)
    command = *CARPOOL, "up", "--port", port, "--config", config, "--data-dir", folder / "data"
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    async with rig.server(folder / "up.log", port, *command) as up, aiohttp.ClientSession() as http:
        await _until_ready(http, url)
        ready_s, start_cpu_s = time.perf_counter() - began, rig.cpu_s(up.pid)
        await _ask(http, url, range(count))
        before = rig.cpu_s(up.pid)
        await asyncio.sleep(idle_s := _IDLE_S * scale)
        idle_cores, requests = (rig.cpu_s(up.pid) - before) / idle_s, int(_REQUESTS * scale)
        before = rig.cpu_s(up.pid)
        await _ask(http, url, [number % count for number in range(requests)])
        row = {
            "tenants": count,
            "ready s": round(ready_s, 1),
            "bar s": _READY_BAR_S,
            "start CPU s": round(start_cpu_s, 1),
            "idle CPU %": round(100 * idle_cores, 1),
            "CPU ms a request": round(1000 * (rig.cpu_s(up.pid) - before) / requests, 2),
            "MB": rig.rss_mb(up.pid),
            "partitions": sum(1 for _ in (folder / "data/kafka/topics").glob("carpool.*")),
        }
        return row


async def run(kafka, folder, seed, scale):
    counts = [max(1, int(count * scale)) for count in _COUNTS]
    async with rig.simulated(folder) as provider:
        rows = [
            await _measure(folder / f"{n}", provider, each, scale) for n, each in enumerate(counts)
        ]
    costs = ("start CPU s", "idle CPU %", "CPU ms a request", "MB")
    for row in rows:
        growth = max(row[name] / max(rows[0][name], 0.1) for name in costs)
        row |= {"worst growth": round(growth, 1), "bar": round(row["tenants"] / counts[0], 1)}
    return rows
