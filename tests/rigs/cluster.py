"""Real workers and gateways on real Kafka, under topic names of their own."""

import asyncio
import json
import os
import re
import secrets
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
import tomli_w

from carpool.client import AsyncClient
from carpool.schemas.settings.models import Settings
from carpool.transport.connection import Connection
from carpool.transport.control import Control
from carpool.transport.outbox import Outbox
from carpool.transport.reader import Reader
from carpool.transport.session import Session
from carpool.workflows.running.parts import serving

CARPOOL = (sys.executable, "-m", "carpool.cli")
CHAT = "/v1/chat/completions"


def chat(prompt, **fields):
    """A body that may be shared, unless `fields` say otherwise."""
    messages = [{"role": "user", "content": prompt}]
    return {"model": "sim-chat", "temperature": 0, "messages": messages} | fields


def said(body):
    """The text of a chat completion."""
    return body["choices"][0]["message"]["content"]


async def eventually(check, timeout_s=60):
    """The first true value of `check`, which may be async."""
    async with asyncio.timeout(timeout_s):
        while True:
            value = check()
            if asyncio.iscoroutine(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.02)


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Ran(NamedTuple):
    """How a command ended: its exit status, and what it printed."""

    code: int
    out: str
    err: str


class Inline:
    """A part in the test's own process, which starts fast."""

    async def start(self, cluster, role):
        self._stack = AsyncExitStack()
        roles = {"worker": role == "worker", "gateway": role == "gateway"}
        self.parts = await self._stack.enter_async_context(
            serving(cluster.settings, cluster.folder, **roles)
        )
        self.url = self.parts.url

    async def stop(self):
        await self._stack.aclose()
        self.parts.check()

    close = stop


class Process:
    """A part in a process of its own, which can be killed or frozen."""

    async def start(self, cluster, role):
        self.log = cluster.folder / f"{role}-{secrets.token_hex(3)}.log"
        with self.log.open("wb") as log:
            self.process = await asyncio.create_subprocess_exec(
                *cluster.command, role, "--port", "0", env=cluster.env, stdout=log, stderr=log
            )

        def ready():
            assert self.process.returncode is None, self.log.read_text()
            return re.search(r"ready at (\S+)", self.log.read_text())

        try:
            self.url = (await eventually(ready, timeout_s=90))[1]
        except BaseException:
            await self.kill()
            raise

    def signal(self, number):
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def reload(self):
        """Send SIGHUP, and return what it logs up to its verdict."""
        before = len(self.log.read_text())
        self.signal(signal.SIGHUP)

        def verdict():
            assert self.process.returncode is None, self.log.read_text()
            logged = self.log.read_text()[before:]
            return re.search("settings are (reloaded|refused)", logged) and logged

        return await eventually(verdict)

    async def stop(self):
        self.signal(signal.SIGTERM)
        return await self.process.wait()

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self.process.wait()

    close = kill


