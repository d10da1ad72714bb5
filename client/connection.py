"""How to reach Kafka. aiokafka has no types, so its objects are `Any` from here on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiokafka
import structlog
from aiokafka import admin as aiokafka_admin
from aiokafka import conn, helpers
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError

from ..schemas.environment import SetupError, secret
from ..schemas.records import PIECE_BYTES
from ..schemas.settings import Kafka
from ..schemas.topics import Topics
from .tasks import end

log = structlog.get_logger()

T = TypeVar("T")
DEFAULT_ADDRESS = "127.0.0.1:9092"
_aiokafka: Any = aiokafka
_conn: Any = conn
_helpers: Any = helpers
admin_api: Any = aiokafka_admin
topic_partition: Any = _aiokafka.TopicPartition
_closing: set[asyncio.Task[None]] = set()


class Unreachable(SetupError):
    """No broker answers, or none accepts our credentials."""


class Connection:
    def __init__(self, settings: Kafka) -> None:
        self.settings = settings
        self.address = settings.bootstrap_servers or DEFAULT_ADDRESS
        self.topics = Topics(settings.topic_prefix)
        self._options: dict[str, Any] = {
            "bootstrap_servers": [server.strip() for server in self.address.split(",")],
            "client_id": "carpool",
            # A frozen broker holds up its partitions for this long.
            "request_timeout_ms": 15_000,
            **_security(settings),
        }

    def new_consumer(self, **options: Any) -> Any:
        usual = {
            "enable_auto_commit": False,
            "auto_offset_reset": "earliest",
            # A request in an aborted transaction was never made.
            "isolation_level": "read_committed",
        }
        return _aiokafka.AIOKafkaConsumer(**self._options | usual | options)

    async def consumer(self, **options: Any) -> Any:
        return await self.start(self.new_consumer(**options))

    async def producer(self) -> Any:
        # Idempotence keeps a retried batch from overtaking the one after it.
        options = {"enable_idempotence": True, "max_batch_size": PIECE_BYTES}
        return await self.start(_aiokafka.AIOKafkaProducer(**self._options | options))

    @asynccontextmanager
    async def admin(self) -> AsyncGenerator[Any]:
        admin = await self.start(admin_api.AIOKafkaAdminClient(**self._options))
        try:
            yield admin
        finally:
            await close(admin)

    async def start(self, client: Any) -> Any:
        try:
            await client.start()
        except BaseException as error:
            await close(client)
            if not isinstance(error, KafkaError | OSError):
                raise
            why = await self._why_refused() or error
            raise Unreachable(
                f"Cannot reach Kafka at {self.address} over {self.settings.security_protocol}: "
                f"{why}. Start `carpool up`, or check [kafka] in the settings."
            ) from error
        return client

    async def _why_refused(self) -> str:
        """aiokafka only logs why a handshake or login failed, so one more is tried here."""
        if self.settings.security_protocol == "PLAINTEXT":
            return ""
        options = self._options | {"request_timeout_ms": 5000}
        (host, port, _), *_ = _conn.collect_hosts(options.pop("bootstrap_servers"))
        try:
            await (await _conn.create_conn(host, port, **options)).close()
        except (KafkaError, OSError) as error:
            return str(error)
        return ""


async def despite_outages(work: Callable[[], Awaitable[T]]) -> T:
    """Start the work again until Kafka lets it finish."""
    while True:
        try:
            return await work()
        except TopicAuthorizationFailedError as error:
            raise SetupError(f"Kafka does not allow this user to read a topic: {error}") from None
        except (KafkaError, Unreachable, TimeoutError) as error:
            log.warning("Kafka is not answering; retrying", error=repr(error))
            await asyncio.sleep(1)


async def close(client: Any) -> None:
    """Close any aiokafka client, with Kafka up or down, and even if the caller is cancelled."""
    _closing.add(task := asyncio.create_task(_close(client)))
    task.add_done_callback(_closing.discard)
    await asyncio.shield(task)


async def _close(client: Any) -> None:
    sender, fetcher = getattr(client, "_sender", None), getattr(client, "_fetcher", None)
    inner = client.client if sender else client._client
    # Left to itself, `stop` waits for a dead broker, or for a live one to take leave over TLS.
    for link in inner._conns.values():
        if writer := link._writer:
            link.close(_conn.CloseReason.SHUTDOWN)
            writer.transport.abort()
    tasks = [fetcher._fetch_task, *fetcher._pending_tasks] if fetcher else []
    await end(*tasks, sender and sender.sender_task)
    # It may also raise the cancellation of a task of its own, and then skip its last step.
    for step in (getattr(client, "stop", inner.close), inner.close):
        await asyncio.wait([task := asyncio.create_task(step())], timeout=1)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await end(task)


def _security(settings: Kafka) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": settings.security_protocol}
    if settings.security_protocol.endswith("SSL"):
        try:
            options["ssl_context"] = _helpers.create_ssl_context(
                cafile=settings.ssl_ca_file,
                certfile=settings.ssl_cert_file,
                keyfile=settings.ssl_key_file,
            )
        except OSError as error:
            raise SetupError(f"kafka.ssl_*_file cannot be read: {error}") from error
    if settings.security_protocol.startswith("SASL"):
        if not settings.sasl_username or not settings.sasl_password_env:
            raise SetupError("SASL needs kafka.sasl_username and kafka.sasl_password_env")
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = secret(
            settings.sasl_password_env, "kafka.sasl_password_env"
        )
    return options
