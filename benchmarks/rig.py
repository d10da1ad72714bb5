"""What the benchmarks have in common: processes, their costs, and seeded prompts."""

import asyncio
import json
import os
import random
import signal
import socket
import statistics
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil

from tests.rigs.cluster import chat, eventually

_WORDS = ("route", "queue", "batch", "ticket", "answer", "vector", "stream", "window", "partition")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_s(*pids):
    return sum(sum(each.cpu_times()[:2]) for pid in pids for each in family(pid))


def rss_mb(*pids):
    return round(sum(each.memory_info().rss for pid in pids for each in family(pid)) / 2**20)


def listener_of(address):
    """The process that listens on a local address, such as the broker's."""
    port = int(address.rpartition(":")[2])
    sockets = psutil.net_connections("tcp")
    return next(each.pid for each in sockets if each.status == "LISTEN" and each.laddr.port == port)


def port_of(pid):
    """The port that a process listens on, if it does yet."""
    sockets = psutil.Process(pid).net_connections("tcp")
    return next((each.laddr.port for each in sockets if each.status == "LISTEN"), None)


def percentile(values, share):
    return statistics.quantiles(values, n=100, method="inclusive")[round(share * 100) - 1]


def text(seed, number, size):
    """About `size` bytes that no other seed and number give."""
    words = random.Random(f"{seed} {number}").choices(_WORDS, k=max(1, size // 7))
    return f"{seed}-{number} {' '.join(words)}"


def body(seed, number, size=600):
    return json.dumps(chat(text(seed, number, size - 90))).encode()


@asynccontextmanager
async def server(log, port, *command, env=None, cwd=None):
    """Run a program until the block ends. Enter once it listens, on any port if that is None."""
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            env=os.environ | (env or {}),
            cwd=cwd,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def listening():
        assert process.returncode is None, log.read_text()[-3000:]
        if port is None:
            return port_of(process.pid)
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        await eventually(listening, 180)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


class Provider:
    """The simulator, in a process of its own."""

    def __init__(self, url, session):
        self.url, self._session = url, session

    async def reset(self, **settings):
        await self._ask("POST", "/_set", settings)
        await self._ask("POST", "/_reset")

    async def stats(self):
        return await self._ask("GET", "/_stats")

    async def _ask(self, method, path, settings=None):
        async with self._session.request(method, self.url + path, json=settings) as response:
            response.raise_for_status()
            return await response.json()


@asynccontextmanager
async def simulated(folder, **settings):
    port = free_port()
    command = sys.executable, "-m", "carpool.cli.simulator", "--port", port
    async with server(folder / "provider.log", port, *command), aiohttp.ClientSession() as session:
        provider = Provider(f"http://127.0.0.1:{port}", session)
        await provider.reset(record=False, **settings)
        yield provider