class Cluster:
    """Workers and gateways in front of the provider at `upstream`.

    `values` are those of the settings file. `route` adds to the one route, `main`, and
    `kafka_settings` to the `kafka` section. With `processes`, each part can be killed.
    """

    command = CARPOOL  # For processes. Another release's may be set before they start.

    def __init__(
        self, kafka, upstream, folder, *, workers=1, gateways=1, processes=False, route=(), **values
    ):
        own = {"bootstrap_servers": kafka, "topic_prefix": f"test-{secrets.token_hex(6)}"}
        self.values = {"routes": {"main": {"base_url": f"{upstream}/v1", **dict(route)}}} | values
        self.values["kafka"] = own | {"partitions": 4} | values.get("kafka_settings", {})
        self.values.pop("kafka_settings", None)
        self.values.setdefault("grace_s", 5)
        self.folder, self.config = folder, folder / "carpool.toml"
        self.configure()
        self.connection = Connection(self.settings.kafka)
        self.topics = self.connection.topics
        self.workers, self.gateways = [], []
        self._counts, self._processes = (workers, gateways), processes
        self._stack = Session()
        self._outbox = self._control = None

    def configure(self, **values):
        """Change the settings for the parts that start from now on."""
        self.values |= values
        self.settings = Settings.model_validate(self.values)
        self.config.write_text(tomli_w.dumps(self.values))

    @property
    def env(self):
        paths = {"CARPOOL_CONFIG": str(self.config), "CARPOOL_DATA_DIR": str(self.folder)}
        return os.environ | paths

    @property
    def url(self):
        return self.gateways[0].url

    async def __aenter__(self):
        self._stack.push_async_callback(self._delete_topics)
        self.http = await self._stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        workers, gateways = self._counts
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(self.add_worker())
            async with asyncio.TaskGroup() as group:
                for _ in range(gateways):
                    group.create_task(self.add_gateway())
            if workers:
                await self.balanced(workers)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        async with self._stack:
            for parts in (self.gateways, self.workers):
                await asyncio.gather(*(part.close() for part in parts))

    async def _delete_topics(self):
        with suppress(Exception):  # Some tests end with Kafka down.
            async with asyncio.timeout(5), self.connection.admin() as admin:
                names = await admin.list_topics()
                await admin.delete_topics([n for n in names if n.startswith(self.topics.prefix)])

    async def add_worker(self, process=None):
        return await self._add("worker", self.workers, process)

    async def add_gateway(self, process=None):
        return await self._add("gateway", self.gateways, process)

    async def _add(self, role, parts, process):
        """`process`: whether it has a process of its own. None leaves that to the cluster."""
        if process is None:
            process = self._processes
        part = Process() if process else Inline()
        await part.start(self, role)
        parts.append(part)
        return part

    async def reports(self):
        """The latest heartbeat of each worker that holds partitions."""
        if self._control is None:
            self._control = Control(self.connection)
            await self._stack.open(self._control)
        return [each for each in self._control.cluster.workers(time.time()) if each.partitions]

    async def balanced(self, workers):
        """Wait until this many workers hold every partition between them."""

        async def done():
            reports = await self.reports()
            held = sorted(number for each in reports for number in each.partitions)
            return len(reports) == workers and held == list(range(self.settings.kafka.partitions))

        await eventually(done)

    async def post(self, path, body, headers=None, gateway=0, method="POST"):
        """`gateway` counts round, so a loop's index spreads requests over all of them."""
        data = body if body is None or isinstance(body, bytes | str) else json.dumps(body)
        url = self.gateways[gateway % len(self.gateways)].url + path
        async with self.http.request(method, url, data=data, headers=headers) as response:
            return Response(
                status=response.status, headers=response.headers, body=await response.read()
            )

    async def get(self, path, headers=None, gateway=0):
        return await self.post(path, body=None, headers=headers, gateway=gateway, method="GET")

    async def client(self, tenant="default", **options):
        kafka = self.settings.kafka.model_dump(exclude_unset=True)
        return await self._stack.enter_async_context(AsyncClient(tenant=tenant, **kafka, **options))

    async def cli(self, *args, stdin=b"", env=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            *self.command, *map(str, args), env=self.env | (env or {}), cwd=self.folder, **pipes
        )
        try:
            out, err = await process.communicate(stdin)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        return Ran(code=process.returncode, out=out.decode(), err=err.decode())

    async def produce(self, *events, partition=0):
        """Write events to `requests` as they are: dicts as JSON, or bytes, or None."""
        if self._outbox is None:
            self._outbox = Outbox(self.connection)
            await self._stack.open(self._outbox)
        for event in events:
            value = json.dumps(event).encode() if isinstance(event, dict) else event
            self._outbox.send(self.topics.requests, partition, None, value)
        await self._outbox.flush()

    async def records(self, topic):
        """All that a topic holds now."""
        async with Reader(self.connection) as reader:
            partitions = await reader.partitions(topic)
            starts = await reader.beginnings(topic, partitions)
            ends = await reader.ends(topic, partitions)
            return [record async for run in reader.scan(topic, starts, ends) for record in run]

    async def events(self, topic, at_least=0):
        """All the JSON values of a topic, once it has enough of them."""
        async with asyncio.timeout(60):
            while len(records := await self.records(topic)) < at_least:
                await asyncio.sleep(0.05)
        return [json.loads(record.value) for record in records]

    async def replies(self, at_least=0, tenant="default"):
        return await self.events(self.topics.replies(tenant), at_least)
