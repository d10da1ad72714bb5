"""A command's way to give the workers an order, on `control`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.settings.policy import Policy
from ...schemas.stored.control import Cluster, Message
from ...transport.connection import Connection
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.session import Session
from ..running.parts import kafka

_PATIENCE_S = 30
_MAX_LISTED = 20
# A command that writes much waits for Kafka once this much is on its way.
MAX_UNWRITTEN_BYTES = 16 * 2**20


@dataclass(kw_only=True)
class Announcing:
    connection: Connection
    outbox: Outbox
    cluster: Cluster

    @classmethod
    async def open(cls, session: Session, connection: Connection, **more: Any) -> Self:
        """`more` has the fields of a subclass."""
        control = await session.open(Control(connection))
        outbox = await session.open(Outbox(connection))
        return cls(connection=connection, outbox=outbox, cluster=control.cluster, **more)

    @property
    def policy(self) -> Policy:
        return planner_for(self.cluster.policy).policy

    def check_tenant(self, tenant: str | None) -> None:
        if tenant and tenant not in self.policy.tenants:
            names = [*self.policy.tenants]
            listed = ", ".join(names[:_MAX_LISTED]) + (" and more" if names[_MAX_LISTED:] else "")
            raise SetupError(f"Unknown tenant {tenant!r}. There are: {listed}")

    async def announce(self, message: Message) -> None:
        """Return once Kafka has it, and all that was sent before it."""
        publish(self.outbox, self.connection, message)
        await self.flush(what=type(message).__name__.lower())

    async def flush(self, *, what: str) -> None:
        """Return once Kafka has all that was sent. `what` names that for the SetupError."""
        try:
            await asyncio.wait_for(self.outbox.flush(), _PATIENCE_S)
        except TimeoutError:
            raise SetupError(f"Kafka did not take the {what}. Try again.") from None


@asynccontextmanager
async def announcing(settings: Settings, data_dir: Path) -> AsyncGenerator[Announcing]:
    """Raises SetupError unless a worker has run on these topics."""
    async with kafka(settings, data_dir) as parts, Session() as session:
        control = await Announcing.open(session, parts.connection)
        if not control.cluster.policy:
            raise SetupError("No worker has run on these topics, so nothing is stored.")
        yield control
