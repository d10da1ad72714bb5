"""Opening Kafka's clients, and closing them together."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import Protocol, TypeVar

from ..schemas.stored.control import Cluster
from .connection import Connection
from .control import Control


class Client(Protocol):
    """Such as a `Reader`, an `Outbox` or a `Control`."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...


C = TypeVar("C", bound=Client)


class Session(AsyncExitStack):
    """Closes what it opened, last first, even if a client fails while it starts."""

    async def open(self, client: C) -> C:
        """Start a client and return it."""
        self.push_async_callback(client.close)
        await client.start()
        return client


async def read_cluster(connection: Connection) -> Cluster:
    """What `control` says now. Raises SetupError if it cannot be read."""
    async with Session() as session:
        return (await session.open(Control(connection))).cluster
