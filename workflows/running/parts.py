"""Starting and stopping Carpool's parts: the broker, a worker and a gateway."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from aiokafka.errors import KafkaError

from ...client.caller import Caller
from ...gateway.access import Access, MetricsAccess
from ...gateway.app import Gateway
from ...gateway.metrics import Metrics
from ...gateway.server import Server, tls_context
from ...schemas.events.topics import Topics
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.control import HEARTBEAT_S
from ...streams.runtime.memory import return_large_blocks
from ...transport.connection import Connection, Unreachable
from ...transport.control import Control
from ...transport.session import Session
from ..disk.folder import broker_folder, connection_to, known_address
from ..disk.transient import delete_transient
from .addresses import KAFKA_PORT, LOOPBACK
from .config import need_routes
from .embedded import Embedded, embedded_broker, make_private
from .observing import Observer, to_all, traced

if TYPE_CHECKING:
    from ...streams.runtime.worker import Worker

log = structlog.get_logger()

_READY_S = 120


@dataclass
class Parts:
    """The parts that this process runs, and its way to Kafka."""

    connection: Connection
    embedded: Embedded | None = None  # If this process started it.
    worker: Worker | None = None
    gateway: Gateway | None = None
    server: Server | None = None
    tls: ssl.SSLContext | None = None
    host: str = LOOPBACK
    url: str = ""

    async def reconfigure(self, settings: Settings) -> None:
        """Take new settings, and read every secret again. Raises SetupError if one is unusable."""
        change_gateway = None
        if self.gateway:
            (access := Access(settings)).check_host(self.host)
            change_gateway = self.gateway.prepare_change(settings, access)
            tls_context(settings.gateway)
        if self.worker:
            need_routes(settings)
            await self.worker.reconfigure(settings)
        if change_gateway:
            await change_gateway()
        if self.tls and (certificate := settings.gateway.tls_cert_file):
            self.tls.load_cert_chain(certificate, settings.gateway.tls_key_file)
        if self.server:
            self.server.check_metrics = MetricsAccess(settings, gateway=bool(self.gateway)).check

    def check(self) -> None:
        """Raise the error of a part that has failed."""
        if self.worker and self.worker.failure.done():
            self.worker.failure.result()
        if self.embedded and self.embedded.keeper.done():
            self.embedded.keeper.result()

    async def until(self, done: Callable[[], bool], poll_s: float = 0.02) -> None:
        """Wait, but raise if a part fails meanwhile."""
        while not done():
            self.check()
            await asyncio.sleep(poll_s)


@asynccontextmanager
async def kafka(
    settings: Settings, data_dir: Path, port: int = 0, *, brief: bool = True
) -> AsyncGenerator[Parts]:
    """The configured cluster, else the data folder's broker, which is started if need be.

    That broker takes `port` if it is free. It is `brief` if it lasts only for one command's work.
    """
    async with AsyncExitStack() as stack:
        embedded = None
        address = known_address(settings.kafka, data_dir)
        if not address:
            stack.callback(
                delete_transient, broker_folder(data_dir), Topics(settings.kafka.topic_prefix)
            )
            starting = embedded_broker(
                data_dir, port, disk_mb=settings.kafka.disk_mb, or_any_port=True, brief=brief
            )
            embedded = await stack.enter_async_context(starting)
            address = embedded.broker.address
        try:
            yield Parts(connection_to(address, settings.kafka, data_dir), embedded)
        except KafkaError as error:
            raise SetupError(f"Kafka at {address} stopped answering: {error!r}") from error


async def _start_worker(
    stack: AsyncExitStack,
    parts: Parts,
    settings: Settings,
    data_dir: Path,
    observers: Sequence[Observer] = (),
) -> Worker:
    # Faust is slow to load, and only a worker needs it.
    from ...streams.runtime.worker import Worker

    make_private(data_dir)
    worker = parts.worker = Worker(settings, parts.connection, data_dir)
    worker.observe = to_all([worker.observe, *observers])
    stack.push_async_callback(worker.stop)
    await worker.start()
    return worker


@asynccontextmanager
async def serving(
    settings: Settings,
    data_dir: Path,
    host: str = LOOPBACK,
    port: int = 0,
    *,
    worker: bool = True,
    gateway: bool = True,
    kafka_port: int = KAFKA_PORT,
) -> AsyncGenerator[Parts]:
    """Enter once a request sent now would be served. On leaving, each part drains in turn.

    A process that runs a worker should first call `safeguards.install`.
    """
    if worker:
        need_routes(settings)
    server = Server(check_metrics=MetricsAccess(settings, gateway=gateway).check)
    async with AsyncExitStack() as stack:
        tls = None
        if gateway:
            Access(settings).check_host(host)
            tls = tls_context(settings.gateway)
        await stack.enter_async_context(server.listening(host, port, tls, settings.grace_s))
        parts = await stack.enter_async_context(kafka(settings, data_dir, kafka_port, brief=False))
        parts.server, parts.url, parts.host, parts.tls = server, server.url, host, tls
        tracing = traced(lambda: parts.worker.settings if parts.worker else settings)
        observers = await stack.enter_async_context(tracing)
        if worker:
            own = await _start_worker(stack, parts, settings, data_dir, observers)
            return_large_blocks()
            server.registry.register(own.metrics)
            server.checks.append(lambda: own.ready)
        if gateway:
            metrics = Metrics()
            server.registry.register(metrics)
            front = Gateway(settings, parts.connection, to_all([metrics.observe, *observers]))
            metrics.gateway = parts.gateway = front
            await _start_gateway(stack, front)
            server.handler = front.handle
            server.checks.append(front.ready)
        stack.push_async_callback(server.drain)
        server.started = True
        await parts.until(lambda: server.ready)
        yield parts


async def _start_gateway(stack: AsyncExitStack, gateway: Gateway) -> None:
    """The topics are a worker's to make, and it may be starting at the same time."""
    for tries in count():
        try:
            await stack.enter_async_context(gateway)
            return
        except Unreachable:
            raise
        except SetupError as error:
            if tries % 100 == 10:
                log.warning("waiting for a worker", reason=str(error))
            await asyncio.sleep(0.2)


@asynccontextmanager
async def calling(settings: Settings, data_dir: Path, tenant: str) -> AsyncGenerator[Caller]:
    """A caller of the Carpool that is running, or else of one started for this command."""
    async with AsyncExitStack() as stack:
        if not known_address(settings.kafka, data_dir):
            need_routes(settings)  # Before the wait for a broker.
        parts = await stack.enter_async_context(kafka(settings, data_dir))
        if parts.embedded or not await _has_worker(parts.connection):
            need_routes(settings)
            worker = await _start_worker(stack, parts, settings, data_dir)
            async with asyncio.timeout(_READY_S):
                await parts.until(lambda: worker.ready)
        caller = await stack.enter_async_context(Caller(parts.connection, [tenant]))
        yield caller


async def _has_worker(connection: Connection) -> bool:
    """A killed worker's last heartbeat looks alive for a while, so only a new one counts."""
    # It may be from while this command was loading, which took at least its processor time.
    began = time.time() - min(time.thread_time(), HEARTBEAT_S)
    async with Session() as session:
        try:
            cluster = (await session.open(Control(connection))).cluster
        except Unreachable:
            raise
        except SetupError:  # The topics do not exist yet.
            return False
        stored = dict(cluster.reports)
        while serving := [each for each in cluster.workers(time.time()) if each.partitions]:
            if any(each.at > began or each is not stored.get(each.worker) for each in serving):
                return True
            await asyncio.sleep(0.02)
        return False
