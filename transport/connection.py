"""How to reach Kafka. aiokafka has no types, so its objects are `Any` from here on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiokafka
import structlog
from aiokafka import admin as aiokafka_admin
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError

from ..schemas.events.records import PIECE_BYTES
from ..schemas.events.topics import Topics
from ..schemas.settings.environment import SetupError
from ..schemas.settings.kafka import Kafka
from . import local_broker
from .logins import for_connecting, security_options
from .patches import clients, local_login, oauth, resets

log = structlog.get_logger()

T = TypeVar("T")
DEFAULT_ADDRESS = "127.0.0.1:9092"
_aiokafka: Any = aiokafka
admin_api: Any = aiokafka_admin
topic_partition: Any = _aiokafka.TopicPartition
_closing: set[asyncio.Task[None]] = set()


class Unreachable(SetupError):
    """No broker answers, or none accepts our credentials."""


class Connection:
    """Makes aiokafka clients for one cluster. It holds no socket, so it needs no closing."""

    def __init__(
        self, settings: Kafka, *, broker_folder: Path | None = None, password: str | None = None
    ) -> None:
        """Settings with no login get that of this user's embedded broker, if they point at it.

        `broker_folder` is one more place to look for it. `password` is for one that is starting.
        """
        self.settings = settings
        self.address = settings.bootstrap_servers or DEFAULT_ADDRESS
        self.topics = Topics(settings.topic_prefix)
        self._broker_folder, self._given_password = broker_folder, password
        plain = settings.security_protocol == "PLAINTEXT"
        self._local_port = local_broker.local_port(self.address) if plain else None
        self._logs_in_locally = False
        self._configured_options: dict[str, Any] = {
            "bootstrap_servers": [server.strip() for server in self.address.split(",")],
            "client_id": "carpool",
            # A frozen broker holds up its partitions for this long.
            "request_timeout_ms": 15_000,
            **security_options(settings),
        }

    @property
    def _options(self) -> dict[str, Any]:
        # Once is enough: while that broker is down, whatever has its port is not to be trusted.
        self._logs_in_locally = self._logs_in_locally or bool(self._local_password())
        if not self._logs_in_locally:
            return self._configured_options
        return self._configured_options | {
            # `localhost` could also be ::1, where anyone may listen.
            "bootstrap_servers": [f"{local_broker.HOST}:{self._local_port}"],
            "security_protocol": "SASL_PLAINTEXT",
            "sasl_mechanism": "PLAIN",
            "sasl_plain_username": local_broker.USER,
            "sasl_plain_password": "",  # See `_with_latest_password`.
        }

    def _local_password(self) -> str | None:
        if self._given_password or not self._local_port:
            return self._given_password
        return local_broker.password_at(self._local_port, self._broker_folder)

    def _with_latest_password(self, client: Any) -> Any:
        """aiokafka reconnects by itself, so the password is looked up for each connection."""
        if self._logs_in_locally:
            local_login.look_up_password(client, self._local_password, embedded=True)
        elif self.settings.sasl_password_file and (password := self.settings.sasl_password):
            local_login.look_up_password(client, partial(for_connecting, password.read))
        return client

    def new_consumer(self, **options: Any) -> Any:
        """A consumer that has not started. Pass it to `start`."""
        usual = {
            "enable_auto_commit": False,
            "auto_offset_reset": "earliest",
            # A request in an aborted transaction was never made.
            "isolation_level": "read_committed",
        }
        consumer = _aiokafka.AIOKafkaConsumer(**self._options | usual | options)
        return self._with_latest_password(consumer)

    async def consumer(self, **options: Any) -> Any:
        return await self.start(self.new_consumer(**options))

    async def producer(self) -> Any:
        # Idempotence keeps a retried batch from overtaking the one after it.
        options = {"enable_idempotence": True, "max_batch_size": PIECE_BYTES}
        producer = _aiokafka.AIOKafkaProducer(**self._options | options)
        return await self.start(self._with_latest_password(producer))

    @asynccontextmanager
    async def admin(self) -> AsyncGenerator[Any]:
        admin = admin_api.AIOKafkaAdminClient(**self._options)
        await self.start(self._with_latest_password(admin))
        try:
            yield admin
        finally:
            await close(admin)

    async def start(self, client: Any) -> Any:
        """Start a client and return it. If that fails, close it and raise `Unreachable`."""
        oauth.install()
        resets.install()
        try:
            await client.start()
        except BaseException as error:
            await close(client)
            if not isinstance(error, KafkaError | OSError):
                raise
            why = await self._why_refused() or error
            only_own = "An embedded broker lets in only the user who runs it. "
            raise Unreachable(
                f"Cannot reach Kafka at {self.address} over {self.settings.security_protocol}: "
                f"{why}. {only_own if self._local_port else ''}"
                "Start `carpool up`, or check [kafka] in the settings."
            ) from error
        return client

    async def _why_refused(self) -> str:
        """aiokafka only logs why a handshake or login failed, so one more is tried here."""
        if self.settings.security_protocol == "PLAINTEXT":
            return ""
        return await clients.handshake_error(self._options)


def is_embedded(cluster: dict[str, Any]) -> bool:
    """Whether what an admin client's `describe_cluster` gave is the embedded broker."""
    return [broker.get("rack") for broker in cluster["brokers"]] == [local_broker.RACK]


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
    task = asyncio.create_task(clients.shut_down(client))
    _closing.add(task)
    task.add_done_callback(_closing.discard)
    await asyncio.shield(task)
